"""Depthwise convolution with both gradients under jax.jit, beside jax.lax. XLA always uses every core."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import OURS, compare_all
from benchmarks.operations import GROUPS, Variant
from benchmarks.options import add_comparison_options, count
from benchmarks.report import Report, report_comparisons
from benchmarks.worker import Call, Contender

# XLA is so slow at the largest window that it would take most of the run.
CASES = {name: c for name, c in GROUPS["grouped"].items() if name.startswith("depthwise") and c.window <= 7}


def ours(variant: Variant) -> Callable[..., Any]:
    import stridewise.jax

    return partial(stridewise.jax.conv, channels_last=variant.channels_last, **variant.convolution.arguments)


def theirs(variant: Variant) -> Callable[..., Any]:
    from jax import lax

    convolution, rank = variant.convolution, variant.convolution.rank
    spatial = "DHW"[-rank:]
    images = f"N{spatial}C" if variant.channels_last else f"NC{spatial}"
    return partial(
        lax.conv_general_dilated,
        window_strides=[convolution.stride] * rank,
        padding=[(convolution.padding,) * 2] * rank,
        rhs_dilation=[convolution.dilation] * rank,
        dimension_numbers=(images, f"OI{spatial}", images),
        feature_group_count=convolution.groups,
    )


def with_gradients(choose: Callable[[Variant], Callable[..., Any]], variant: Variant, threads: int) -> Call:
    """JAX's arrays have no strides, so a channels-last one has its channels on the last axis."""
    import jax

    convolve = choose(variant)

    @jax.jit
    def step(x: jax.Array, w: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(convolve, x, w)
        return y, *pullback(dy)

    x, w, dy = variant.arrays()
    x, dy = (np.moveaxis(array, 1, -1) if variant.channels_last else array for array in (x, dy))
    arguments = [jax.numpy.array(array) for array in (x, w, dy)]
    return lambda: tuple(map(np.asarray, step(*arguments)))


def contenders(variant: Variant) -> dict[str, Contender]:
    return {OURS: partial(with_gradients, ours, variant), "jax.lax": partial(with_gradients, theirs, variant)}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--images", type=count, help="in each call, instead of each case's own batch")
    add_comparison_options(parser, [OURS, "jax.lax"], seconds=0.1)
    parser.set_defaults(rounds=5)


def run(options: Namespace) -> Report:
    cases = {}
    for name, convolution in CASES.items():
        batch, *image = convolution.x_shape
        resized = replace(convolution, x_shape=(options.images or batch, *image))
        for layout in ("first", "last"):
            cases[f"{name}, {layout}"] = partial(
                contenders, Variant(resized, layout == "last", gradients=True)
            )
    return report_comparisons(compare_all(cases, options))
