"""What the GPU's algorithms share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from ...ir.layout import Order, Shape, Strides, ceil_div, merge_axes
from ...ir.node import Node
from ...ir.plan import Expression, MemRef, Step
from ...ir.symbolic import is_static, round_up_to_power
from ..shared.access import Fused, Tensor
from ..shared.arguments import Fixed, LibraryCall
from ..shared.steps import Lowered, Run, extent, stride_along, varying_types
from .driver import Properties
from .index_space import IndexSpace
from .launch import Launch

WARP = 32  # Work-items whose memory accesses are coalesced.
# Elements that a GPU's work-item moves at once. For float32 that is 16 bytes, the widest load.
GPU_LANES = 4


class GpuAlgorithm(Lowered):
    device: Properties

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch | LibraryCall:
        """`number` is the step's place in its plan."""
        raise NotImplementedError


def over_items(device: Properties, kernel: Any, schedule: object, arguments: Any, items: Any) -> Launch:
    groups = ceil_div(items, device.group_size)
    return Launch(kernel, schedule, arguments, groups, device.group_size, aligns=device.has_shared_memory)


def always_divides(divisor: int, length: int) -> bool:
    """At every size that the plan serves. It records no guard, so it is for choices that keep the bits."""
    return is_static(rest := length % divisor) and rest == 0


def lanes_for(device: Properties, length: int, itemsize: int = 4) -> int:
    """The widest vector that the device prefers and that divides `length`."""
    return next((n for n in (16, 8, 4) if n * itemsize <= device.vector_bytes and length % n == 0), 1)


def lanes_along(
    device: Properties, length: int, run: Run, *expressions: Expression, is_summed: bool = False
) -> int:
    """Lanes that are summed change the bits, so they are as many at any length, and need not divide it."""
    if any(stride_along(x, run) not in (0, 1) for expression in expressions for x in expression.arrays):
        return 1
    if device.has_shared_memory:
        return GPU_LANES if always_divides(GPU_LANES, length) and not is_summed else 1
    widest = next(n for n in (16, 8, 4, 1) if is_summed or always_divides(n, length))
    return lanes_for(device, widest, 8 if any("64" in name for name in varying_types(*expressions)) else 4)


def is_channels_last(x: Node) -> bool:
    return x.strides[1] == 1 < x.shape[1]


def power_of_two_above(number: int) -> int:
    return round_up_to_power(number, 2)


def typical(size: int) -> int:
    """The power of 4 that stands for the size in choices of speed: 1024 for 683 to 2730.

    A network's layers have a quarter of the pixels of earlier ones, so they all change class at once, and a
    few plans serve every image. It errs low, since an idle device costs more than a tile that is too small.
    """
    return round_up_to_power(ceil_div(3 * size, 8), 4)


def tensor(array: MemRef, strides: Strides) -> Tensor:
    """Strides of 0 and 1 become compile-time constants, which saves a multiplication."""
    return Tensor(array, tuple(Fixed(stride) if stride in (0, 1) else stride for stride in strides))


def bind(expression: Expression, strides: Callable[[MemRef], Strides]) -> Fused:
    """The expression as a kernel sees it, given each array's strides along the kernel's axes."""
    operands = tuple(tensor(x, strides(x)) for x in expression.operands)
    return Fused(expression.formula, operands, tuple(tensor(x, strides(x)) for x in expression.results), ())


class Walk(NamedTuple):
    """Maps work-items to a result: one for each vector of `lanes` elements, in memory order."""

    shape: Shape
    runs: list[Run]
    lanes: int = 1

    @staticmethod
    def over(shape: Shape, order: Order, arrays: Iterable[Strides], apart: Container[int] = ()) -> Walk:
        """Each axis that is kept `apart` is a run by itself. The others are merged where the arrays allow."""
        strides, runs = list(arrays), list[Run]()
        for is_apart, group in itertools.groupby(order, apart.__contains__):
            axes = list(group)
            runs += [(axis,) for axis in axes] if is_apart else merge_axes(shape, axes, strides)
        return Walk(shape, runs or [()])

    def in_vectors(self, device: Properties, *expressions: Expression, unless: Container[int] = ()) -> Walk:
        if any(axis in unless for axis in self.runs[-1]):
            return self
        return self._replace(lanes=lanes_along(device, self.extents[-1], self.runs[-1], *expressions))

    @property
    def extents(self) -> list[int]:
        return [extent(self.shape, run) for run in self.runs]

    @property
    def space(self) -> IndexSpace:
        *outer, last = self.extents
        return IndexSpace.of([*outer, last // self.lanes])

    def strides(self, array: MemRef) -> Strides:
        return tuple(stride_along(array, run) for run in self.runs)

    def tensor(self, array: MemRef) -> Tensor:
        return tensor(array, self.strides(array))

    def bind(self, expression: Expression) -> Fused:
        return bind(expression, self.strides)
