"""A graph with symbols in it, made again for other sizes.

A backward pass is planned late, when the function that was traced may be gone, and perhaps first at a size
other than the one that its forward pass was planned for. Its choices need that size's hints.
"""

from __future__ import annotations

from typing import Any

from ..ir.nested import leaves, mapped
from ..ir.node import Node, apply, walk
from ..ir.size_function import SizeFunction, settle
from ..ir.symbolic import Symbol
from ..ir.templates import fill


class Resizable:
    """For a tree of nodes."""

    def __init__(self, tree: Any) -> None:
        self._tree, self._nodes = tree, [x for x in walk(leaves(tree)) if not x.is_constant]
        symbols = (
            leaf for node in self._nodes for leaf in leaves(node.primitive) if isinstance(leaf, Symbol)
        )
        self._env = next((symbol.env for symbol in symbols), None)
        self._settled: tuple[SizeFunction, Any] | None = None
        self.sizes: tuple[int, ...] = tuple(self._env.inputs) if self._env else ()

    def at(self, sizes: tuple[int, ...]) -> Any:
        """The tree at sizes that pass its guards. Another plan's symbols get those guards."""
        if self._env is None:
            return self._tree
        function, primitives = self._settled = self._settled or settle(
            self._env, [x.primitive for x in self._nodes]
        )
        values = function(sizes)
        assert values is not None
        made: dict[Node, Node] = {}
        for node, primitive in zip(self._nodes, fill(primitives, values)):
            made[node] = apply(primitive, *(made.get(source, source) for source in node.inputs))
        return mapped(self._tree, lambda node: made.get(node, node))
