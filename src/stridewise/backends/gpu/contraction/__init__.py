"""GEMM and convolution, as one loop nest."""
