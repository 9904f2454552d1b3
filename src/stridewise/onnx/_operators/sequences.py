"""Sequences and optionals, on the host. An optional is its content or None."""

import itertools
from typing import Any

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array
from stridewise.onnx._limits import reserve, reserve_sequence
from stridewise.onnx._operators.table import Flag, operator, single_axis
from stridewise.onnx._sequence import TensorSequence
from stridewise.onnx._values import cut

_gives_container = {"on_host": True, "gives_tensors": False}


def _place(sequence: TensorSequence, position: Array, spare: int = 0) -> int:
    """Counted from the front. It may lie up to `spare` past the last tensor, and by default does."""
    count = len(sequence)
    place: int = count + spare - 1 if position is None else position.item()
    if not -count <= place < count + spare:
        raise IndexError(f"position {place} is out of range for a sequence of {count} tensors")
    return place + count if place < 0 else place


@operator("SequenceEmpty", ignores=["dtype"], **_gives_container)
def empty() -> TensorSequence:
    return TensorSequence.of(())


@operator("SequenceConstruct", **_gives_container)
def construct(*tensors: Array) -> TensorSequence:
    return TensorSequence.of(tensors)


@operator("SequenceInsert", **_gives_container)
def insert(sequence: TensorSequence, x: Array, position: Array = None) -> TensorSequence:
    if sequence and (dtype := sequence.tensors[0].dtype) != x.dtype:
        raise TypeError(f"it cannot insert a tensor of {x.dtype} into a sequence of {dtype}")
    return sequence.inserted(_place(sequence, position, spare=1), x)


@operator("SequenceErase", **_gives_container)
def erase(sequence: TensorSequence, position: Array = None) -> TensorSequence:
    return sequence.erased(_place(sequence, position))


@operator("SequenceAt", on_host=True)
def at(sequence: TensorSequence, position: Array) -> Array:
    return sequence.tensors[_place(sequence, position)]


@operator("SequenceLength", on_host=True)
def length(sequence: TensorSequence) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SplitToSequence", **_gives_container)
def split(x: Array, lengths: Array = None, *, axis: int = 0, keepdims: Flag = 1) -> TensorSequence:
    """`lengths` has each piece's, or one for all. Without it they have length 1, and may lose the axis."""
    axis = single_axis(axis, x.ndim)
    whole, given = x.shape[axis], 1 if lengths is None else lengths.tolist()
    if isinstance(given, int) and given > 0:
        reserve_sequence(-(-whole // given))
        edges = [*range(0, whole, given), whole]
    elif isinstance(given, list) and lengths.ndim == 1 and min(given, default=0) >= 0 and sum(given) == whole:
        reserve_sequence(len(given))
        edges = [0, *itertools.accumulate(given)]
    else:
        raise ShapeError(f"it cannot split an axis of length {whole} into pieces of {lengths}")
    pieces = [cut(x, axis, slice(*span)).copy() for span in itertools.pairwise(edges)]
    return TensorSequence.of(pieces if keepdims or lengths is not None else (x.squeeze(axis) for x in pieces))


@operator("ConcatFromSequence", on_host=True)
def concatenate(sequence: TensorSequence, *, axis: int, new_axis: Flag = 0) -> Array:
    if not (tensors := sequence.tensors):
        raise ValueError("its sequence is empty")
    reserve([sum(x.size for x in tensors)], tensors[0].dtype)
    return np.stack(tensors, axis) if new_axis else np.concatenate(tensors, axis)


@operator("Optional", ignores=["type"], **_gives_container)
def optional(content: Any = None) -> list[Any]:
    return [content]


@operator("OptionalHasElement", on_host=True)
def has_element(optional: Any = None) -> Array:
    return np.array(optional is not None)


@operator("OptionalGetElement", **_gives_container)
def get_element(optional: Any) -> list[Any]:
    if optional is None:
        raise ValueError("its optional is empty")
    return [optional]
