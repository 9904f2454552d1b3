"""What the CPU's algorithms share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir.dtypes import DType
from ...ir.layout import Strides, channels_last
from ...ir.node import Node
from ...ir.plan import Expression, MemRef, Step
from ...ir.symbolic import is_static
from ...primitives.elementwise import Elementwise, in_order
from ...primitives.geometry import Window, Windows
from ..shared.access import Fused, Tensor
from ..shared.arguments import Fixed, Streamed
from ..shared.steps import Lowered, varying_types
from . import isa
from .launch import Launch, LibraryCall

# A large step offers at least this many tasks, so that it fills a large machine and balances on a small one.
MANY_TASKS = 64
# Elements in a task that is bound by memory: a few microseconds, against about 0.1 µs to claim it.
TASK_ELEMENTS = 8192
# A sum in stages has at least so many partial sums, since an axis of 1 would need a plan of its own.
FEWEST_SPLITS = 2
# An array this large has left the last-level cache by the time that it is read.
_STREAMED_BYTES = 24 << 20


class CpuAlgorithm(Lowered):
    def launch(self, step: Step, prologue: Expression) -> Launch | LibraryCall:
        raise NotImplementedError

    def reduction_splits(self, node: Node) -> int | None:
        """How many partial sums its tasks make of a fused reduction over the spatial axes, if it can."""
        return None


def lanes_for(dtype: DType) -> int:
    return isa.current().lanes(max(dtype.itemsize, 4))


def lanes_for_formulas(*expressions: Expression) -> int:
    """A vector of the widest type in them."""
    return isa.current().lanes(8 if any(name.endswith("64") for name in varying_types(*expressions)) else 4)


def has_few_channels(channels: int, dtype: DType) -> bool:
    return 2 * channels <= lanes_for(dtype) or channels < 4 <= lanes_for(dtype)


def is_channels_first(x: Node) -> bool:
    return x.strides[-1] == 1 and x.order[-1] != 1


def in_three_axes(windows: Windows) -> Windows:
    return (Window(1, 1),) * (3 - len(windows)) + windows


def with_channels_inside(x: Node) -> Node:
    """`x` itself if vectors can run along its channels, and a channels-last copy otherwise."""
    return x if x.strides[1] == 1 or x.shape[1] == 1 else in_order(x, channels_last(x.ndim))


def source_of(x: Node) -> Node:
    """The node before a chain of elementwise work, by way of the largest and latest inputs."""
    while isinstance(x.primitive, Elementwise):
        x = max(x.inputs, key=lambda node: (node.size, node.depth))
    return x


def small_stride(stride: int) -> int:
    """Compiled in if a vector at that stride is a few whole vectors and a shuffle."""
    return Fixed(stride) if 0 <= stride <= 4 else stride


def tensor(array: MemRef, strides: Strides, tiled: bool = False) -> Tensor:
    """Compiles in what changes the instructions: a small last stride, and in a tile a row stride of 0."""
    if not any(strides):
        return Tensor(array, (Fixed(0),) * len(strides))
    *outer, last = strides
    if tiled and outer[-1] == 0:
        outer[-1] = Fixed(0)
    return Tensor(array, (*outer, small_stride(last)))


def _is_streamed(array: MemRef) -> bool:
    """Not an intermediate array whose size varies: each layer would have its own edge between classes."""
    return (array.buffer.kind != "arena" or is_static(array.shape)) and array.nbytes >= _STREAMED_BYTES


def bind(
    expression: Expression, strides: Callable[[MemRef], Strides], tiled: bool = False, streams: bool = False
) -> Fused:
    """The expression as a kernel sees it, given each array's strides along the kernel's axes.

    `streams` is for a kernel that walks its arrays front to back, and never reads its results.
    """

    def walked(array: MemRef) -> MemRef:
        return Streamed(**vars(array)) if streams and _is_streamed(array) else array

    def result(array: MemRef, along: Strides) -> Tensor:
        *outer, last = along
        step = Fixed(1) if last in (0, 1) else last  # Only a single element has a 0.
        return Tensor(walked(array) if array.dtype.itemsize >= 4 else array, (*outer, step))

    def partial(array: MemRef) -> Tensor:
        *outer, _, last = strides(replace(array, strides=array.strides[:2] + (0,) * len(array.strides[2:])))
        return result(array, (array.strides[2], *outer, Fixed(0), last))

    return Fused(
        expression.formula,
        tuple(tensor(walked(array), strides(array), tiled) for array in expression.operands),
        tuple(result(array, strides(array)) for array in expression.results),
        tuple(map(partial, expression.sums)),
    )
