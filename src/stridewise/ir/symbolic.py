"""Symbolic sizes: numbers that remember how they follow from the lengths of a call's inputs.

Tracing and planning run once, on the sizes of one call, which are the symbols' *hints*. Arithmetic gives more
symbols. A comparison gives a plain bool, from the hints, and records a *guard*: the plan serves only those
sizes at which it comes out the same. Whatever needs a real number, such as `range`, `len` or NumPy,
*specialises* the plan to that one value. So code that ignores symbols is right, but plans more often.

To the type checker a `SymInt` is an int. Code that should serve many sizes keeps to these rules:

- It uses `minimum`, `maximum`, `less` and `select` for numbers that only end up among a kernel's arguments.
  Python's `min`, `max` and `if` record guards, and each that can fail splits the sizes into two classes.
- It compares sizes with `==`, and not through a set or a dict, where a symbol equals only itself.
- It asks `is_static` only for choices that leave the result's bits as they are.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np

from ..errors import TracingError
from .nested import branches, mapped, rebuilt
from .templates import fill, with_holes

F = TypeVar("F", bound=Callable[..., Any])
N = TypeVar("N", int, float)
T = TypeVar("T")
Function = Callable[[Any, Any], Any]

# A sum of products: for the numbers of each product's factors, its coefficient. A sum that is multiplied by
# a symbol becomes one factor, so that a stride such as (h + 2) * (w + 2) * 64 stays one term.
_Terms = dict[tuple[int, ...], int]
UNBOUNDED = 1 << 128


class ShapeEnv:
    """The symbols of one plan, in the order in which they were made. The first are the call's sizes."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.symbols: list[Symbol] = []
        self.is_closed = False
        self.is_read = False  # Whether users' code has read one, and so specialised it.
        self._results: dict[object, Any] = {}
        self._sums: dict[object, SymInt] = {}
        self.inputs = [self.symbol(None, (), size) for size in sizes]

    def symbol(self, function: Function | None, operands: tuple[Any, ...], hint: Any) -> Any:
        """One that nothing more is known about."""
        if type(hint) is int:
            return self._interned(function, operands, hint, {(len(self.symbols),): 1})
        return (SymFloat if type(hint) is float else Symbol)(self, function, operands, hint)

    def apply(self, function: Function, a: Any, b: Any) -> Any:
        key = function, a, b, type(a), type(b)
        if (result := self._results.get(key)) is None:
            value, are_integers = function(hint(a), hint(b)), {type(a), type(b)} <= {int, SymInt}
            terms = _RULES[function](a, b) if are_integers and function in _RULES else None
            made = (function, (a, b), value)
            result = self._results[key] = (
                self.symbol(*made) if terms is None else self._interned(*made, terms)
            )
        return result

    def _interned(
        self, function: Function | None, operands: tuple[Any, ...], hint: int, terms: _Terms
    ) -> Any:
        terms = {factors: count for factors, count in terms.items() if count}
        if not any(terms):
            return hint
        if len(terms) == 1 and len(factors := next(iter(terms))) == 1 and factors[0] < len(self.symbols):
            terms = _scaled(self.symbols[factors[0]], terms[factors])  # That factor may be a sum.
        if (symbol := self._sums.get(key := frozenset(terms.items()))) is None:
            symbol = self._sums[key] = SymInt(self, function, operands, hint, terms)
        return symbol


class Symbol:
    """`function(*operands)`, or one of the call's sizes. Unless it is a number, it is only passed on."""

    __slots__ = ("env", "function", "hint", "number", "operands")

    def __init__(
        self, env: ShapeEnv, function: Function | None, operands: tuple[Any, ...], hint: Any
    ) -> None:
        self.env, self.function, self.operands, self.hint = env, function, operands, hint
        self.number = len(env.symbols)
        env.symbols.append(self)

    def __repr__(self) -> str:
        """For messages, which is why it needs no guard."""
        return repr(self.hint)

    def __format__(self, spec: str) -> str:
        return format(self.hint, spec)

    @property
    def dtype(self) -> Any:
        """Of an array."""
        return self.hint.dtype


def _binary(function: Function) -> tuple[Any, Any]:
    """An operator's method, and its reflection."""

    def forward(self: SymFloat, other: Any) -> Any:
        other = self._operand(other)
        return other if other is NotImplemented else self.env.apply(function, self, other)

    def reflected(self: SymFloat, other: Any) -> Any:
        other = self._operand(other)
        return other if other is NotImplemented else self.env.apply(function, other, self)

    return forward, reflected


def _comparison(function: Function) -> Any:
    def method(self: SymFloat, other: Any) -> Any:
        other = self._operand(other)
        return other if other is NotImplemented else self._compared(function, other)

    return method


class SymFloat(Symbol):
    """A number."""

    __slots__ = ()

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __ge__, __gt__, __ne__ = map(_comparison, (operator.ge, operator.gt, operator.ne))
    __hash__ = object.__hash__

    def _operand(self, other: Any) -> Any:
        if type(other) is int:
            return other
        if isinstance(other, SymFloat):
            return other if other.env is self.env else NotImplemented
        if isinstance(other, (int, np.integer)):
            return int(other)
        return float(other) if isinstance(other, float) else NotImplemented

    def _compared(self, function: Function, other: Any) -> bool:
        outcome = self.env.apply(function, self, other)
        return bool(self.env.apply(operator.add, outcome, 0))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Any:
        return self.env.apply(floor_of_product, self, 1)

    def __ceil__(self) -> Any:
        return -self.env.apply(floor_of_product, self, -1)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(specialised(self))

    def __int__(self) -> int:
        return int(specialised(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(specialised(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy gets Python's numbers, which take the type of the arrays that they meet."""
        if all(isinstance(x, (SymFloat, int, float, np.ndarray, np.generic)) for x in inputs):
            return getattr(ufunc, method)(*specialised(inputs), **options)
        return NotImplemented


class SymInt(SymFloat):
    """An integer. Its guards are that it lies from `low` to `high`, and is none of the `excluded`."""

    __slots__ = ("_normal", "excluded", "high", "low", "terms")

    def __init__(
        self, env: ShapeEnv, function: Function | None, operands: tuple[Any, ...], hint: int, terms: _Terms
    ) -> None:
        super().__init__(env, function, operands, hint)
        self.terms, self.low, self.high, self.excluded = terms, -UNBOUNDED, UNBOUNDED, frozenset[int]()
        self._normal: tuple[SymInt, int, int] | None = None

    def __index__(self) -> int:
        return int(specialised(self))

    def __floor__(self) -> SymInt:
        return self

    __ceil__ = __floor__

    def _compared(self, function: Function, other: Any) -> bool:
        """The guard goes to a base, so that `384 * n > 1000` and `n + 1 > 2` both bound `n`."""
        if type(other) is float and math.isinf(other):
            return bool(function(0, other))
        if type(other) is SymInt:
            return bool(function(self - other, 0))
        if type(other) is not int:
            return super()._compared(function, other)
        base, scale, offset = self._normal or self._normalised()
        outcome, (edge, rest) = bool(function(self.hint, other)), divmod(other - offset, scale)
        if function is operator.eq or function is operator.ne:
            if not rest and edge == base.hint:
                base._narrow(edge, edge)
            elif not rest and base.low <= edge <= base.high:
                base._narrow(base.low, base.high, edge)
        elif function(scale * edge + offset, other) == function(scale * (edge + 1) + offset, other):
            base._keep_side(edge)
        else:
            base._keep_side(edge + 1)
        return outcome

    def _normalised(self) -> tuple[SymInt, int, int]:
        """The base, scale and offset for which it is `base * scale + offset`."""
        offset, terms = self.terms.get((), 0), {factors: n for factors, n in self.terms.items() if factors}
        scale = math.gcd(*terms.values()) * (1 if terms[min(terms)] > 0 else -1)
        self._normal = (self - offset) // scale, scale, offset
        return self._normal

    def _keep_side(self, edge: int) -> None:
        """Guards whether it is under `edge`."""
        self._narrow(*((self.low, edge - 1) if self.hint < edge else (edge, self.high)))

    def _narrow(self, low: int, high: int, *excluded: int) -> None:
        if low > self.low or high < self.high or not self.excluded.issuperset(excluded):
            if self.env.is_closed:
                raise TracingError(
                    "a traced array was used after its function's plan was settled: return it, rather than "
                    "keep it in a variable outside the function"
                )
            self.low, self.high = max(low, self.low), min(high, self.high)
            self.excluded = self.excluded.union(excluded)


def _scaled(a: Any, factor: int) -> _Terms:
    return {(): a * factor} if type(a) is int else {factors: n * factor for factors, n in a.terms.items()}


def _sum(a: Any, b: Any, sign: int = 1) -> _Terms:
    terms = _scaled(a, 1)
    for factors, count in _scaled(b, sign).items():
        terms[factors] = terms.get(factors, 0) + count
    return terms


def _factored(a: SymInt) -> tuple[tuple[int, ...], int]:
    """As one term."""
    if len(a.terms) == 1:
        return next(iter(a.terms.items()))
    count = math.gcd(*a.terms.values())
    return ((a // count).number,), count


def _product(a: Any, b: Any) -> _Terms:
    if type(a) is int or type(b) is int:
        return _scaled(b, a) if type(a) is int else _scaled(a, b)
    (left, m), (right, n) = _factored(a), _factored(b)
    return {tuple(sorted(left + right)): m * n}


def _quotient(a: Any, b: Any) -> _Terms | None:
    """None unless all but a constant divides exactly."""
    if type(b) is int:
        is_exact = not any(count % b for factors, count in a.terms.items() if factors)
        return {factors: count // b for factors, count in a.terms.items()} if is_exact else None
    if type(a) is int:
        return None
    (above, m), (below, n) = _factored(a), _factored(b)
    left = Counter(above) - Counter(below)
    is_exact = m % n == 0 and left.total() == len(above) - len(below) and b != 0
    return {tuple(sorted(left.elements())): m // n} if is_exact else None


_RULES: dict[Function, Callable[[Any, Any], _Terms | None]] = {
    operator.add: _sum,
    operator.sub: functools.partial(_sum, sign=-1),
    operator.mul: _product,
    operator.floordiv: _quotient,
    operator.mod: lambda a, b: None if _quotient(a, b) is None else {},
}


def hint(value: T) -> T:
    """Its value at the sizes that are being planned for, with no guard: for choices that hold at any size."""
    return cast(T, value.hint) if isinstance(value, Symbol) else value


def is_static(tree: Any) -> bool:
    """Whether it holds no symbol."""
    if type(tree) is int:
        return True
    parts = branches(tree)
    return not isinstance(tree, Symbol) if parts is None else all(map(is_static, parts))


def may_be_nonzero(number: int) -> bool:
    """For work that does no harm at 0, such as padding. Asking whether it is 0 would split the sizes."""
    return isinstance(number, Symbol) or number != 0


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, np.floating, np.integer, SymFloat))


def is_integer(value: Any) -> TypeGuard[int]:
    return isinstance(value, (int, np.integer, SymInt)) and not isinstance(value, bool)


def as_size(value: Any) -> int:
    """`operator.index`, which leaves a symbol as it is."""
    return cast(int, value) if type(value) is SymInt else operator.index(value)


def specialised(tree: T) -> T:
    """The tree with plain numbers for its symbols. The plan then serves only those values."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, SymFloat):
            leaf._compared(operator.eq, leaf.hint)
            return leaf.hint
        assert not isinstance(leaf, Symbol), "only numbers can be specialised"
        return leaf

    return cast(T, mapped(tree, plain))


def read_by_user(length: int) -> int:
    """`specialised`, unless the plan is finished: users' code may look at a traced array later."""
    if not isinstance(symbol := cast(Any, length), Symbol) or symbol.env.is_closed:
        return hint(length)
    symbol.env.is_read = True
    return specialised(length)


def unguarded(function: F) -> F:
    """Makes a function of two numbers give a symbol where it gets one, and record no guard."""

    @functools.wraps(function)
    def lifted(a: Any, b: Any) -> Any:
        if type(a) is int is type(b):  # A size function calls this a thousand times.
            return function(a, b)
        if isinstance(a, Symbol) or isinstance(b, Symbol):
            # A subclass of int, such as `Fixed`, would give a plain Symbol and not a SymInt.
            plain = (int(x) if isinstance(x, (int, np.integer)) else x for x in (a, b))
            return (a if isinstance(a, Symbol) else b).env.apply(lifted, *plain)
        return function(a, b)

    return cast(F, lifted)


@unguarded
def _smaller(a: Any, b: Any) -> Any:
    return a if a < b else b


@unguarded
def _larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@unguarded
def less(a: float, b: float) -> int:
    """`a < b`, as 1 or 0. A product of such flags is their `and`."""
    return 1 if a < b else 0


@unguarded
def floor_of_product(a: float, b: float) -> int:
    return math.floor(a * b)


@unguarded
def round_up_to_power(number: int, base: int) -> int:
    power = 1
    while power < number:
        power *= base
    return power


def minimum(*numbers: N) -> N:
    return functools.reduce(_smaller, dict.fromkeys(numbers))


def maximum(*numbers: N) -> N:
    return functools.reduce(_larger, dict.fromkeys(numbers))


def select(flag: int, a: int, b: int) -> int:
    """`a if flag else b`, for a flag of 1 or 0."""
    return b + flag * (a - b)


def deferred(function: F) -> F:
    """For a pure function of plain data that symbols cannot follow, such as one that makes a table.

    Given symbols, it runs on their hints now, and again for each new size. The ints, floats and arrays among
    its results are symbols. Anything else there, such as a bool or a string, is guarded.
    """

    @functools.wraps(function)
    def lifted(*arguments: Any) -> Any:
        if is_static(arguments):
            return function(*arguments)
        symbols: list[Symbol] = []

        def position(symbol: Symbol) -> int:
            symbols.append(symbol)
            return len(symbols) - 1

        template = with_holes(arguments, Symbol, position)
        env = symbols[0].env
        values = functools.reduce(functools.partial(env.apply, appended), symbols, ())
        return _taken_apart(env.apply(called, (lifted, template), values))

    return cast(F, lifted)


def appended(values: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    return *values, value


def called(call: tuple[Callable[..., Any], Any], values: tuple[Any, ...]) -> Any:
    function, template = call
    return function(*fill(template, values))


def _taken_apart(result: Any) -> Any:
    value, apply = result.hint, result.env.apply
    if isinstance(value, tuple):
        return rebuilt(
            type(value), [_taken_apart(apply(operator.getitem, result, i)) for i in range(len(value))]
        )
    if isinstance(result, SymFloat) or isinstance(value, np.ndarray):
        return result
    bool(apply(operator.add, apply(operator.eq, result, value), 0))
    return value
