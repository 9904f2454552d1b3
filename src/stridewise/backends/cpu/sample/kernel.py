"""Weighted sums of pixels that are chosen at run time, as when sampling at a grid."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.program import Type
from ....lang.vectors import at_most, first_lanes
from ...shared.access import Fused, Tensor, is_fixed
from ..launch import Tasks
from ..loops import runs, vector_loop


class SampleArguments(NamedTuple):
    x: Tensor  # Axes (image, channel, pixel), or with vectors along the channels (image, pixel, channel).
    y: Fused  # Likewise.
    indices: Tensor  # (image, tap, point)
    weights: Tensor
    extents: tuple[Int, Int]  # Images and points.
    channels: Int
    length: Int
    taps: Int
    size: Int
    task_size: Int


def sample_channels(k: Builder, tasks: Tasks, lanes: int, a: SampleArguments) -> None:
    target, end = a.y.with_scalars_loaded(), at_most(tasks.end * a.task_size, a.size)
    with runs(k, tasks.first * a.task_size, end, a.extents) as ((image,), *span), k.loop(*span) as point:

        def vector(at: Value, width: int, count: Value | None) -> None:
            total = k.variable(0.0, Type(a.weights.data.storage, width))
            with k.loop(a.taps) as tap:
                index = a.indices.moved(image, tap, point).load().cast("int64")
                with k.when(index.within(a.length)):
                    weight = a.weights.moved(image, tap, point).load()
                    total.add_product(a.x.moved(image, index, at).load(width, count), weight)
            target.moved(image, point, at).store(k, width, count, total.value)

        vector_loop(k, k.convert(0), k.convert(a.channels), lanes, vector, target.formula.is_light)


def sample_points(k: Builder, tasks: Tasks, lanes: int, a: SampleArguments) -> None:
    target, end = a.y.with_scalars_loaded(), at_most(tasks.end * a.task_size, a.size)
    first = tasks.first * a.task_size
    with runs(k, first, end, a.extents) as ((image,), *span), k.loop(a.channels) as channel:

        def vector(at: Value, width: int, count: Value | None) -> None:
            total = k.variable(0.0, Type(a.weights.data.storage, width))
            with k.loop(a.taps) as tap:
                indices = a.indices.moved(image, tap, at).load(width, count).splat(width)
                weights = a.weights.moved(image, tap, at).load(width, count).splat(width)
                inside = (indices >= 0) & (indices < k.convert(a.length).cast(indices.type.element))
                inside = inside if count is None else inside & first_lanes(count, width)
                step = a.x.strides[-1]
                plane = a.x.moved(image, channel).data
                values = plane.gather(indices if is_fixed(step, 1) else indices.cast("int64") * step, inside)
                total.add_product(values, select(inside, weights, 0.0))
            target.moved(image, channel, at).store(k, width, count, total.value)

        vector_loop(k, span[0], span[1], lanes, vector, unrolls=False)
