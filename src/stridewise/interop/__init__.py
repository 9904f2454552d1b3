"""Other libraries' arrays, and PyTorch's autograd."""
