"""Sampling at a grid."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.layout import Strides, ceil_div
from ....ir.node import Node, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import maximum
from ...shared.steps import standing_for
from ..algorithm import TASK_ELEMENTS, CpuAlgorithm, bind, lanes_for, tensor
from ..launch import Launch
from .kernel import SampleArguments, sample_channels, sample_points


class Sampling(CpuAlgorithm):
    @property
    def name(self) -> str:
        return "sample"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (x,), (indices, weights), (images, channels, points) = prologue.operands, step.weights, step.shape
        along_channels = x.strides[1] == 1 and channels > 2

        def strides(array: MemRef) -> Strides:
            image, channel, pixel = array.strides
            return (image, pixel, channel) if along_channels else array.strides

        # Tasks of whole vectors, and long enough that a channel's pixels are read again while in cache.
        size, task_size = images * points, maximum(256, TASK_ELEMENTS // channels)
        arguments = SampleArguments(
            tensor(x, strides(x)),
            bind(step.epilogue, strides),
            tensor(indices, (indices.strides[0], *indices.strides[2:])),
            tensor(weights, (weights.strides[0], *weights.strides[2:])),
            extents=(images, points),
            channels=channels,
            length=x.shape[2],
            taps=indices.shape[2],
            size=size,
            task_size=task_size,
        )
        kernel = sample_channels if along_channels else sample_points
        return Launch(kernel, lanes_for(weights.dtype), arguments, ceil_div(size, task_size))


def lower(node: Node) -> Node:
    return apply(Sampling(*standing_for(node)), *node.inputs)
