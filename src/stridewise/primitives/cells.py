"""The cells of recurrent layers, written once for NumPy arrays, traced arrays and a kernel's values.

A *gate* has one weighted sum for each hidden unit: the projected input plus a recurrent product. The *state*
is what one step hands to the next, and starts with the hidden values. A step runs in *stages*, each of which
is a matrix product for some gates and then a formula for each unit. The first stage multiplies the hidden
values. A later one multiplies the first of the values that the stage before it *carried* over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

Functions = Mapping[str, Callable[..., Any]]  # Elementwise ones, by the names in `elementwise.REFERENCES`.


class Terms(NamedTuple):
    """What a stage's formula reads, for the same units."""

    x: Sequence[Any]  # The projected input with its bias, for each of the stage's gates.
    products: Sequence[Any]  # Likewise.
    state: Sequence[Any]
    carried: Sequence[Any]
    vectors: Sequence[Any]  # Weights with one value for each unit, such as peepholes.


class Activation(NamedTuple):
    """One of `ACTIVATIONS`, with its parameters."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, f: Functions, x: Any) -> Any:
        return ACTIVATIONS[self.name](f, x, self.alpha, self.beta)


def _clamped(f: Functions, x: Any, low: float, high: float) -> Any:
    return f["where"](x < low, low, f["where"](x > high, high, x))


ACTIVATIONS: dict[str, Callable[[Functions, Any, float, float], Any]] = {
    "sigmoid": lambda f, x, *_: f["sigmoid"](x),
    "tanh": lambda f, x, *_: f["tanh"](x),
    "relu": lambda f, x, *_: f["where"](x < 0, 0.0, x),
    "softsign": lambda f, x, *_: x / (1 + abs(x)),
    "softplus": lambda f, x, *_: f["where"](x < 0, 0.0, x) + f["log1p"](f["exp"](-abs(x))),
    "elu": lambda f, x, alpha, _: f["where"](x < 0, alpha * f["expm1"](x), x),
    "leakyrelu": lambda f, x, alpha, _: f["where"](x < 0, alpha * x, x),
    "thresholdedrelu": lambda f, x, alpha, _: f["where"](x > alpha, x, 0.0),
    "affine": lambda f, x, alpha, beta: alpha * x + beta,
    "scaledtanh": lambda f, x, alpha, beta: alpha * f["tanh"](beta * x),
    "hardsigmoid": lambda f, x, alpha, beta: _clamped(f, alpha * x + beta, 0.0, 1.0),
}
_SIGMOID, _TANH = Activation("sigmoid"), Activation("tanh")


@dataclass(frozen=True)
class Cell:
    """Its fields are compiled into kernels."""

    name: ClassVar[str]
    states: ClassVar[int]  # Arrays in the state.

    activations: tuple[Activation, ...]
    clip: float = math.inf  # It bounds the size of each gate's sum.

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

    def _activated(self, number: int, f: Functions, total: Any) -> Any:
        """A gate's sum, clipped, through the activation of that number."""
        bounded = total if self.clip == math.inf else _clamped(f, total, -self.clip, self.clip)
        return self.activations[number](f, bounded)


@dataclass(frozen=True)
class Rnn(Cell):
    """Its one gate is the new hidden value."""

    name = "rnn"
    states = 1
    activations: tuple[Activation, ...] = (_TANH,)

    @property
    def stages(self) -> tuple[range, ...]:
        return (range(1),)

    def formula(self, stage: int, f: Functions, terms: Terms) -> list[Any]:
        return [self._activated(0, f, terms.x[0] + terms.products[0])]


@dataclass(frozen=True)
class Lstm(Cell):
    """The gates are input, output, forget and candidate. Vectors, if any, are peepholes of the first 3."""

    name = "lstm"
    states = 2
    activations: tuple[Activation, ...] = (_SIGMOID, _TANH, _TANH)  # Of the gates, candidate and cell state.
    is_coupled: bool = False  # Then the forget gate is 1 minus the input gate.

    @property
    def stages(self) -> tuple[range, ...]:
        return (range(4),)

    def formula(self, stage: int, f: Functions, terms: Terms) -> list[Any]:
        totals = [x + product for x, product in zip(terms.x, terms.products)]

        def gate(number: int, c: Any) -> Any:
            total = totals[number]
            return self._activated(0, f, total + terms.vectors[number] * c if terms.vectors else total)

        _, c = terms.state
        admitted = gate(0, c)
        c = (1 - admitted if self.is_coupled else gate(2, c)) * c + admitted * self._activated(
            1, f, totals[3]
        )
        return [gate(1, c) * self.activations[2](f, c), c]


@dataclass(frozen=True)
class Gru(Cell):
    """The gates are update, reset and candidate. A vector, if any, is the bias of the candidate's product."""

    name = "gru"
    states = 1
    activations: tuple[Activation, ...] = (_SIGMOID, _TANH)  # Of the gates, and of the candidate.
    resets_product: bool = False  # Otherwise it resets the hidden values first, which takes a second stage.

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
            update, reset = (self._activated(0, f, x[gate] + products[gate]) for gate in range(2))
            if not self.resets_product:
                return [reset * h, update]
            recalled = reset * recalled
        return [(1 - update) * self._activated(1, f, x[-1] + recalled) + update * h]
