"""Convolution, pooling, resampling, spectra and CTC for JAX on the CPU, under `jit`, `grad` and `vmap`.

Each function takes the arguments of its namesake in `stridewise`, but for `out`. Those for images also take
`channels_last`.
"""

import math

import stridewise as sw
from stridewise.jax._operations import for_jax

conv = for_jax(sw.conv)
conv_transpose = for_jax(sw.conv_transpose)
max_pool = for_jax(sw.max_pool)
avg_pool = for_jax(sw.avg_pool)
lp_pool = for_jax(sw.lp_pool)
adaptive_avg_pool = for_jax(sw.adaptive_avg_pool)
adaptive_max_pool = for_jax(sw.adaptive_max_pool)
upsample = for_jax(sw.upsample)
rotate = for_jax(sw.rotate, ("x", "angle"), batch_ndim=math.inf)
stft = for_jax(sw.stft, ("x", "window"), has_layout=False, batch_ndim=2)
istft = for_jax(sw.istft, ("x", "window"), has_layout=False, batch_ndim=4)
spectrogram = for_jax(sw.spectrogram, ("x", "window"), has_layout=False, batch_ndim=2)
ctc_loss = for_jax(
    sw.ctc_loss,
    ("log_probs", "targets", "input_lengths", "target_lengths"),
    has_layout=False,
    batch_ndim=math.inf,
)

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "conv",
    "conv_transpose",
    "ctc_loss",
    "istft",
    "lp_pool",
    "max_pool",
    "rotate",
    "spectrogram",
    "stft",
    "upsample",
]
