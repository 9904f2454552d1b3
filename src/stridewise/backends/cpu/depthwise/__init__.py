"""Depthwise and narrow-group convolution, with vectors along the channels."""
