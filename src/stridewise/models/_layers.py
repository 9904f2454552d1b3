"""The layers with parameters, from which the architectures are written.

An architecture never holds arrays. Each layer asks a *supply* for the array under a timm *key*, and
describes what it wants with a *slot*. A supply that looks keys up makes the architecture a forward pass;
one that notes the slots makes it a list of the keys, their shapes and their initial values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import stridewise as sw
from stridewise.frontend import Array, shape_of


@dataclass(frozen=True)
class Slot:
    """The place of one array in a network. Fresh values have this mean and standard deviation."""

    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    trainable: bool = True


@dataclass(frozen=True)
class Layers:
    """Layers whose names start with `prefix`.

    The batch norms whose names `trains` accepts use the batch's statistics, and leave their new running
    ones in `updates`, which all blocks share.
    """

    supply: Callable[[str, Slot], Array]
    trains: Callable[[str], bool] = lambda name: False
    updates: dict[str, Array] = field(default_factory=dict)
    prefix: str = ""

    def under(self, name: str) -> Layers:
        """The layers of the block called `name`."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def conv(
        self,
        name: str,
        x: Array,
        channels: int,
        size: int = 1,
        *,
        stride: int = 1,
        groups: int = 1,
        initial_bias: float | None = None,
    ) -> Array:
        """A square convolution, padded by half its window. It has a bias if given one to start from."""
        shape = (channels, shape_of(x)[1] // groups, size, size)
        # The 2 makes up for the half of the signal's power that a rectifier removes.
        w = self._array(name, "weight", Slot(shape, std=math.sqrt(2 / math.prod(shape[1:]))))
        b = None if initial_bias is None else self._array(name, "bias", Slot((channels,), initial_bias, 0.1))
        return sw.conv(x, w, b, stride=stride, padding=size // 2, groups=groups)

    def norm(self, name: str, x: Array, *, residual: bool = False) -> Array:
        """Batch normalisation. One that ends a `residual` branch starts small, or deep stacks blow up."""
        shape = (shape_of(x)[1],)
        scale = 0.2 if residual else 1.0
        weight = self._array(name, "weight", Slot(shape, scale, 0.1 * scale))
        bias = self._array(name, "bias", Slot(shape, 0.0, 0.1 * scale))
        mean = self._array(name, "running_mean", Slot(shape, 0.0, trainable=False))
        var = self._array(name, "running_var", Slot(shape, 1.0, trainable=False))
        return self._normalize(self.prefix + name, x, mean, var, weight, bias)

    def linear(self, name: str, x: Array, features: int) -> Array:
        """A fully connected layer with a bias."""
        # Variance 1 / (3 inputs) is PyTorch's, which the usual fine-tuning recipes assume of a fresh head.
        w = self._array(
            name, "weight", Slot((features, shape_of(x)[1]), std=math.sqrt(1 / (3 * shape_of(x)[1])))
        )
        return sw.linear(x, w, self._array(name, "bias", Slot((features,))))

    def _array(self, layer: str, role: str, slot: Slot) -> Array:
        return self.supply(f"{self.prefix}{layer}.{role}", slot)

    def _normalize(self, layer: str, x: Array, mean: Array, var: Array, weight: Array, bias: Array) -> Array:
        if not self.trains(layer):
            return sw.batch_norm(x, mean, var, weight, bias)
        y, mean, var = sw.batch_norm_train(x, mean, var, weight, bias)
        self.updates.update({f"{layer}.running_mean": mean, f"{layer}.running_var": var})
        return y


class Survey(Layers):
    """Layers for finding slots, where only shapes matter. Batch norms keep shapes, and are slow to trace."""

    def _normalize(self, layer: str, x: Array, mean: Array, var: Array, weight: Array, bias: Array) -> Array:
        return x
