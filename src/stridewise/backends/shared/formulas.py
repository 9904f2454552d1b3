"""A formula's terms as a kernel's instructions."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.plan import Formula, Term
from ...lang import narrow
from ...lang.builder import Builder, Value
from ...lang.memory import compute_element
from ...lang.program import Type
from ...lang.scalars import BODIES, cast

_EXACT = ("copy", "where", "maximum", "minimum", "negative", "absolute")

Inputs = tuple[Sequence[Value], Value | None]  # The operands, and the main value.


def evaluate(k: Builder, formula: Formula, inputs: Sequence[Inputs]) -> list[list[Value]]:
    """The results for each of the inputs. They take turns term by term, so that their latencies overlap."""
    values: list[list[Value]] = [[] for _ in inputs]
    for term in formula.terms:
        for own, given in zip(values, inputs):
            own.append(_value(k, term, formula.terms, own, given))
    return [[own[position] for position in formula.results] for own in values]


def _value(k: Builder, term: Term, terms: Sequence[Term], values: Sequence[Value], inputs: Inputs) -> Value:
    (operation, dtype, positions, number), (operands, main) = term, inputs
    arguments = [values[position] for position in positions]
    match operation:
        case "main" if main is not None:
            return main
        case "operand":
            return operands[int(number)]
        case "literal":
            return k.convert(number, Type(compute_element(dtype)))
        case "cast":
            return cast(arguments[0], dtype)
        case "quantize":
            return narrow.quantize(arguments[0], arguments[1], dtype)
        case "dequantize" if (q := terms[positions[0]]).operation == "quantize":
            steps, zero = q.arguments
            if zero == positions[1]:
                return narrow.fake_quantize(values[steps], values[zero], q.dtype)
    value = BODIES[operation](*arguments)
    # A 16-bit float is held as a float32, and fusing must not spare it its rounding.
    return value if operation in _EXACT else cast(value, dtype)
