"""GEMMs, convolutions and weight gradients as loop nests, which is how both kernels see them."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from ....ir.layout import Shape, Strides, merge_axes
from ....ir.node import Node
from ....ir.plan import MemRef
from ....primitives.contraction import Convolution
from ....primitives.geometry import Window
from ...shared.steps import Run, extent, has_even_pixels, stride_along

Role = Literal["batch", "row", "column", "depth"]
Move = tuple[Run, int] | None  # The axes of an array that one step moves along, and by how many elements.


class LoopAxis(NamedTuple):
    role: Role
    extent: int
    a: Move
    b: Move
    y: Move


class LoopNest(NamedTuple):
    axes: tuple[LoopAxis, ...]
    # Each is an axis of outputs, its axis of taps, and their window.
    windows: tuple[tuple[int, int, Window], ...] = ()
    # Whether a has the windows' outputs, and y the elements that they slide over.
    is_transposed: bool = False

    def having(self, role: Role) -> tuple[int, ...]:
        return tuple(number for number, axis in enumerate(self.axes) if axis.role == role)

    def extents(self, numbers: tuple[int, ...]) -> list[int]:
        return [self.axes[number].extent for number in numbers]

    def size(self, role: Role) -> int:
        return math.prod(self.extents(self.having(role)))

    @property
    def gemm_shape(self) -> Shape:
        """How many GEMMs it is, and their rows and columns."""
        return self.size("batch"), self.size("row"), self.size("column")

    def strides(self, operand: str, array: MemRef | Node) -> Strides:
        moves: list[Move] = [getattr(axis, operand) for axis in self.axes]
        return tuple(stride_along(array, move[0]) * move[1] if move else 0 for move in moves)

    def by_stride(self, numbers: tuple[int, ...], operand: str, array: Node) -> tuple[int, ...]:
        """Those axes, with the one along which the array is nearest to contiguous last."""
        strides = self.strides(operand, array)
        return tuple(sorted(numbers, key=lambda n: (self.axes[n].extent > 1, -abs(strides[n]))))

    def padding(self, array: MemRef) -> int:
        """The offset in a of the first element of padding."""
        strides = self.strides("a", array)
        return -sum(strides[output] // window.stride * window.before for output, _, window in self.windows)

    def fits(self, operand: str, shape: tuple[int, ...], arrays: list[Strides]) -> bool:
        """Whether such arrays have a single stride along each group of axes that the nest has merged."""
        moves: list[Move] = [getattr(axis, operand) for axis in self.axes]
        return all(len(merge_axes(shape, move[0], arrays)) <= 1 for move in moves if move)


GROUP, OUTPUT, IMAGE, CHANNEL = range(4)  # The first axes of a convolution's nest. Pixels and taps follow.


def of_convolution(conv: Convolution, x: Node, w: tuple[int, ...], y: Node) -> LoopNest:
    """With x as a, the weights as b, and pixels as rows."""
    outputs, inputs, spatial = w[0] // conv.groups, w[1], tuple(range(2, x.ndim))
    axes = [
        LoopAxis("batch", conv.groups, ((1,), inputs), ((0,), outputs), ((1,), outputs)),
        LoopAxis("column", outputs, None, ((0,), 1), ((1,), 1)),
        LoopAxis("row", x.shape[0], ((0,), 1), None, ((0,), 1)),
        LoopAxis("depth", inputs, ((1,), 1), ((1,), 1), None),
    ]
    is_pointwise = all(window.is_pointwise for window in conv.windows)
    # A phase of a depthwise gradient may be pointwise, and stores to pixels that are not evenly spaced.
    if is_pointwise and not inputs == 1 < conv.groups and has_even_pixels(x.shape, [x.strides, y.strides]):
        return LoopNest((*axes, LoopAxis("row", extent(x.shape, spatial), (spatial, 1), None, (spatial, 1))))
    windows = []
    for axis, window in zip(spatial, conv.windows):
        windows.append((len(axes), len(axes) + 1, window))
        axes.append(LoopAxis("row", window.outputs, ((axis,), window.stride), None, ((axis,), 1)))
        axes.append(LoopAxis("depth", window.size, ((axis,), window.dilation), ((axis,), 1), None))
    return LoopNest(tuple(axes), tuple(windows))


def of_input_gradient(conv: Convolution, dy: Node, w: tuple[int, ...], dx: Node) -> LoopNest:
    """With dy as a. `w` is the weights' shape, with each group's inputs and outputs exchanged."""
    axes, windows, _ = of_convolution(conv, dy, w, dx)
    lengths = {output: window.length for output, _, window in windows}
    axes = tuple(axis._replace(extent=lengths.get(n, axis.extent)) for n, axis in enumerate(axes))
    return LoopNest(axes, windows, is_transposed=True)


def of_weight_gradient(conv: Convolution, x: Node, w: tuple[int, ...], dy: Node) -> LoopNest:
    """The same nest, with dy as b and the pixels as the depth. The result gains a first axis, of splits."""
    axes, windows, _ = of_convolution(conv, x, w, dy)
    roles: dict[Role, Role] = {"row": "depth", "depth": "row"}

    def exchanged(axis: LoopAxis) -> LoopAxis:
        result = axis.b and (tuple(number + 1 for number in axis.b[0]), axis.b[1])
        return LoopAxis(roles.get(axis.role, axis.role), axis.extent, axis.a, axis.y, result)

    return LoopNest(tuple(map(exchanged, axes)), windows)


def of_matmul(a: Node, b: Node) -> LoopNest:
    """For a and b with the same batch shape."""
    *stack, row, column = (((axis,), 1) for axis in range(a.ndim))
    return LoopNest((
        *(LoopAxis("batch", length, move, move, move) for length, move in zip(a.shape, stack)),
        LoopAxis("column", b.shape[-1], None, column, column),
        LoopAxis("row", a.shape[-2], row, None, row),
        LoopAxis("depth", a.shape[-1], column, row, None),
    ))  # fmt: skip
