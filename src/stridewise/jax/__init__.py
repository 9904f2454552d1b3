"""Convolution, pooling and upsampling for JAX arrays on the CPU, under `jit`, `grad` and `vmap`.

Each function takes the arguments of its namesake in `stridewise`, but for `out`, and also `channels_last`.
"""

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

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "conv",
    "conv_transpose",
    "lp_pool",
    "max_pool",
    "upsample",
]
