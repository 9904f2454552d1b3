"""Classifiers so narrow that a library's overheads outweigh their arithmetic."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

BATCH = 5
CLASSES = 10

Layer = tuple[np.ndarray, np.ndarray]  # A weight and a bias.


@dataclass(frozen=True)
class Chain:
    """Unpadded 3×3 convolutions with ReLU, then a linear layer and cross-entropy."""

    side: int  # Of the square images.
    channels: tuple[int, ...]  # Of the images, then of each convolution's result.
    features: int  # What is left of an image for the linear layer.
    pooled: tuple[int, ...] = ()  # The convolutions, counted from 1, that a 2×2 max pool follows.

    def arguments(self) -> tuple[list[Layer], np.ndarray, np.ndarray]:
        """The layers, images and labels, the same in every process."""
        rng = np.random.default_rng(0)

        def layer(outputs: int, *inputs: int) -> Layer:
            w = rng.standard_normal((outputs, *inputs), np.float32) / math.sqrt(math.prod(inputs))
            return w, rng.random(outputs, np.float32)  # Positive, so that no rectifier is always off.

        layers = [layer(outputs, inputs, 3, 3) for inputs, outputs in pairwise(self.channels)]
        images = rng.standard_normal((BATCH, self.channels[0], self.side, self.side), np.float32)
        return [*layers, layer(CLASSES, self.features)], images, rng.integers(CLASSES, size=BATCH)

    def loss(self, library: Any, layers: list[Any], x: Any, labels: Any) -> Any:
        """`library` is Stridewise, or anything with functions of the same names."""
        *convolutions, head = layers
        for number, (w, b) in enumerate(convolutions, 1):
            x = library.relu(library.conv(x, w, b))
            if number in self.pooled:
                x = library.max_pool(x, 2)
        return library.cross_entropy(library.linear(x.reshape(BATCH, self.features), *head), labels)


CHAINS = {
    "small chain": Chain(28, (1, 2, 2, 3, 3, 3, 3), features=768),
    "pooled chain": Chain(224, (1, 2, 2, *[3] * 9), features=147, pooled=(1, 2, 7, 11)),
}
