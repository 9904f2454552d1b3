"""Padding as a step of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ....ir.layout import ceil_div, order_of
from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....primitives.geometry import Windows
from ....primitives.pad import Pad, pads
from ....primitives.pad import pad as pad_node
from ...shared.steps import Run, extent, standing_for, stride_along
from ..algorithm import TASK_ELEMENTS, CpuAlgorithm, lanes_for, tensor
from ..launch import Launch
from .kernel import PadArguments, PadSchedule, pad


class Padding(CpuAlgorithm):
    padding: Pad

    @property
    def name(self) -> str:
        return "copy"

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (x,), (fill,), (y,) = prologue.operands, step.weights, step.epilogue.results
        widths, mode = self.padding.widths, self.padding.mode
        # An axis with no padding joins the one outside it, so that a few channels do not make short runs.
        runs: list[Run] = [()]
        for axis in order_of(y.shape, y.strides):
            last = runs[-1]
            follows = last and stride_along(x, last) == x.strides[axis] * x.shape[axis]
            if follows and not pads([widths[axis]]) and (mode == "constant" or not pads([widths[last[0]]])):
                runs[-1] += (axis,)
            elif y.shape[axis] > 1:
                runs.append((axis,))
        runs = runs[1:] if len(runs) > 2 else [(), *runs][-2:]
        size = math.prod(y.shape)
        arguments = PadArguments(
            tensor(x, tuple(stride_along(x, run) for run in runs)),
            tensor(fill, (0,)),
            tensor(y, (*(stride_along(y, run) for run in runs[:-1]), stride_along(y, runs[-1]) or 1)),
            lengths=tuple(extent(x.shape, run) for run in runs),
            before=tuple(widths[run[0]][0] * extent(x.shape, run[1:]) if run else 0 for run in runs),
            extents=tuple(extent(y.shape, run) for run in runs),
            size=size,
            task_size=TASK_ELEMENTS,
        )
        return Launch(pad, PadSchedule(mode, lanes_for(y.dtype)), arguments, ceil_div(size, TASK_ELEMENTS))


def lower(node: Node, padding: Pad) -> Node:
    return apply(Padding(*standing_for(node), padding), *node.inputs)


def padded(x: Node, widths: Mapping[int, tuple[int, int]]) -> Node:
    """`x` with zeros before and after some axes, for an algorithm's own use. A constant is left to fold."""
    y = pad_node(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)])
    return lower(y, y.primitive) if isinstance(y.primitive, Pad) and y is not x and not y.is_constant else y


def padded_windows(x: Node, windows: Windows) -> tuple[Node, Windows]:
    """`x` with the windows' padding in memory, and the windows without it."""
    x = padded(x, {axis: (window.before, window.after) for axis, window in enumerate(windows, 2)})
    return x, tuple(window.without_padding() for window in windows)
