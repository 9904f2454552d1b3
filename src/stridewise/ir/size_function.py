"""From a call's sizes to the numbers that its plan needs: a straight line of arithmetic, with the guards."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from .symbolic import UNBOUNDED, Function, ShapeEnv, Symbol, SymInt
from .templates import with_holes

Values = list[Any]  # The constants, the sizes, and then the result of each instruction.
Guard = tuple[int, int, tuple[int, ...]]  # The lowest value, the highest, and those that are left out.


class _GuardError(Exception):
    pass


def check(value: int, guard: Guard) -> None:
    if not guard[0] <= value <= guard[1] or value in guard[2]:
        raise _GuardError


class SizeFunction(NamedTuple):
    """Each instruction is a function and the positions of its two operands among the values.

    The guards come first, each as soon as its value is known. It also runs on another plan's symbols, which
    then take over its guards.
    """

    constants: Values
    functions: list[Function]
    left: list[int]
    right: list[int]

    def __call__(self, sizes: Sequence[int]) -> Values | None:
        """None if a guard fails."""
        values = [*self.constants, *sizes]
        at = values.__getitem__
        try:  # Each result is appended before the next operands are fetched.
            values.extend(map(operator.call, self.functions, map(at, self.left), map(at, self.right)))
        except (_GuardError, ZeroDivisionError):
            return None
        return values


def settle(env: ShapeEnv, tree: Any) -> tuple[SizeFunction, Any]:
    """Closes `env`. Gives its function, and the tree as a template that its values fill."""
    env.is_closed = True
    guards = {x: guard for x in env.symbols if type(x) is SymInt and (guard := _guard(x))}
    wanted: list[Symbol] = []
    with_holes(tree, Symbol, wanted.append)
    checked = _needed(env, list(guards))
    order = [*checked, *(x for x in _needed(env, wanted) if x not in checked)]

    # 2 and 2.0 are equal, and yet different constants.
    given = [*(x for symbol in order for x in symbol.operands if not isinstance(x, Symbol)), *guards.values()]
    constants = {key: position for position, key in enumerate(dict.fromkeys((type(x), x) for x in given))}
    positions = {x: position for position, x in enumerate(env.inputs, len(constants))}
    function = SizeFunction([value for _, value in constants], [], [], [])

    def emit(instruction: Function, *operands: Any) -> int:
        a, b = (positions[x] if isinstance(x, Symbol) else constants[type(x), x] for x in operands)
        function.functions.append(instruction)
        function.left.append(a)
        function.right.append(b)
        return len(constants) + len(env.inputs) + len(function.left) - 1

    for symbol in order:
        if symbol.function:
            positions[symbol] = emit(symbol.function, *symbol.operands)
        if type(symbol) is SymInt and symbol in guards:
            emit(check, symbol, guards[symbol])
    return function, with_holes(tree, Symbol, positions.__getitem__)


def _guard(x: SymInt) -> Guard | None:
    guard = x.low, x.high, tuple(sorted(value for value in x.excluded if x.low <= value <= x.high))
    return None if guard == (-UNBOUNDED, UNBOUNDED, ()) else guard


def _needed(env: ShapeEnv, symbols: Sequence[Symbol]) -> dict[Symbol, None]:
    """Those symbols and all that they are made from, in order."""
    needed = set(symbols)
    assert all(x.env is env for x in needed), "a symbol belongs to another plan"
    for symbol in reversed(env.symbols):
        if symbol in needed:
            needed.update(x for x in symbol.operands if isinstance(x, Symbol))
    return dict.fromkeys(x for x in env.symbols if x in needed)
