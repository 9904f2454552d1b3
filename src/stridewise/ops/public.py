"""The operations that the package loads at their first use, since a stored plan runs without them."""

from .affine import affine_grid, rotate
from .attention import scaled_dot_product_attention
from .blocks import fold, pixel_shuffle, pixel_unshuffle, unfold
from .conv import conv, conv_algorithms, conv_grad_input, conv_grad_weight, conv_transpose
from .ctc import ctc_loss
from .dropout import dropout
from .indexing import scatter, take
from .linear import linear, matmul
from .losses import cross_entropy
from .mel import mel_filterbank
from .normalization import (
    batch_norm,
    batch_norm_train,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    logsumexp,
    rms_norm,
    softmax,
)
from .padding import pad
from .pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, lp_pool, max_pool
from .resize import grid_sample, upsample
from .spectra import istft, spectrogram, stft

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "batch_norm",
    "batch_norm_train",
    "conv",
    "conv_algorithms",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "fold",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "istft",
    "layer_norm",
    "linear",
    "log_softmax",
    "logsumexp",
    "lp_pool",
    "matmul",
    "max_pool",
    "mel_filterbank",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "rms_norm",
    "rotate",
    "scaled_dot_product_attention",
    "scatter",
    "softmax",
    "spectrogram",
    "stft",
    "take",
    "unfold",
    "upsample",
]
