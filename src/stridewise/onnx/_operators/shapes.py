"""Operators that rearrange elements. Most are views, and cost nothing."""

import itertools
import math
from typing import Literal

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, axes_of, broadcast_shapes, constant
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Flag, Ints, operator, single_axis
from stridewise.onnx._values import as_scalar, cut


@operator("Reshape")
def reshape(x: Array, shape: Ints, *, allowzero: Flag = 0) -> Array:
    if not allowzero and 0 in shape[x.ndim :]:
        raise ShapeError(f"a 0 in the new shape {shape} stands for an axis that the input does not have")
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)])


@operator("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else single_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.squeeze(tuple(axes) if axes else None)


@operator("Unsqueeze")
def unsqueeze(x: Array, axes: Ints) -> Array:
    return np.expand_dims(x, tuple(axes))


@operator("Transpose")
def transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.transpose(perm)


@operator("Concat")
def concatenate(*inputs: Array, axis: int) -> Array:
    return np.concatenate(inputs, axis)


@operator("Split")
def split_axis(
    x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, node: Node
) -> Array:
    axis, count = single_axis(axis, x.ndim), len(node.outputs)
    length = x.shape[axis]
    if not split:
        part = length // count if num_outputs is None else math.ceil(length / count)
        split = [part] * (count - 1) + [part if num_outputs is None else length - part * (count - 1)]
    if (
        len(split) != count
        or sum(split) != length
        or any(n < 0 for n in split)
        or num_outputs not in (None, count)
    ):
        raise ShapeError(f"cannot split {length} elements into {count} outputs of lengths {split}")
    edges = itertools.pairwise([0, *itertools.accumulate(split)])
    return [cut(x, axis, slice(start, end)) for start, end in edges]


@operator("Expand")
def expand(x: Array, shape: Ints) -> Array:
    check_size(shape, x.dtype, "its result")
    return np.broadcast_to(x, broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile")
def tile(x: Array, repeats: Ints) -> Array:
    if len(repeats) != x.ndim or any(n < 0 for n in repeats):
        raise ShapeError(f"its repeats {repeats} must be a count for each of {x.ndim} axes")
    check_size([count * length for count, length in zip(repeats, x.shape)], x.dtype, "its result")
    return np.tile(x, repeats)


@operator("Pad")
def pad(
    x: Array,
    pads: Ints,
    value: Array = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """A negative width crops, before anything is added."""
    chosen, widths = axes_of(axes, x.ndim), [(0, 0)] * x.ndim
    if len(pads) != 2 * len(chosen):
        raise ShapeError(f"its pads {pads} must be two numbers for each of {len(chosen)} axes")
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :]):
        widths[axis] = before, after
    shape = tuple(length + sum(width) for length, width in zip(x.shape, widths))
    check_size(shape, x.dtype, "its result")
    fill = constant(value or 0, x.dtype) if value is None or isinstance(value, float) else as_scalar(value)
    x = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)]
    if not x.size and mode == "constant":
        return np.broadcast_to(fill, shape)
    y = sw.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode, fill)
    if y.shape != shape:
        raise ShapeError(f"its pads {pads} crop more elements than there are")
    return y


def _check_blocks(x: Array, blocksize: int) -> None:
    if x.ndim != 4 or blocksize < 1:
        raise ShapeError(f"it takes four axes and a positive block size, not {x.ndim} and {blocksize}")


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    _check_blocks(x, blocksize)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    _check_blocks(x, blocksize)
    batch, channels = x.shape[:2]
    height, width = (length // blocksize for length in x.shape[2:])
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, height, width)
