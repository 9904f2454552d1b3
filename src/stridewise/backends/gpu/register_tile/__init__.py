"""Depthwise and grouped convolution on a GPU, with its weight gradient."""
