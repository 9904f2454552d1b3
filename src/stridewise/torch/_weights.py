"""A region's *weights*: its parameters and buffers, whose packed forms it keeps between calls of inference.

TorchDynamo passes them as inputs, and runs one graph for all the modules of a class. So a region may serve
several models, and tells them apart by the memory of the largest weight. What it keeps goes with that memory.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.fx import Node

from stridewise.frontend import Kept, Parameters, PlanCache, TorchPlan
from stridewise.torch import _examples as examples


class Model(NamedTuple):
    guards: TensorGuards  # Of the weights' shapes, strides, types and devices. Dynamo's own may skip them.
    layout: str  # The same as a key. A string is hashed only once.
    parameters: Parameters
    storages: list[weakref.ref[torch.UntypedStorage]]
    kept: Kept

    def hold(self, tensors: Sequence[Tensor]) -> object:
        """What keeps its weights' memory alive, if these tensors lie as those did, and otherwise None."""
        storages = list(map(operator.call, self.storages))
        lie_there = None not in storages and list(map(Tensor.data_ptr, tensors)) == self.parameters.addresses
        return storages if lie_there and self.guards.check(*tensors) else None


class Models:
    """Those that a region has run for. `numbers` has the weights' positions among its inputs."""

    def __init__(self, placeholders: Sequence[Node], numbers: Sequence[int]) -> None:
        sizes = [examples.example(placeholders[number]).numel() for number in numbers]
        self._largest = numbers[sizes.index(max(sizes))]
        # For a lone weight, `itemgetter` would give no tuple.
        self._weights = operator.itemgetter(*numbers if numbers[1:] else [slice(numbers[0], numbers[0] + 1)])
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, PlanCache[Model]]()

    def find(self, inputs: Sequence[Any]) -> tuple[Model, object] | None:
        """With the weights' storages, to hold during the call. None if a weight cannot be read as it lies.

        There are hundreds, so unless one has moved, all the loops over them run in C.
        """
        largest = inputs[self._largest]
        tensors, storage, offset = self._weights(inputs), largest.untyped_storage(), largest.storage_offset()
        if (models := self._by_storage.get(storage)) is None:
            models = self._by_storage.setdefault(storage, PlanCache())
        if (model := models.get(offset)) and (held := model.hold(tensors)):
            return model, held
        # An array that is elsewhere is a copy, or else another thread has moved the weight.
        if (model := _model(tensors, model.kept if model else Kept())) and (held := model.hold(tensors)):
            return models.keep(offset, model), held
        return None


def _model(tensors: Sequence[Tensor], kept: Kept) -> Model | None:
    storages = [weakref.ref(x.untyped_storage()) for x in tensors]
    arrays = list(map(TorchPlan.array_of, tensors))
    if not all(isinstance(array, np.ndarray) and examples.is_dense(x) for array, x in zip(arrays, tensors)):
        return None
    shapes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    layout = repr((shapes, strides, [x.dtype for x in tensors]))
    return Model(guards, layout, Parameters(arrays), storages, kept)
