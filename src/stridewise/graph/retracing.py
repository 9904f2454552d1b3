"""Keeps a compiled function to one set of constants, though it is traced again for each new shape.

Say it computes `x * (w * 2)`, and `w` is edited or rebound between two traces. Its plans would then disagree,
and the old `w` is gone. A new constant alone proves nothing, since `np.arange(len(x))` is one too. So the
function is then traced once more, on the arguments of an earlier trace. That must give the same nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import TracingError
from ..ir.node import Constant, Node, walk
from ..primitives.elementwise import operation_of
from .capture import Captures
from .program import PlanCache

# Traces the function on some fixed arguments, and gives its outputs.
Tracer = Callable[[Captures], Sequence[Node]]


class _Earlier(NamedTuple):
    fixed: object
    tracer: Tracer
    outputs: Sequence[Node]
    constants: set[Node]


class History:
    """The last trace for each set of fixed arguments and each way through the function's branches."""

    def __init__(self, name: str, captures: Captures) -> None:
        self._name, self._captures = name, captures
        self._earlier = PlanCache[_Earlier]()

    def add(self, fixed: object, tracer: Tracer, outputs: Sequence[Node], constants: set[Node]) -> None:
        """Takes a new trace, unless its `constants`, those that the function brought, show a change."""
        key = (
            fixed,
            tuple(operation_of(node) or type(node.primitive) for node in walk(outputs) if node.inputs),
        )
        records = list(self._earlier.values())
        if earlier := self._earlier.get(key):
            is_in_doubt = not constants <= earlier.constants
        elif earlier := next((record for record in reversed(records) if record.fixed == fixed), None):
            is_in_doubt = True
        elif earlier := records[-1] if records else None:  # Other fixed arguments explain new numbers.
            is_in_doubt = any(isinstance(node.primitive, Constant) for node in constants - earlier.constants)
        if earlier and is_in_doubt:
            reads_afresh = self._captures.has_new_views()
            self._repeat(earlier, self._captures.afresh() if reads_afresh else self._captures)
        self._earlier.keep(key, _Earlier(fixed, tracer, outputs, constants))

    def check(self) -> None:
        """For where the function is about to run as plain Python, which reads all that it closes over."""
        for earlier in list(self._earlier.values())[-1:]:
            self._repeat(earlier, self._captures.afresh())

    def _repeat(self, earlier: _Earlier, captures: Captures) -> None:
        try:
            outputs = earlier.tracer(captures)
        except TracingError:  # It now closes over another trace's arrays, as `self.w` may inside `grad`.
            return
        except Exception as error:
            raise self._changed() from error
        if not _are_equal(outputs, earlier.outputs):
            raise self._changed()

    def _changed(self) -> RuntimeError:
        return RuntimeError(
            f"an array or a value that {self._name} closes over has changed since it was compiled, so this "
            "would disagree with its earlier calls: pass that as an argument, or compile the function again"
        )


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
