"""Rules for the functions behind PyTorch's layers: convolution, pooling, resampling, norms and losses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import stridewise as sw
from stridewise.frontend import Array, take_along_axis
from stridewise.torch._examples import DeclinedError
from stridewise.torch._rules import Updating, translates

Function = Callable[..., Any]


def _for_each_rank(*names: str) -> Callable[[Function], Function]:
    """Registers a rule for 1, 2 and 3 spatial axes. An input with no batch axis gets one for the call."""

    def enter(rule: Function) -> Function:
        for rank in (1, 2, 3):
            translates(*(name.format(rank) for name in names))(_batched(rule, rank))
        return rule

    return enter


def _batched(rule: Function, rank: int) -> Function:
    @functools.wraps(rule)
    def batched(input: Array, *args: Any, **kwargs: Any) -> Any:
        if input.ndim == rank + 2:
            return rule(input, *args, **kwargs)
        return sw.tree_map(lambda y: y[0], rule(input[None], *args, **kwargs))

    return batched


def _sizes(**given: Any) -> dict[str, Any]:
    """PyTorch takes a list of one size for all axes, and an empty one for the default."""
    sizes = {name: tuple(size) if isinstance(size, (list, tuple)) else size for name, size in given.items()}
    return {name: s[0] if isinstance(s, tuple) and len(s) == 1 else s for name, s in sizes.items() if s != ()}


@_for_each_rank("conv{}d")
def _conv(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    sizes = _sizes(stride=stride, padding=padding, dilation=dilation)
    return sw.conv(input, weight, bias, groups=groups, **sizes)


@_for_each_rank("conv_transpose{}d")
def _conv_transpose(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    sizes = _sizes(stride=stride, padding=padding, output_padding=output_padding, dilation=dilation)
    return sw.conv_transpose(input, weight, bias, groups=groups, **sizes)


@translates("linear")
def _linear(input: Array, weight: Array, bias: Array = None) -> Array:
    return sw.linear(input, weight, bias)


@translates("embedding", promotes="none", only="functional")
def _embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise DeclinedError("it has a max_norm, a sparse gradient or one that is scaled by frequency")
    # Unlike `sw.take`, PyTorch refuses a negative index.
    rows = take_along_axis(weight, input.reshape(input.size, 1), 0, "embedding's `input`", wraps=False)
    if padding_idx is not None:
        rows = np.where(input.reshape(input.size, 1) == padding_idx % weight.shape[0], rows.detach(), rows)
    return rows.reshape(*input.shape, weight.shape[1])


# Pooling


@_for_each_rank("max_pool{}d", "max_pool{}d_with_indices")
def _max_pool(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    sizes = _sizes(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    return sw.max_pool(input, ceil_mode=ceil_mode, return_indices=return_indices, **sizes)


@_for_each_rank("avg_pool{}d")
def _avg_pool(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    if divisor_override is not None:
        raise DeclinedError("it has a divisor_override")
    sizes = _sizes(kernel_size=kernel_size, stride=stride, padding=padding)
    return sw.avg_pool(input, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **sizes)


@_for_each_rank("lp_pool{}d")
def _lp_pool(
    input: Array, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Array:
    return sw.lp_pool(input, norm_type, ceil_mode=ceil_mode, **_sizes(kernel_size=kernel_size, stride=stride))


@_for_each_rank("adaptive_avg_pool{}d")
def _adaptive_avg_pool(input: Array, output_size: Any) -> Array:
    return sw.adaptive_avg_pool(input, **_sizes(output_size=output_size))


@_for_each_rank("adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices")
def _adaptive_max_pool(input: Array, output_size: Any, return_indices: bool = False) -> Array:
    return sw.adaptive_max_pool(input, return_indices=return_indices, **_sizes(output_size=output_size))


# Resampling and borders


@translates("interpolate")
def _interpolate(
    input: Array,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    if scale_factor is not None:
        before, factors = input.shape[2:], np.broadcast_to(scale_factor, input.ndim - 2).tolist()
        lengths = tuple(math.floor(n * factor) for n, factor in zip(before, factors))
        # Where a length stays the same, or doubles in a nearest mode, some of PyTorch's kernels ignore the
        # factor and others do not: 4 pixels by 2.2 become 0, 0, 1, 1, ... or 0, 0, 0, 1, ...
        shortcuts = (1, 2) if mode.startswith("nearest") else (1,)
        if recompute_scale_factor or mode == "area":
            size, scale_factor = lengths, None
        elif any(m == k * n and f != k for n, m, f in zip(before, lengths, factors) for k in shortcuts):
            raise DeclinedError("PyTorch's kernels disagree on a factor that gives the same or double size")
    sizes = _sizes(size=size, scale_factor=scale_factor)
    return sw.upsample(input, mode=mode, align_corners=bool(align_corners), antialias=antialias, **sizes)


@translates("grid_sample")
def _grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Array:
    aligns = bool(align_corners)
    return sw.grid_sample(input, grid, mode=mode, padding_mode=padding_mode, align_corners=aligns)


@translates("pixel_shuffle")
def _pixel_shuffle(input: Array, upscale_factor: int) -> Array:
    return sw.pixel_shuffle(_images(input), upscale_factor)


@translates("pixel_unshuffle")
def _pixel_unshuffle(input: Array, downscale_factor: int) -> Array:
    return sw.pixel_unshuffle(_images(input), downscale_factor)


@translates("unfold", only="functional")
def _unfold(input: Array, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Array:
    sizes = _sizes(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
    return sw.unfold(_images(input), **sizes)


@translates("fold", only="functional")
def _fold(
    input: Array, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Array:
    sizes = _sizes(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
    return sw.fold(input, output_size, **sizes)


def _images(x: Array) -> Array:
    """With any other number of axes, PyTorch and Stridewise disagree on which are spatial."""
    if x.ndim != 4:
        raise DeclinedError(f"its input has {x.ndim} axes, not 4")
    return x


@translates("pad", only="functional", also=getattr(torch._C._nn, "pad", None))
def _pad(input: Array, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Array:
    widths = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    if mode == "constant":  # Negative widths crop.
        input = input[tuple(slice(max(-a, 0), n + min(b, 0)) for (a, b), n in zip(widths, input.shape))]
        widths = [(max(a, 0), max(b, 0)) for a, b in widths]
    return sw.pad(input, widths, mode, 0 if value is None else value)


# Norms


@translates("batch_norm", only="functional")
def _batch_norm(
    input: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    if not training:
        return sw.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is None and running_var is None:
        unused = np.zeros(input.shape[1], input.dtype)
        return sw.batch_norm_train(input, unused, unused, weight, bias, eps=eps)[0]
    statistics = running_mean, running_var
    y, mean, var = sw.batch_norm_train(input, *statistics, weight, bias, momentum=momentum, eps=eps)
    return Updating(y, {"running_mean": mean, "running_var": var})


@translates("instance_norm", only="functional")
def _instance_norm(
    input: Array,
    running_mean: Array = None,
    running_var: Array = None,
    weight: Array = None,
    bias: Array = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    if not use_input_stats:
        return sw.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        raise DeclinedError("it updates running statistics")
    return sw.instance_norm(input, weight, bias, eps=eps)


@translates("group_norm")
def _group_norm(
    input: Array, num_groups: int, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    return sw.group_norm(input, num_groups, weight, bias, eps=eps)


@translates("layer_norm")
def _layer_norm(
    input: Array, normalized_shape: Sequence[int], weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    return sw.layer_norm(input, tuple(normalized_shape), weight, bias, eps=eps)


@translates("rms_norm")
def _rms_norm(
    input: Array, normalized_shape: Sequence[int], weight: Array = None, eps: float | None = None
) -> Array:
    return sw.rms_norm(input, normalized_shape, weight, eps=eps)


@translates("dropout", "dropout1d", "dropout2d", "dropout3d", only="functional")
def _dropout(input: Array, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """One that drops anything has become a multiplication by a mask by now, if it could."""
    if training and p != 0:
        raise DeclinedError("it draws from PyTorch's generator")
    return input


# Losses


@translates("cross_entropy")
def _cross_entropy(
    input: Array,
    target: Array,
    weight: Array = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    if size_average is not None or reduce is not None:
        raise DeclinedError("it has the deprecated size_average or reduce")
    loss = functools.partial(sw.cross_entropy, ignore_index=ignore_index, label_smoothing=label_smoothing)
    return loss(input, target, weight=weight, reduction=reduction)
