"""Sampling at a grid."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.layout import Strides, ceil_div
from ....ir.node import Node, apply
from ....ir.plan import Expression, Operand, Step
from ...shared.steps import identity_of
from ..algorithm import TASK_ELEMENTS, CpuAlgorithm, bind, lanes_for, tensor
from ..launch import Launch
from .kernel import BlendArguments, blend_channels, blend_points


class Blending(CpuAlgorithm):
    @property
    def name(self) -> str:
        return "index"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def launch(self, step: Step, load: Expression) -> Launch:
        (x,), (cells, weights), (images, channels, points) = load.operands, step.weights, step.shape
        along_channels = x.strides[1] == 1 and channels > 2

        def strides(array: Operand) -> Strides:
            image, channel, cell = array.strides
            return (image, cell, channel) if along_channels else array.strides

        # Tasks of whole vectors, and long enough that a channel's cells are met again while in cache.
        size, task_size = images * points, max(256, TASK_ELEMENTS // channels)
        arguments = BlendArguments(
            tensor(x, strides(x)),
            bind(step.epilogue, strides),
            tensor(cells, (cells.strides[0], *cells.strides[2:])),
            tensor(weights, (weights.strides[0], *weights.strides[2:])),
            extents=(images, points),
            channels=channels,
            length=x.shape[2],
            taps=cells.shape[2],
            size=size,
            task_size=task_size,
        )
        kernel = blend_channels if along_channels else blend_points
        return Launch(kernel, lanes_for(weights.dtype), arguments, ceil_div(size, task_size))


def lower(node: Node) -> Node:
    return apply(Blending(*identity_of(node)), *node.inputs)
