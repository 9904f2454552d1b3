"""A depthwise convolution with the GEMM before it fused in as its producer."""
