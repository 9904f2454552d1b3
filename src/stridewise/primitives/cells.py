"""The cells of recurrent layers, written once for NumPy arrays, traced arrays and a kernel's values.

A *gate* has one weighted sum for each hidden unit: the projected input plus a recurrent product. The *state*
is what one step hands to the next, and starts with the hidden values. A step runs in *stages*, each of which
is a matrix product for some gates and then a formula for each unit. The first stage multiplies the hidden
values. A later one multiplies the first of the values that the stage before it *carried* over.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Functions = Mapping[str, Callable[..., Any]]  # Elementwise ones, by the names in `elementwise.REFERENCES`.


class Terms(NamedTuple):
    """What a stage's formula reads, for the same units."""

    x: Sequence[Any]  # The projected input with its bias, for each of the stage's gates.
    products: Sequence[Any]  # Likewise.
    state: Sequence[Any]
    carried: Sequence[Any]
    vectors: Sequence[Any]  # Weights with one value for each unit, such as peepholes.


class Cell:
    """Each subclass is a frozen dataclass, whose fields are compiled into kernels."""

    name: str
    states: int  # Arrays in the state.

    @property
    def stages(self) -> tuple[range, ...]:
        """The gates of each."""
        raise NotImplementedError

    @property
    def carried(self) -> int:
        """The most values that a stage carries over to the next."""
        return 0

    def formula(self, stage: int, f: Functions, terms: Terms) -> list[Any]:
        """The values to carry over, or from the last stage the new state."""
        raise NotImplementedError


@dataclass(frozen=True)
class Lstm(Cell):
    """The gates are input, output, forget and candidate. Vectors, if any, are peepholes of the first 3."""

    name = "lstm"
    states = 2

    @property
    def stages(self) -> tuple[range, ...]:
        return (range(4),)

    def formula(self, stage: int, f: Functions, terms: Terms) -> list[Any]:
        totals = [x + product for x, product in zip(terms.x, terms.products)]

        def gate(number: int, c: Any) -> Any:
            total = totals[number]
            return f["sigmoid"](total + terms.vectors[number] * c if terms.vectors else total)

        _, c = terms.state
        c = gate(2, c) * c + gate(0, c) * f["tanh"](totals[3])
        return [gate(1, c) * f["tanh"](c), c]


@dataclass(frozen=True)
class Gru(Cell):
    """The gates are update, reset and candidate. A vector, if any, is the bias of the candidate's product."""

    name = "gru"
    states = 1
    resets_product: bool  # Otherwise it resets the hidden values before their product, in a second stage.

    @property
    def stages(self) -> tuple[range, ...]:
        return (range(3),) if self.resets_product else (range(2), range(2, 3))

    @property
    def carried(self) -> int:
        return 0 if self.resets_product else 2

    def formula(self, stage: int, f: Functions, terms: Terms) -> list[Any]:
        (h,), x, products = terms.state, terms.x, terms.products
        recalled = products[-1] + terms.vectors[0] if terms.vectors else products[-1]
        if stage:
            _, update = terms.carried
        else:
            update, reset = (f["sigmoid"](x[gate] + products[gate]) for gate in range(2))
            if not self.resets_product:
                return [reset * h, update]
            recalled = reset * recalled
        return [(1 - update) * f["tanh"](x[-1] + recalled) + update * h]
