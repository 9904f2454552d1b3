"""A graph as a forward plan and a backward plan, for another library's autograd to call at different times.

The forward plan gives the outputs and the *residuals*: those of its intermediate arrays that are worth
keeping, in whatever layout suits. The backward plan reads them, the *saved* arguments and the outputs'
gradients, called *cotangents*. It is made when the cotangents' layouts are known.

On the host the residuals lie in one block, in the order in which they are made. That block is also both
plans' workspace. While layer 1 runs forward, its temporary arrays lie where layer 2's residual will be. While
it runs backward, they lie where that residual was.

On a GPU they lie in one block too, which is no workspace. A plan is replayed as a graph only if its large
arrays come at addresses that it has seen, and an allocator repeats one address far sooner than dozens.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..interop.kind import ArrayKind
from ..ir.devices import Device
from ..ir.dtypes import DType, is_float
from ..ir.layout import Shape
from ..ir.memory import address_of
from ..ir.node import Argument, Host, Node, Primitive, Spec, apply, substitute, walk
from ..ir.plan import Workspace
from ..passes.plan_memory import footprint
from ..primitives.contraction import ConvGradWeight, Convolution, Matmul
from ..primitives.views import Detach, Marker, View, base_of, reapply
from ..runtime import checksum, recycling
from ..runtime.program import Program, ReferenceProgram, native_program, result_spec
from ..runtime.size_classes import Layout, PlanCache, SizeClasses, Sizes
from .backward import Nodes, backward, stand_ins, worth_keeping
from .resizing import Resizable

T = TypeVar("T")
Run = Callable[..., None]

_BYTE = np.dtype(np.uint8)
Cotangents = Sequence[Host | None]  # One for each output. None stands for zeros.


class Planner(NamedTuple):
    tune: bool = False
    reference: bool = False
    device: Device | None = None

    def __call__(
        self,
        outputs: Sequence[Node],
        specs: Sequence[Spec | None],
        arguments: int,
        workspace: Workspace | None,
    ) -> Program:
        """A result with no spec takes any layout."""
        if self.reference:
            settled = [spec or result_spec(x) for spec, x in zip(specs, outputs)]
            return ReferenceProgram(outputs, settled, self.device)
        return native_program(
            outputs, specs, arguments, time.perf_counter(), self.tune, self.device, workspace
        )


class _Graph(NamedTuple):
    outputs: Nodes
    arguments: Nodes
    residuals: Nodes = ()

    def gradients(self, wanted: Sequence[int], cotangents: Sequence[Spec | None]) -> tuple[list[int], Nodes]:
        """The wanted positions that such cotangents reach, and their gradients."""
        outputs = tuple(node for node, spec in zip(self.outputs, cotangents) if spec)
        reached = set(walk(outputs, _blocks))
        positions = [position for position in wanted if self.arguments[position] in reached]
        variables = tuple(self.arguments[position] for position in positions)
        return positions, backward(outputs, stand_ins(cotangents), variables)


class _Backward(NamedTuple):
    """The gradients at some positions, as nodes over the backward pass's own arguments."""

    positions: list[int]
    gradients: Nodes
    specs: list[Spec]
    arguments: list[Spec]
    residuals: Nodes


class _Shared:
    """What is the same at every size that the forward plan serves."""

    def __init__(
        self, graph: _Graph, wanted: Sequence[int], plan: Planner, wrap: Callable[[Run], Run]
    ) -> None:
        self.graph, self.wanted, self.plan, self.wrap = Resizable(graph), wanted, plan, wrap
        self.classes = SizeClasses[Any]()


@dataclass(eq=False)
class ForwardBackward:
    """Plain data, which holds symbols if its graph does."""

    shared: _Shared
    sizes: Sizes  # Those that the graph's symbols follow from.
    program: Program
    saved: list[int]
    recomputed_from: set[int]  # The saved arguments that the backward pass does more with than contract.
    has_gradient: list[bool]
    kept: list[tuple[Shape, DType]]  # Of the saved arguments and the residuals.
    offsets: list[int]  # Of the residuals in their block, and then its end. Empty if there is no block.

    watch = staticmethod(checksum.watch)

    def __post_init__(self) -> None:
        self._later = PlanCache[Any]()

    @staticmethod
    def of(
        outputs: Sequence[Node],
        arguments: Sequence[Spec],
        wanted: Sequence[int],
        plan: Planner,
        specs: Sequence[Spec] | None = None,
        wrap: Callable[[Run], Run] = lambda run: run,
    ) -> ForwardBackward:
        """The arguments at the positions `wanted` get gradients. Each plan runs as `wrap(run)`."""
        graph = _Graph(tuple(outputs), _arguments(arguments))
        active = depending_on(graph.outputs, [graph.arguments[position] for position in wanted])
        _, gradients = graph.gradients(wanted, [node.spec if node in active else None for node in outputs])
        needed = set(walk(gradients))
        saved = [position for position, node in enumerate(graph.arguments) if node in needed]
        residuals = tuple(sorted(worth_keeping(gradients, set(walk(outputs))), key=lambda node: node.depth))
        read = _read_outside_contractions(gradients, set(residuals))

        offsets, workspace = _offsets(residuals), None
        if has_block := not plan.device and bool(offsets[-1]):
            workspace = Workspace(offsets[-1], results=dict(enumerate(offsets[:-1], len(outputs))))
        layouts = [*(specs or map(result_spec, outputs)), *(None for _ in residuals)]
        shared = _Shared(graph._replace(residuals=residuals), wanted, plan, wrap)
        return ForwardBackward(
            shared,
            shared.graph.sizes,
            plan((*outputs, *residuals), layouts, len(arguments) + has_block, workspace),
            saved,
            {position for position in saved if graph.arguments[position] in read},
            [node in active for node in outputs],
            [(x.shape, x.dtype) for x in (*map(graph.arguments.__getitem__, saved), *residuals)],
            offsets if offsets[-1] else [],
        )

    def forward(
        self, arrays: Sequence[Host], kind: ArrayKind, apart: bool = False
    ) -> tuple[list[Host], list[Host], Any]:
        """The outputs, the residuals, and the array that owns their block. With `apart` a GPU has none."""
        count, program = len(self.has_gradient), self.program
        memory: Any = None
        block: Any
        if not self.offsets or (apart and program.device):
            results = program.allocate_for(kind)
        else:
            if program.device:  # First, so that no output takes a part of its last place.
                memory = block = program.device.allocator([Spec.dense((self.offsets[-1],), _BYTE)])()[0]
            else:
                memory = block = recycling.recycled_bytes(self.offsets[-1])
                arrays = [*arrays, block]
            results = [*program.allocate_for(kind, count), *self.residuals_in(block)]
        self.shared.wrap(program.run)(arrays, results)
        return results[:count], results[count:], memory

    def residuals_in(self, block: Any) -> list[Host]:
        places = enumerate(self.offsets[:-1], len(self.has_gradient))
        return [self.program.view(position, block, offset) for position, offset in places]

    def backward(
        self, kept: Sequence[Host], cotangents: Cotangents, kind: ArrayKind, spent: Host | None = None
    ) -> dict[int, Host]:
        """The gradients by position, from the saved arguments and then the residuals.

        An argument that no cotangent reaches is left out. `spent` owns the residuals' block, which
        is then overwritten.
        """
        blocks, first = [], len(self.saved)
        if spent is not None:  # Hooks may have moved the residuals, which is why their places are checked.
            start = address_of(spent)
            if all(address_of(x) == start + offset for x, offset in zip(kept[first:], self.offsets)):
                blocks = [spent]

        def plan(graph: _Backward) -> tuple[list[int], Program]:
            *offsets, end = _offsets(graph.residuals)
            workspace = Workspace(end, arguments=dict(enumerate(offsets, first))) if blocks else None
            count = len(graph.arguments) + len(blocks)
            return graph.positions, self.shared.plan(graph.gradients, graph.specs, count, workspace)

        arrays, (positions, program) = self._planned(kept, cotangents, bool(blocks), plan)
        results = program.allocate_for(kind)
        self.shared.wrap(program.run)(arrays + blocks, results)
        return dict(zip(positions, results))

    def derivative(
        self, saved: Sequence[Host], cotangents: Cotangents, wanted: tuple[int, ...]
    ) -> tuple[list[int], ForwardBackward]:
        """The backward pass as a graph with gradients of its own, and the positions that its outputs are for.

        Its arguments are the saved ones and the cotangents that exist. It computes the residuals again.
        """

        def plan(graph: _Backward) -> tuple[list[int], ForwardBackward]:
            how = self.shared.plan, graph.specs, self.shared.wrap
            return graph.positions, ForwardBackward.of(graph.gradients, graph.arguments, wanted, *how)

        return self._planned(saved, cotangents, wanted, plan)[1]

    def explain(self) -> str:
        return self.program.explain()

    def _planned(
        self, kept: Sequence[Host], cotangents: Cotangents, purpose: Any, plan: Callable[[_Backward], T]
    ) -> tuple[list[Host], T]:
        """A backward pass's arguments, and what `plan` makes of its graph."""
        key = purpose, *(None if x is None else (x.shape, x.strides, x.dtype) for x in (*kept, *cotangents))
        arrays = [*kept, *(array for array in cotangents if array is not None)]
        if (found := self._later.get(key)) is None:
            given = [array is not None for array in cotangents]
            expected = [
                *self.kept[: len(kept)],
                *(y[:2] for y in itertools.compress(self.program.specs, given)),
            ]
            _check_kept(arrays, expected)
            found = self._later.keep(key, self._find(arrays, given, purpose, plan))
        return arrays, found

    def _find(self, arrays: list[Host], given: list[bool], purpose: Any, plan: Callable[[_Backward], T]) -> T:
        """The arrays' lengths follow from the forward plan's sizes, so only their other strides are new."""
        pairs = [Layout.of(Spec.of(array)) for array in arrays]
        layouts, count = [layout for layout, _ in pairs], len(self.sizes)

        def at(sizes: Sizes) -> T:
            graph: _Graph = self.shared.graph.at(sizes[:count])
            known = graph.residuals[: len(arrays) - sum(given) - len(self.saved)]
            old = [*map(graph.arguments.__getitem__, self.saved), *known]
            shapes = (x.shape for x in (*old, *itertools.compress(graph.outputs, given)))
            strides = iter(sizes[count:])
            specs = [layout.spec(shape, strides) for layout, shape in zip(layouts, shapes)]
            left = iter(specs[len(old) :])
            cotangents = [next(left) if is_given else None for is_given in given]
            positions, gradients = graph.gradients(self.shared.wanted, cotangents)
            moved = substitute(
                gradients, dict(zip((*old, *stand_ins(cotangents)), _arguments(specs))), rebuild
            )
            results = [result_spec(graph.arguments[position]) for position in positions]
            return plan(_Backward(positions, tuple(moved), results, specs, known))

        sizes = *self.sizes, *(stride for _, strides in pairs for stride in strides)
        found: T = self.shared.classes.for_sizes((purpose, *given, *layouts), sizes, at, range(count))
        return found


def _offsets(residuals: Nodes) -> list[int]:
    return list(itertools.accumulate((footprint(node.nbytes) for node in residuals), initial=0))


def _check_kept(arrays: Sequence[Host], expected: Sequence[tuple[Shape, DType]]) -> None:
    for array, (shape, dtype) in zip(arrays, expected):
        if (shape, dtype) != (array.shape, array.dtype):
            raise RuntimeError(
                f"a tensor that was saved as {dtype} of shape {shape} has become "
                f"{array.dtype} of shape {array.shape}: leave it alone until the backward pass"
            )


def _arguments(specs: Sequence[Spec]) -> Nodes:
    return tuple(apply(Argument(position, spec)) for position, spec in enumerate(specs))


def _blocks(node: Node) -> bool:
    """Whether no gradient passes through it."""
    return node.is_constant or isinstance(node.primitive, Detach) or not is_float(node.dtype)


def depending_on(outputs: Nodes, variables: Sequence[Node]) -> set[Node]:
    """The nodes that pass a gradient on to one of the variables."""
    active = set(variables)
    for node in walk(outputs, _blocks):
        if not (_blocks(node) or active.isdisjoint(node.inputs)):
            active.add(node)
    return active


def _read_outside_contractions(gradients: Nodes, residuals: set[Node]) -> set[Node]:
    """A convolution's padded input counts too: that padding may have been a step of the user's."""
    read: set[Node] = set()
    for node in walk(gradients, residuals.__contains__):
        windows = node.primitive.windows if isinstance(node.primitive, ConvGradWeight) else ()
        if any(window.padded > window.length for window in windows):
            read.add(base_of(node.inputs[1]))
        elif node not in residuals and not isinstance(node.primitive, (Convolution, Matmul, View)):
            read.update(map(base_of, node.inputs))
    return read


def rebuild(primitive: Primitive, inputs: Sequence[Node]) -> Node:
    """`reapply` drops the markers, which a second derivative needs."""
    return apply(primitive, *inputs) if isinstance(primitive, Marker) else reapply(primitive, inputs)
