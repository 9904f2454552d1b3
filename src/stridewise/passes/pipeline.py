"""The passes, in order: from a traced graph to a plan."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.backend import Backend
from ..ir.node import Node, Spec, walk
from ..ir.plan import Plan, Workspace
from ..primitives.elementwise import Elementwise
from ..primitives.views import View
from .distribute import distribute
from .emit import Buffers, emit_step
from .find_attention import find_attention
from .fold_affine import fold_affine
from .fold_constants import fold
from .fuse import fuse, without_repeated_prologues
from .fuse_loops import fuse_loops
from .fuse_producers import fuse_producers
from .join_steps import join_steps
from .lower import Chooser, index_checks, into_results, lower
from .merge_updates import merge_updates
from .narrow_products import narrow_products
from .patterns import rewrite_patterns
from .quantization import find_integer_arithmetic
from .rematerialize import by_depth, rematerialize
from .unbroadcast import unbroadcast
from .widen_late import widen_late

# Below this, offsets and sizes are safe in 64 bits.
_ADDRESSABLE_BYTES = 1 << 60


def make_plan(
    outputs: Sequence[Node],
    specs: Sequence[Spec | None],
    arguments: int,
    backend: Backend,
    choose: Chooser,
    workspace: Workspace | None = None,
) -> tuple[Plan, list[Node]]:
    """The plan that computes `outputs` into arrays with these specs, and the constant nodes that it uses."""
    _check_sizes(outputs, backend.memory_bytes)
    nodes = merge_updates([*outputs, *index_checks(outputs)])
    nodes = rewrite_patterns(find_attention(nodes) if backend.prefers_fused_attention else nodes)
    nodes = fold_affine(distribute(find_integer_arithmetic(nodes)))
    nodes = narrow_products(unbroadcast(nodes), backend)
    nodes = lower(nodes, backend, choose)
    results = tuple(spec or Spec.dense(x.shape, x.dtype, x.order) for spec, x in zip(specs, nodes))
    roots = widen_late(rematerialize([*into_results(nodes, results), *nodes[len(results) :]]))
    groups = fuse(sorted(roots, key=by_depth))
    groups = [group for group in without_repeated_prologues(fuse_loops(groups)) if group.first.size]
    groups = join_steps(fuse_producers(groups, roots), roots, backend.joined_argument_bytes)
    memory = Buffers(groups, roots, len(results), workspace or Workspace(0), arguments - 1)
    steps = tuple(emit_step(group, memory) for group in groups)
    known = [node for node in memory.constants if not node.reads_parameters]
    constants = tuple(map(dict(zip(known, fold(known))).get, memory.constants))
    return Plan(steps, arguments, results, constants, memory.arena_bytes), list(memory.constants)


def _check_sizes(outputs: Sequence[Node], memory: int) -> None:
    """Comes before any table is made for such a size. Views take no memory, and fused work may take none."""
    results = set(outputs)
    for node in walk(outputs):
        is_stored = node in results or (node.inputs and not isinstance(node.primitive, (View, Elementwise)))
        if node.nbytes > (memory if is_stored else _ADDRESSABLE_BYTES):
            raise MemoryError(
                f"{node.primitive.label()} has a result of shape {node.shape}, which takes "
                f"{node.nbytes / 1e9:,.1f} GB: that is more memory than the device has"
            )
