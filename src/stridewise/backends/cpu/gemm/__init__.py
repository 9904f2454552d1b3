"""GEMM: matrix products, and convolution with wide groups."""
