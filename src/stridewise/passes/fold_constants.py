"""Running nodes through their NumPy references: to fold constants, and for `reference=True`."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..backends import forks
from ..ir.budget import budget, check_budget
from ..ir.layout import round_up
from ..ir.memory import CACHE_LINE, aligned_bytes
from ..ir.node import Argument, Constant, Host, Node, scalar, walk
from ..primitives.sizes import FromSizes
from ..primitives.views import Reshape, View

_LEAVES = Constant, FromSizes
_SHARED_BYTES = 1 << 19  # A copy of this size takes about as long as starting a thread.
_folded: weakref.WeakKeyDictionary[Node, Host] = weakref.WeakKeyDictionary()


def evaluate(outputs: Sequence[Node], arguments: Sequence[Host] = ()) -> list[Host]:
    """The outputs' values, at whatever strides NumPy leaves them."""
    nodes = walk(outputs)
    uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    values: dict[Node, Host] = {}
    held = 0
    with np.errstate(all="ignore"):
        for node in nodes:
            check_budget(held := held + _new_bytes(node), "a constant")
            if isinstance(node.primitive, Argument):
                values[node] = arguments[node.primitive.position]
            else:
                values[node] = node.primitive.reference(*(values[source] for source in node.inputs))
            for source in node.inputs:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
                    held -= _new_bytes(source)
    return [values[node] for node in outputs]


def folded_scalar(node: Node) -> Node:
    """A constant with no axes as a `Scalar`, which equals any other of its value. Any other node as it is."""
    return scalar(evaluate([node])[0], node.dtype) if node.is_constant and not node.shape else node


def is_all_zero(node: Node) -> bool:
    return node.is_constant and not node.reads_parameters and not evaluate([node])[0].any()


def _new_bytes(node: Node) -> int:
    """What its reference may allocate. Of the views, NumPy may have to copy for a reshape."""
    is_free = isinstance(node.primitive, (Argument, Constant, View)) and type(node.primitive) is not Reshape
    return 0 if is_free else node.nbytes


def fold(nodes: Sequence[Node]) -> list[Host]:
    """Constant nodes' values, at the nodes' strides. Each is kept for as long as its node is.

    New values share one block of memory, which the system can back with huge pages. It is resident only
    once written, so the largest values are made first, when their temporaries have the least beside them.
    """
    new = [node for node in nodes if node not in _folded and not isinstance(node.primitive, _LEAVES)]
    starts = [0, *itertools.accumulate(round_up(node.nbytes, CACHE_LINE) for node in new)]
    if allowed := budget.get():
        allowed.check(starts[-1], "its constants")
        for node in new:
            allowed.keep(node, node.nbytes)
    block = aligned_bytes(starts[-1])
    arrays, copies = {}, []
    for node, start in sorted(zip(new, starts), key=lambda pair: -pair[0].nbytes):
        strides = [stride * node.dtype.itemsize for stride in node.strides]
        arrays[node] = np.ndarray(node.shape, node.dtype, block, start, strides)
        (value,) = evaluate([node])
        if node.nbytes >= _SHARED_BYTES and _is_view_of_source(value, node):
            copies.append((arrays[node], value))
        else:
            arrays[node][...] = value
        del value
    if copies:
        with forks.postponed:
            from ..backends.cpu.runtime import compile_threads, threads
        compile_threads.side_by_side(lambda pair: np.copyto(*pair), copies, threads.get_num_threads())
    _folded.update(arrays)
    return [n.primitive.reference() if isinstance(n.primitive, _LEAVES) else _folded[n] for n in nodes]


def _is_view_of_source(value: Host, node: Node) -> bool:
    """As most packed weights are. Such a value takes no memory, so it can wait for a thread to copy it."""
    sources = (x.primitive for x in walk([node]))
    return any(isinstance(x, Constant) and np.may_share_memory(value, x.array) for x in sources)
