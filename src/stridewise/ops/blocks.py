"""Moving blocks of pixels between the spatial axes and the channels."""

from __future__ import annotations

import math

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array
from ..primitives.pad import pad
from ..primitives.unfold import Unfold, folded
from .borders import pad_widths
from .windows import Padding, Sizes, make_windows, sizes, spatial_shape, whole_number


def _gathered(x: Array, split: Array, groups: list[tuple[int, ...]]) -> Array:
    """One copy, in the memory order of `x`, whose axes are those groups of the axes of `split`."""
    order = x.node.order if x.ndim == len(groups) else (0, 2, 1) if x.node.order[-1] == 1 else (0, 1, 2)
    copy = split.in_order(tuple(axis for place in order for axis in groups[place]))
    lengths = [math.prod(split.shape[axis] for axis in group) for group in groups]
    return copy.transpose([axis for group in groups for axis in group]).reshape(lengths)


@operation("x")
def pixel_shuffle(x: Array, factor: int, *, out: Array | None = None) -> Array:
    """Makes each spatial axis `factor` times as long, out of the channels."""
    lengths, factor = spatial_shape(x.shape, "pixel_shuffle"), whole_number(factor, "factor", 1)
    rank = len(lengths)
    channels, left = divmod(x.shape[1], factor**rank)
    if left:
        raise ShapeError(
            f"pixel_shuffle by {factor} on {rank} axes needs a multiple of {factor**rank} channels, and x "
            f"has shape {x.shape}"
        )
    split = x.reshape(x.shape[0], channels, *(factor,) * rank, *lengths)
    return _gathered(x, split, [(0,), (1,), *((axis + rank, axis) for axis in range(2, x.ndim))])


@operation("x")
def pixel_unshuffle(x: Array, factor: int, *, out: Array | None = None) -> Array:
    """The inverse of `pixel_shuffle`."""
    lengths, factor = spatial_shape(x.shape, "pixel_unshuffle"), whole_number(factor, "factor", 1)
    if any(length % factor for length in lengths):
        raise ShapeError(
            f"pixel_unshuffle's factor={factor} does not divide the lengths {lengths}: pad or crop x"
        )
    split = x.reshape(*x.shape[:2], *(n for length in lengths for n in (length // factor, factor)))
    channels, spatial = range(1, split.ndim, 2), range(2, split.ndim, 2)
    return _gathered(x, split, [(0,), tuple(channels), *((axis,) for axis in spatial)])


@operation("x")
def unfold(
    x: Array,
    kernel_size: Sizes,
    *,
    dilation: Sizes = 1,
    padding: Padding = 0,
    stride: Sizes = 1,
    out: Array | None = None,
) -> Array:
    """Each window as a column, in an array of shape (batch, channels * window size, windows)."""
    lengths = spatial_shape(x.shape, "unfold")
    size = sizes(kernel_size, "kernel_size", len(lengths))
    windows = make_windows(lengths, size, stride, padding, dilation)
    padded = x.with_node(pad(x.node, pad_widths(windows)))
    patches = padded.apply(Unfold(tuple(window.without_padding() for window in windows)))
    return _gathered(x, patches, [(0,), tuple(range(1, x.ndim)), tuple(range(x.ndim, patches.ndim))])


@operation("x", sizes=("output_size",))
def fold(
    x: Array,
    output_size: Sizes,
    kernel_size: Sizes,
    *,
    dilation: Sizes = 1,
    padding: Padding = 0,
    stride: Sizes = 1,
    out: Array | None = None,
) -> Array:
    """The adjoint of `unfold`: adds each column into its window. If no size is a tuple, there are 2 axes."""
    arguments = output_size, kernel_size, dilation, padding, stride
    rank = next((len(argument) for argument in arguments if isinstance(argument, (tuple, list))), 2)
    if x.ndim != 3 or not 1 <= rank <= 3:
        raise ShapeError(
            f"fold takes x of shape (batch, channels * window size, windows) and 1 to 3 spatial axes, "
            f"not {x.shape} and {rank}"
        )
    lengths, window = tuple(sizes(output_size, "output_size", rank)), sizes(kernel_size, "kernel_size", rank)
    windows = make_windows(lengths, window, stride, padding, dilation)
    outputs, (channels, left) = [axis.outputs for axis in windows], divmod(x.shape[1], math.prod(window))
    if left or x.shape[2] != math.prod(outputs):
        raise ShapeError(
            f"fold's x has shape {x.shape}, and {outputs} windows of {window} elements need "
            f"(batch, a multiple of {math.prod(window)}, {math.prod(outputs)})"
        )
    return folded(x.reshape(x.shape[0], channels, *window, *outputs), windows)
