"""The NumPy reference as an algorithm."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.devices import DeviceArray
from ...ir.layout import Strides
from ...ir.node import Node, Primitive
from ...ir.plan import Expression, Step
from ..shared.arguments import LibraryCall
from .algorithm import GpuAlgorithm
from .driver import Queue


class Reference(GpuAlgorithm):
    """The plain formula on the host, for a call that asks for it by name."""

    primitive: Primitive

    @property
    def name(self) -> str:
        return "reference"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression, number: int) -> LibraryCall:
        return LibraryCall(self._compute, (*step.epilogue.results, *prologue.operands, *step.weights))

    def _compute(self, queue: Queue, y: DeviceArray, *inputs: DeviceArray) -> None:
        queue.wait()
        device, span = y.device, y.span
        data = device.read(y, span)  # What lies between the elements of a view must stay.
        with np.errstate(all="ignore"):
            value = self.primitive.reference(*map(device.download, inputs))
        np.ndarray(y.shape, y.dtype, data, y.offset - span.start, y.strides)[...] = value
        queue.write(y.memory, span.start, data)
