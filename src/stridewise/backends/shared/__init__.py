"""What the back ends have in common: how kernels see arrays and arguments, and rewrites of convolutions."""
