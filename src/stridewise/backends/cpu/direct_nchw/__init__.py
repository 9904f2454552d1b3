"""Direct convolution, with vectors along the width."""
