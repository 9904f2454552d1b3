"""The weight gradient of a pointwise convolution."""
