"""Weighted sums of cells that are chosen at run time, as when sampling at a grid."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.program import Type
from ....lang.vectors import at_most, first_lanes
from ...shared.access import Fused, Tensor, is_fixed
from ..launch import Tasks
from ..loops import runs, sweep


class BlendArguments(NamedTuple):
    x: Tensor  # Axes (image, channel, cell), or with vectors along the channels (image, cell, channel).
    y: Fused  # Likewise.
    cells: Tensor  # (image, tap, point)
    weights: Tensor
    extents: tuple[Int, Int]  # Images and points.
    channels: Int
    length: Int
    taps: Int
    size: Int
    task_size: Int


def blend_channels(k: Builder, tasks: Tasks, lanes: int, a: BlendArguments) -> None:
    target, end = a.y.with_scalars_loaded(), at_most(tasks.end * a.task_size, a.size)
    with runs(k, tasks.first * a.task_size, end, a.extents) as ((image,), *span), k.loop(*span) as point:

        def vector(at: Value, width: int, count: Value | None) -> None:
            total = k.variable(0.0, Type(a.weights.data.storage, width))
            with k.loop(a.taps) as tap:
                cell = a.cells.moved(image, tap, point).load().cast("int64")
                with k.when(cell.within(a.length)):
                    weight = a.weights.moved(image, tap, point).load()
                    total.add_product(a.x.moved(image, cell, at).load(width, count), weight)
            target.moved(image, point, at).store(k, width, count, total.value)

        sweep(k, k.convert(0), k.convert(a.channels), lanes, vector, target.formula.is_light)


def blend_points(k: Builder, tasks: Tasks, lanes: int, a: BlendArguments) -> None:
    target, end = a.y.with_scalars_loaded(), at_most(tasks.end * a.task_size, a.size)
    with (
        runs(k, tasks.first * a.task_size, end, a.extents) as ((image,), *span),
        k.loop(a.channels) as channel,
    ):

        def vector(at: Value, width: int, count: Value | None) -> None:
            total = k.variable(0.0, Type(a.weights.data.storage, width))
            with k.loop(a.taps) as tap:
                cells, weights = (
                    t.moved(image, tap, at).load(width, count).spread(width) for t in (a.cells, a.weights)
                )
                inside = (cells >= 0) & (cells < k.convert(a.length).cast(cells.type.element))
                inside = inside if count is None else inside & first_lanes(count, width)
                step = a.x.strides[-1]
                seen = a.x.moved(image, channel).data.gather(
                    cells if is_fixed(step, 1) else cells.cast("int64") * step, inside
                )
                total.add_product(seen, select(inside, weights, 0.0))
            target.moved(image, channel, at).store(k, width, count, total.value)

        sweep(k, span[0], span[1], lanes, vector, unrolls=False)
