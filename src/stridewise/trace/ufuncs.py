"""NumPy's ufuncs on nodes: its type promotion, and those that are composed from primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ..errors import DTypeError, ShapeError
from ..ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, compute_dtype, is_float
from ..ir.node import Array, Node, Scalar, apply, scalar
from ..primitives.contraction import Matmul
from ..primitives.elementwise import UFUNCS, cast, elementwise
from ..primitives.reduction import Reduce
from ..primitives.views import broadcast, reshape

# A Python number's type stands for the number, which then adapts to the arrays that it meets.
Promotable = DType | type[int] | type[float]

_LARGEST_UNROLLED_POWER = 16
# The exponents that have a formula of their own.
SIMPLE_POWERS = frozenset([0.5, *range(1, _LARGEST_UNROLLED_POWER + 1)])


def fit_to_store(result: Array, dtype: DType) -> Array:
    if not is_float(dtype) and not np.can_cast(result.dtype, dtype, "same_kind"):
        raise DTypeError(f"an in-place operator cannot store {result.dtype} in an array of {dtype}")
    return result.astype(dtype)


def common_dtype(types: Sequence[Promotable]) -> DType:
    arrays = [t for t in types if isinstance(t, np.dtype)]
    if arrays and is_float(dtype := np.result_type(*arrays)):
        return dtype
    return np.result_type(*(t if isinstance(t, np.dtype) else t(0) for t in types))


def operand_dtypes(ufunc: np.ufunc, types: Sequence[Promotable]) -> tuple[DType, ...]:
    """The types that NumPy converts the operands to."""
    common, results = common_dtype(types), (None,) * ufunc.nout
    if not is_float(common):
        return ufunc.resolve_dtypes((*types, *results))[: ufunc.nin]
    ufunc.resolve_dtypes((FLOAT32,) * len(types) + results)  # Raises if the ufunc is not for floats.
    return (common,) * len(types)


def _power(x: Node, y: Node) -> Node:
    if isinstance(y.primitive, Scalar) and (exponent := y.primitive.reference().item()) in SIMPLE_POWERS:
        if exponent == 0.5:
            return elementwise("sqrt", x)
        return functools.reduce(functools.partial(elementwise, "multiply"), [x] * int(exponent))
    if is_float(x.dtype):
        return elementwise("power", x, y)
    if not isinstance(y.primitive, Scalar):
        raise TypeError(f"a traced {x.dtype} array can only be raised to a fixed power: convert it to floats")
    if (exponent := y.primitive.reference().item()) < 0:
        raise ValueError(f"integers cannot be raised to the power {exponent}: convert them to floats")
    power = broadcast(scalar(1, x.dtype), x.shape)
    for bit in f"{exponent:b}":  # By repeated squaring.
        power = elementwise("multiply", power, power)
        power = elementwise("multiply", power, x) if bit == "1" else power
    return power


def _logical(operation: str) -> Callable[..., Node]:
    return lambda *inputs: elementwise(operation, *(cast(node, BOOL) for node in inputs))


def _is(comparison: str, x: Node, number: float) -> Node:
    return elementwise(comparison, x, scalar(number, x.dtype))


def _rounding(rule: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: rule(x) if is_float(x.dtype) else x


def _ceil(x: Node) -> Node:
    return elementwise("negative", elementwise("floor", elementwise("negative", x)))


def matmul(a: Node, b: Node) -> Node:
    """`numpy.matmul`, for operands of one type."""
    if not is_float(a.dtype):
        return product(a, b, _sums_of_terms)
    wide = compute_dtype(a.dtype)
    return cast(product(cast(a, wide), cast(b, wide)), a.dtype)


def _by_gemm(a: Node, b: Node) -> Node:
    return apply(Matmul(), a, b)


def _sums_of_terms(a: Node, b: Node) -> Node:
    """For integers of any size, which a GEMM kernel would round. The terms are summed as they are made."""
    left, right = reshape(a, (*a.shape, 1)), reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    y = elementwise("bitwise_and" if a.dtype == BOOL else "multiply", left, right)
    y = y if a.shape[-1] == 1 else apply(Reduce("max" if a.dtype == BOOL else "sum", (y.ndim - 2,)), y)
    return reshape(y, (*y.shape[:-2], y.shape[-1]))


def product(a: Node, b: Node, multiply: Callable[..., Node] = _by_gemm) -> Node:
    """A product of matrices, by default the primitive, with NumPy's rules for shapes."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul needs at least one axis on each side, not shapes {a.shape} and {b.shape}")
    left = reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    right = reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(
            f"matmul cannot multiply {a.shape} by {b.shape}: the first has {left.shape[-1]} columns "
            f"and the second {right.shape[-2]} rows"
        )
    if any(1 != m != n != 1 for m, n in zip(left.shape[-3::-1], right.shape[-3::-1])):
        raise ShapeError(f"matmul cannot broadcast the leading axes of {a.shape} and {b.shape}")
    y = multiply(left, right)
    rows, columns = y.shape[-2:-1] if a.ndim > 1 else (), y.shape[-1:] if b.ndim > 1 else ()
    return reshape(y, y.shape[:-2] + rows + columns)


RULES: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(elementwise, name) for name in UFUNCS},
    "power": _power,
    "matmul": matmul,
    "positive": lambda x: x,
    "fabs": lambda x: elementwise("absolute", x),
    "square": lambda x: elementwise("multiply", x, x),
    "reciprocal": lambda x: cast(elementwise("divide", *_as_floats(scalar(1, x.dtype), x)), x.dtype),
    **{name: _rounding(functools.partial(elementwise, name)) for name in ("floor", "rint")},
    "ceil": _rounding(_ceil),
    "trunc": _rounding(lambda x: elementwise("where", _is("less", x, 0), _ceil(x), elementwise("floor", x))),
    "isinf": lambda x: _is("equal", elementwise("absolute", *_as_floats(x)), np.inf),
    "isfinite": lambda x: _is("less", elementwise("absolute", *_as_floats(x)), np.inf),
    "isnan": lambda x: elementwise("not_equal", x, x),
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "logical_not": _logical("invert"),
}


def _as_floats(*nodes: Node) -> list[Node]:
    return [node if is_float(node.dtype) else cast(node, FLOAT64) for node in nodes]
