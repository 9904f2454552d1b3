"""Single eager convolutions, in both layouts, forward alone and with all gradients."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.harness import OURS, compare_all
from benchmarks.options import add_comparison_options
from benchmarks.report import Report
from benchmarks.rows import (
    ROWS,
    Layout,
    OnnxNode,
    eager_contenders,
    pytorch_call,
    report_rows,
    result_and_gradients,
    runtime_call,
)
from benchmarks.runtimes import RUNTIMES, Runtime
from benchmarks.worker import Call


@dataclass(frozen=True)
class Convolution:
    """Its window, stride, padding and dilation are the same on every spatial axis."""

    x_shape: tuple[int, ...]
    outputs: int
    window: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.x_shape) - 2

    @property
    def function_name(self) -> str:
        return "conv_transpose" if self.transposed else "conv"

    @property
    def arguments(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ["stride", "padding", "dilation", "groups"]}

    @property
    def w_shape(self) -> tuple[int, ...]:
        inputs = self.x_shape[1]
        whole, split = (inputs, self.outputs) if self.transposed else (self.outputs, inputs)
        return (whole, split // self.groups, *[self.window] * self.rank)

    @property
    def y_shape(self) -> tuple[int, ...]:
        batch, _, *lengths = self.x_shape
        overhang = self.dilation * (self.window - 1) + 1 - 2 * self.padding
        if self.transposed:
            return (batch, self.outputs, *((n - 1) * self.stride + overhang for n in lengths))
        return (batch, self.outputs, *((n - overhang) // self.stride + 1 for n in lengths))


def depthwise(x_shape: tuple[int, ...], window: int, multiplier: int = 1, **arguments: int) -> Convolution:
    channels = x_shape[1]
    return Convolution(x_shape, channels * multiplier, window, groups=channels, **arguments)


GROUPS = {
    "grouped": {
        "depthwise 1-D window 2": depthwise((64, 256, 1024), 2),
        "depthwise 3x3": depthwise((8, 144, 56, 56), 3, padding=1),
        "depthwise 3x3 stride 2": depthwise((8, 96, 112, 112), 3, padding=1, stride=2),
        "depthwise 5x5": depthwise((8, 240, 28, 28), 5, padding=2),
        "depthwise 3x3 dilation 2": depthwise((8, 960, 33, 33), 3, padding=2, dilation=2),
        "depthwise 7x7": depthwise((8, 96, 56, 56), 7, padding=3),
        "depthwise 31x31": depthwise((2, 128, 56, 56), 31, padding=15),
        "depthwise 3x3 multiplier 4": depthwise((8, 48, 56, 56), 3, padding=1, multiplier=4),
        "3x3 in 32 groups of 4": Convolution((8, 128, 56, 56), 128, 3, padding=1, groups=32),
        "3x3 in 32 groups of 8": Convolution((8, 256, 28, 28), 256, 3, padding=1, groups=32),
    },
    "dense": {
        "3x3 to 3": Convolution((2, 3, 224, 224), 3, 3),
        "7x7 to 64 stride 2": Convolution((2, 3, 224, 224), 64, 7, stride=2, padding=3),
        "3x3 to 64": Convolution((8, 64, 56, 56), 64, 3, padding=1),
        "1x1 to 576": Convolution((8, 96, 14, 14), 576, 1),
        "3x3x3 to 16": Convolution((1, 16, 32, 64, 64), 16, 3, padding=1),
        "transposed 4x4 to 64": Convolution((4, 128, 32, 32), 64, 4, stride=2, padding=1, transposed=True),
    },
}


@dataclass(frozen=True)
class Variant:
    """One of the four ways to run a convolution."""

    convolution: Convolution
    channels_last: bool
    gradients: bool

    @property
    def layout(self) -> Layout:
        return Layout(len(self.convolution.x_shape), self.channels_last)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """x, w and dy, the same in every process."""
        rng = np.random.default_rng(0)
        shapes = [self.convolution.x_shape, self.convolution.w_shape, self.convolution.y_shape]
        x, w, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
        return self.layout.lay_out(x), w, self.layout.lay_out(dy)


def with_stridewise(variant: Variant, threads: int) -> Call:
    import stridewise as sw

    convolution = variant.convolution
    convolve = partial(getattr(sw, convolution.function_name), **convolution.arguments)
    x, w, dy = variant.arrays()
    return partial(result_and_gradients, convolve, dy, x, w) if variant.gradients else partial(convolve, x, w)


def with_pytorch(variant: Variant, threads: int) -> Call:
    import torch

    convolution = variant.convolution
    function = getattr(torch.nn.functional, f"{convolution.function_name}{convolution.rank}d")
    convolve = partial(function, **convolution.arguments)
    x, w, dy = variant.arrays()
    # The weights of a channels-last PyTorch network are channels-last too.
    return pytorch_call(convolve, [x, variant.layout.lay_out(w)], dy if variant.gradients else None, threads)


def with_runtime(runtime: Runtime, variant: Variant, threads: int) -> Call:
    convolution = variant.convolution
    attributes = {
        "strides": [convolution.stride] * convolution.rank,
        "pads": [convolution.padding] * 2 * convolution.rank,
        "dilations": [convolution.dilation] * convolution.rank,
        "group": convolution.groups,
    }
    x, w, _ = variant.arrays()
    node = OnnxNode("ConvTranspose" if convolution.transposed else "Conv", attributes, [w])
    return runtime_call(runtime, node, x, convolution.y_shape, variant.layout, threads)


def variants() -> dict[str, Variant]:
    """Every case, under a name such as "dense: 3x3 to 64, last, forward"."""
    return {
        f"{group}: {name}, {row}": Variant(convolution, **settings)
        for group, convolutions in GROUPS.items()
        for name, convolution in convolutions.items()
        for row, settings in ROWS.items()
    }


def add_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser, [OURS, "pytorch", *RUNTIMES], seconds=0.1)


def run(options: Namespace) -> Report:
    cases = {
        name: partial(eager_contenders, variant, with_stridewise, with_pytorch, with_runtime)
        for name, variant in variants().items()
    }
    return report_rows(compare_all(cases, options), GROUPS)
