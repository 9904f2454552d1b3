"""Keeps a compiled function to one set of constants, though it is traced again for each class of sizes.

Say it computes `x * (w * 2)`, and `w` is edited or rebound between two traces. Its plans would then disagree,
and the old `w` is gone. A new constant alone proves nothing, since `np.arange(len(x))` is one too. So the
function is then traced once more, on the arguments of an earlier trace. That must give the same graph.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..errors import TracingError
from ..ir.node import Argument, Constant, Node, walk
from ..primitives.elementwise import operation_of
from ..runtime.size_classes import PlanCache
from ..trace.capture import Captures
from ..trace.tracing import Trace


class TracedCall(NamedTuple):
    trace: Trace
    outputs: list[Node]
    results: Any  # How the outputs are nested among the function's results.


Tracer = Callable[[Captures], TracedCall]  # Traces the function on one call's arguments.

# While a function is traced again, those that it calls need no check: a change in one shows in its graph.
_is_checking = ContextVar("is_checking", default=False)


class _Record(NamedTuple):
    tracer: Tracer
    outputs: list[Node]
    fixed: object  # The arguments that are no arrays.
    operations: tuple[object, ...]  # They differ between the function's branches.
    constants: set[Node]

    @property
    def nbytes(self) -> int:
        return sum(node.nbytes for node in self.constants)


class History:
    """For each set of fixed arguments and each branch, it keeps the trace that has read the most."""

    def __init__(self, name: str, is_pure: bool) -> None:
        self.captures, self._name, self._is_pure = Captures(), name, is_pure
        self._records = PlanCache[_Record]()

    def trace(self, tracer: Tracer, fixed: object) -> TracedCall:
        graph = tracer(Captures(self.captures))
        if not self._is_pure:
            doubtful = self._in_doubt(_record(tracer, graph, fixed))
            if not self._repeats(doubtful, reuses=False):
                # An edit to an array that is used as it is does no harm: its first copy serves again.
                graph = tracer(captures := Captures(self.captures, reuses=True))
                if captures.has_new_views() or not self._repeats(doubtful, reuses=True):
                    raise self._changed()
            new = _record(tracer, graph, fixed)
            if new.nbytes >= self._records.get(key := (fixed, new.operations), new).nbytes:
                self._records.keep(key, new)
        self.captures.absorb(graph.trace.captures)
        return graph

    def check(self) -> None:
        """For where the function is about to run as plain Python, which reads all that it closes over."""
        if not (_is_checking.get() or self._repeats(_each_branch(self._records.values()), reuses=False)):
            raise self._changed()

    def closes_over_traced(self, tracer: Tracer) -> bool:
        """As a method does while `grad` has put its own array in `self.w`."""
        return not self._is_pure and self._again(tracer, reuses=True) is None

    def _in_doubt(self, new: _Record) -> list[_Record]:
        records = list(self._records.values())
        if earlier := self._records.get((new.fixed, new.operations)):
            return [] if _outline(earlier.outputs) == _outline(new.outputs) else [earlier]
        if all(record.fixed != new.fixed for record in records):  # Those explain any other graph,
            known = set[Node]().union(*(record.constants for record in records))
            records = [] if new.constants <= known else records  # but not new constants.
        return _each_branch(records)

    def _repeats(self, records: Iterable[_Record], reuses: bool) -> bool:
        try:
            graphs = [(self._again(record.tracer, reuses), record) for record in records]
        except Exception as error:
            raise self._changed() from error
        return all(graph is None or _are_equal(graph.outputs, record.outputs) for graph, record in graphs)

    def _again(self, tracer: Tracer, reuses: bool) -> TracedCall | None:
        token = _is_checking.set(True)
        try:
            return tracer(Captures(self.captures, reuses))
        except TracingError:
            return None
        finally:
            _is_checking.reset(token)

    def _changed(self) -> RuntimeError:
        return RuntimeError(
            f"an array or a value that {self._name} closes over has changed since it was compiled, so this "
            "would disagree with its earlier calls: pass that as an argument, or compile the function again"
        )


def users_stacklevel() -> int:
    """For a warning from the caller: the first frame outside this package and PyTorch's wrappers."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("stridewise", "torch"):
        frame, level = frame.f_back, level + 1
    return level


def _record(tracer: Tracer, graph: TracedCall, fixed: object) -> _Record:
    operations = (operation_of(node) or type(node.primitive) for node in walk(graph.outputs) if node.inputs)
    return _Record(tracer, graph.outputs, fixed, tuple(operations), graph.trace.constants)


def _each_branch(records: Iterable[_Record]) -> list[_Record]:
    return list({record.operations: record for record in list(records)}.values())


def _outline(outputs: Sequence[Node]) -> list[object]:
    """The graph without its arguments' shapes."""
    numbers = {node: number for number, node in enumerate(walk(outputs))}
    return [
        node.primitive.position
        if isinstance(node.primitive, Argument)
        else (node.primitive, *map(numbers.get, node.inputs))
        for node in numbers
    ]


def _are_equal(a: Sequence[Node], b: Sequence[Node]) -> bool:
    """Equal graphs are usually the same nodes, but threads that trace at once can each make their own."""
    if list(a) == list(b):
        return True
    numbers: dict[Node, int] = {}
    seen: dict[object, int] = {}
    for node in walk([*a, *b]):
        primitive = node.primitive
        what = (node.spec, primitive.array.tobytes()) if isinstance(primitive, Constant) else primitive
        numbers[node] = seen.setdefault((what, *map(numbers.get, node.inputs)), len(seen))
    return list(map(numbers.get, a)) == list(map(numbers.get, b))
