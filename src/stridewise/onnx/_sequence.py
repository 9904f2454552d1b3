"""ONNX's sequence of tensors, which lives on the host."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """It keeps count of its bytes, which the size limit asks for at every turn of a loop."""

    tensors: tuple[np.ndarray, ...]
    nbytes: int

    @staticmethod
    def of(tensors: Iterable[np.ndarray]) -> TensorSequence:
        tensors = tuple(tensors)
        return TensorSequence(tensors, sum(x.nbytes for x in tensors))

    def __len__(self) -> int:
        return len(self.tensors)

    def inserted(self, place: int, x: np.ndarray) -> TensorSequence:
        return TensorSequence((*self.tensors[:place], x, *self.tensors[place:]), self.nbytes + x.nbytes)

    def erased(self, place: int) -> TensorSequence:
        rest = self.tensors[:place] + self.tensors[place + 1 :]
        return TensorSequence(rest, self.nbytes - self.tensors[place].nbytes)
