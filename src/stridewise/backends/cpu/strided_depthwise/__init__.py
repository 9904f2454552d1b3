"""Depthwise convolution at a long stride."""
