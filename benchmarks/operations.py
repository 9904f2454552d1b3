"""Single eager convolutions, in both layouts, forward alone and with all gradients."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import geometric_mean

import numpy as np

from benchmarks.harness import OURS, Comparison, compare_all
from benchmarks.options import add_comparison_options
from benchmarks.report import Report, report_comparisons
from benchmarks.runtimes import RUNTIMES, Runtime
from benchmarks.worker import Call, Contender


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
    def to_memory_order(self) -> list[int]:
        """The transposition that turns (batch, channels, *spatial) into a contiguous array."""
        batch, channels, *spatial = range(len(self.convolution.x_shape))
        return [batch, *spatial, channels] if self.channels_last else [batch, channels, *spatial]

    @property
    def from_memory_order(self) -> list[int]:
        return np.argsort(self.to_memory_order).tolist()

    def lay_out(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.to_memory_order).copy().transpose(self.from_memory_order)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """x, w and dy, the same in every process."""
        rng = np.random.default_rng(0)
        shapes = [self.convolution.x_shape, self.convolution.w_shape, self.convolution.y_shape]
        x, w, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
        return self.lay_out(x), w, self.lay_out(dy)


def with_stridewise(variant: Variant, threads: int) -> Call:
    import stridewise as sw

    convolution = variant.convolution
    convolve = partial(getattr(sw, convolution.function_name), **convolution.arguments)
    x, w, dy = variant.arrays()

    def with_gradients() -> tuple[np.ndarray, ...]:
        y, pullback = sw.vjp(convolve, x, w)
        return y, *pullback(dy)

    return with_gradients if variant.gradients else partial(convolve, x, w)


def with_pytorch(variant: Variant, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    convolution = variant.convolution
    function = getattr(torch.nn.functional, f"{convolution.function_name}{convolution.rank}d")
    convolve = partial(function, **convolution.arguments)
    x, w, dy = variant.arrays()
    # The weights of a channels-last PyTorch network are channels-last too.
    x, w, dy = map(torch.from_numpy, [x, variant.lay_out(w), dy])
    if not variant.gradients:
        return lambda: convolve(x, w).numpy()
    x.requires_grad_()
    w.requires_grad_()

    def with_gradients() -> tuple[np.ndarray, ...]:
        y = convolve(x, w)
        dx, dw = torch.autograd.grad(y, [x, w], dy)
        return y.detach().numpy(), dx.numpy(), dw.numpy()

    return with_gradients


def onnx_graph(variant: Variant, w: np.ndarray) -> bytes:
    """A graph with constant weights, whose input and output have their axes in memory order."""
    from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

    def declare(name: str, shape: tuple[int, ...]) -> ValueInfoProto:
        lengths = [shape[axis] for axis in variant.to_memory_order]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, lengths)

    convolution = variant.convolution
    convolve = partial(
        helper.make_node,
        "ConvTranspose" if convolution.transposed else "Conv",
        strides=[convolution.stride] * convolution.rank,
        pads=[convolution.padding] * 2 * convolution.rank,
        dilations=[convolution.dilation] * convolution.rank,
        group=convolution.groups,
    )
    if variant.channels_last:
        nodes = [
            helper.make_node("Transpose", ["x"], ["x_first"], perm=variant.from_memory_order),
            convolve(["x_first", "w"], ["y_first"]),
            helper.make_node("Transpose", ["y_first"], ["y"], perm=variant.to_memory_order),
        ]
    else:
        nodes = [convolve(["x", "w"], ["y"])]
    inputs, outputs = [declare("x", convolution.x_shape)], [declare("y", convolution.y_shape)]
    graph = helper.make_graph(nodes, "convolution", inputs, outputs, [numpy_helper.from_array(w, "w")])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def with_runtime(runtime: Runtime, variant: Variant, threads: int) -> Call:
    x, w, _ = variant.arrays()
    convolve = runtime(onnx_graph(variant, w), threads)
    contiguous, axes = x.transpose(variant.to_memory_order), variant.from_memory_order
    return lambda: convolve(contiguous).transpose(axes)


def contenders(variant: Variant) -> dict[str, Contender]:
    runtimes = {} if variant.gradients else RUNTIMES
    return {
        OURS: partial(with_stridewise, variant),
        "pytorch": partial(with_pytorch, variant),
        **{key: partial(with_runtime, runtime, variant) for key, runtime in runtimes.items()},
    }


def variants() -> dict[str, Variant]:
    """Every case, under a name such as "dense: 3x3 to 64, last, forward"."""
    return {
        f"{group}: {name}, {layout}, {work}": Variant(convolution, layout == "last", work == "gradients")
        for group, convolutions in GROUPS.items()
        for name, convolution in convolutions.items()
        for layout, work in product(["first", "last"], ["forward", "gradients"])
    }


def summarise(comparisons: list[Comparison]) -> dict[str, dict[str, float]]:
    """The ratios of each group, and of its forward cases alone."""
    summary = {}
    for group, ending in product(GROUPS, ["", ", forward"]):
        cases = [case for case in comparisons if case.name.startswith(group) and case.name.endswith(ending)]
        if ratios := [case.ratio for case in cases if case.ratio]:
            summary[group + ending] = {
                "cases": len(ratios),
                "geometric_mean": geometric_mean(ratios),
                "minimum": min(ratios),
            }
    return summary


def add_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser, [OURS, "pytorch", *RUNTIMES], seconds=0.1)


def run(options: Namespace) -> Report:
    cases = {name: partial(contenders, variant) for name, variant in variants().items()}
    comparisons = compare_all(cases, options)
    report, summary = report_comparisons(comparisons), summarise(comparisons)
    table = [
        {"ratios of": name} | {key.replace("_", " "): f"{value:.3g}" for key, value in figures.items()}
        for name, figures in summary.items()
    ]
    return Report([*report.tables, table], report.data | {"summary": summary})
