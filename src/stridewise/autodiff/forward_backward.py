"""A graph as a forward plan and a backward plan, for another library's autograd to call at different times.

The forward plan gives the outputs and the *residuals*: those of its intermediate arrays that are worth
keeping, in whatever layout suits. The backward plan reads them, the *saved* arguments and the outputs'
gradients, called *cotangents*. It is made when the cotangents' layouts are known.

On the host the residuals lie in one block, in the order in which they are made. That block is also both
plans' workspace. While layer 1 runs forward, its temporary arrays lie where layer 2's residual will be. While
it runs backward, they lie where that residual was.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

from ..interop.kind import ArrayKind
from ..ir.devices import Device, DeviceArray
from ..ir.dtypes import is_float
from ..ir.memory import address_of
from ..ir.node import Argument, Host, Node, Primitive, Spec, apply, substitute, walk
from ..ir.plan import Workspace
from ..passes.plan_memory import footprint
from ..primitives.contraction import ConvGradWeight, Convolution, Matmul
from ..primitives.views import Detach, Marker, View, base_of, reapply
from ..runtime import checksum
from ..runtime.program import NativeProgram, PlanCache, Program, ReferenceProgram, result_spec
from .backward import Nodes, backward, stand_ins, worth_keeping

# Takes the outputs, their specs (None for any layout), the number of arguments and any workspace.
Planner = Callable[[Sequence[Node], Sequence[Spec | None], int, Workspace | None], Program]

_PAGE = 4096

Cotangents = Sequence[Host | None]  # One for each output. None stands for zeros.


def planner(tune: bool = False, reference: bool = False, device: Device | None = None) -> Planner:
    def plan(
        outputs: Sequence[Node], specs: Sequence[Spec | None], arguments: int, workspace: Workspace | None
    ) -> Program:
        if reference:
            settled = [spec or result_spec(x) for spec, x in zip(specs, outputs)]
            return ReferenceProgram(outputs, settled, device)
        return NativeProgram(outputs, specs, arguments, time.perf_counter(), tune, device, workspace)

    return plan


class ForwardBackward:
    """`outputs` are nodes over arguments like `arrays`. Those at the positions `wanted` get gradients."""

    watch = staticmethod(checksum.watch)

    def __init__(
        self,
        outputs: Sequence[Node],
        arrays: Sequence[Host | Spec],
        wanted: Sequence[int],
        plan: Planner | None = None,
        specs: Sequence[Spec] | None = None,
    ) -> None:
        self._outputs, self._plan = tuple(outputs), plan or planner()
        self._arguments = _arguments(arrays)
        self._wanted = wanted
        active = depending_on(self._outputs, [self._arguments[position] for position in wanted])
        self.has_gradient = [node in active for node in outputs]

        _, gradients = self._gradients([node.spec if node in active else None for node in outputs])
        needed = set(walk(gradients))
        self.saved = [position for position, node in enumerate(self._arguments) if node in needed]
        residuals = worth_keeping(gradients, set(walk(outputs)))
        self._residuals = tuple(sorted(residuals, key=lambda node: node.depth))
        # The saved arguments that the backward pass does more with than convolve or multiply as matrices.
        read = _read_outside_contractions(gradients, set(residuals))
        self.recomputed_from = {position for position in self.saved if self._arguments[position] in read}
        sizes = (footprint(node.nbytes) for node in self._residuals)
        *self._offsets, self._workspace_bytes = itertools.accumulate(sizes, initial=0)
        workspace = None
        if self._workspace_bytes and not any(isinstance(array, DeviceArray) for array in arrays):
            workspace = Workspace(self._workspace_bytes, results=dict(enumerate(self._offsets, len(outputs))))
        self._has_workspace = workspace is not None
        layouts = [*(specs or map(result_spec, outputs)), *(None for _ in self._residuals)]
        count = len(arrays) + self._has_workspace
        self._forward = self._plan((*outputs, *self._residuals), layouts, count, workspace)
        self._backward = PlanCache[tuple[list[int], Program]]()
        self._derivatives = PlanCache[tuple[list[int], ForwardBackward]]()

    def forward(self, arrays: Sequence[Host], kind: ArrayKind) -> tuple[list[Host], list[Host], Host | None]:
        """The outputs, the residuals, and the array that owns their block."""
        count, memory = len(self._outputs), None
        if self._has_workspace:
            memory = np.empty(self._workspace_bytes + _PAGE, np.uint8)
            block = _aligned(memory)
            residuals = (self._forward.view(i, block, at) for i, at in enumerate(self._offsets, count))
            arrays, results = [*arrays, block], [*self._forward.allocate_for(kind, count), *residuals]
        else:
            results = self._forward.allocate_for(kind)
        self._forward.run(arrays, results)
        return results[:count], results[count:], memory

    def backward(
        self, kept: Sequence[Host], cotangents: Cotangents, kind: ArrayKind, spent: Host | None = None
    ) -> dict[int, Host]:
        """The gradients by position, from the saved arguments and then the residuals.

        An argument that no cotangent reaches is left out. `spent` owns the residuals' block, which
        is then overwritten.
        """
        arrays, key = _joined(kept, cotangents)
        workspace, blocks = None, []
        if spent is not None:  # Hooks may have moved the residuals, which is why their places are checked.
            start, offsets = address_of(_aligned(spent)), dict(enumerate(self._offsets, len(self.saved)))
            if all(address_of(kept[i]) == start + offset for i, offset in offsets.items()):
                workspace, blocks = Workspace(self._workspace_bytes, arguments=offsets), [_aligned(spent)]
        if (entry := self._backward.get((key, workspace is None))) is None:
            positions, gradients = self._over(arrays, cotangents, self._residuals)
            program = self._plan(gradients, self._gradient_specs(positions), len(arrays + blocks), workspace)
            entry = self._backward.keep((key, workspace is None), (positions, program))
        positions, program = entry
        results = program.allocate_for(kind)
        program.run(arrays + blocks, results)
        return dict(zip(positions, results))

    def derivative(
        self, saved: Sequence[Host], cotangents: Cotangents, wanted: tuple[int, ...]
    ) -> tuple[list[int], ForwardBackward]:
        """The backward pass as a graph with gradients of its own, and the positions that its outputs are for.

        Its arguments are the saved ones and the cotangents that exist. It computes the residuals again.
        """
        arrays, key = _joined(saved, cotangents)
        if (entry := self._derivatives.get((key, wanted))) is None:
            positions, gradients = self._over(arrays, cotangents, ())
            plans = ForwardBackward(gradients, arrays, wanted, self._plan, self._gradient_specs(positions))
            entry = self._derivatives.keep((key, wanted), (positions, plans))
        return entry

    def explain(self) -> str:
        return self._forward.explain()

    def _gradients(self, cotangents: Sequence[Spec | None]) -> tuple[list[int], Nodes]:
        """The wanted positions that such cotangents reach, and their gradients."""
        outputs = tuple(node for node, spec in zip(self._outputs, cotangents) if spec)
        reached = set(walk(outputs, _blocks))
        positions = [position for position in self._wanted if self._arguments[position] in reached]
        variables = tuple(self._arguments[position] for position in positions)
        return positions, backward(outputs, stand_ins(cotangents), variables)

    def _over(self, arrays: Sequence[Host], cotangents: Cotangents, known: Nodes) -> tuple[list[int], Nodes]:
        """`_gradients` over new arguments: the saved ones, the nodes that are `known` and the cotangents."""
        specs = [None if array is None else Spec.of(array) for array in cotangents]
        positions, gradients = self._gradients(specs)
        old = (*(self._arguments[position] for position in self.saved), *known, *stand_ins(specs))
        for node, array in zip(old, arrays):
            if (node.shape, node.dtype) != (array.shape, array.dtype):
                raise RuntimeError(
                    f"a tensor that was saved as {node.dtype} of shape {node.shape} has become "
                    f"{array.dtype} of shape {array.shape}: leave it alone until the backward pass"
                )
        return positions, tuple(substitute(gradients, dict(zip(old, _arguments(arrays))), rebuild))

    def _gradient_specs(self, positions: Sequence[int]) -> list[Spec]:
        return [result_spec(self._arguments[position]) for position in positions]


def _aligned(memory: Host) -> Host:
    return memory[-address_of(memory) % _PAGE :]


def _arguments(arrays: Sequence[Host | Spec]) -> Nodes:
    specs = (array if isinstance(array, Spec) else Spec.of(array) for array in arrays)
    return tuple(apply(Argument(position, spec)) for position, spec in enumerate(specs))


def _joined(kept: Sequence[Host], cotangents: Cotangents) -> tuple[list[Host], object]:
    """A backward pass's arguments, and all that can differ between two such lists."""
    key = tuple(None if x is None else (x.shape, x.strides, x.dtype) for x in (*kept, *cotangents))
    return [*kept, *(array for array in cotangents if array is not None)], key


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
