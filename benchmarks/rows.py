"""What the suites of single operations share. Each operation has four *rows*: channels-first and
channels-last, forward alone and forward with all gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Comparison
from benchmarks.report import Report, report_comparisons
from benchmarks.runtimes import RUNTIMES, Runtime
from benchmarks.worker import Call, Contender

ROWS = {
    f"{layout}, {work}": {"channels_last": layout == "last", "gradients": work == "gradients"}
    for layout, work in product(["first", "last"], ["forward", "gradients"])
}


@dataclass(frozen=True)
class Layout:
    """Where the channels of a (batch, channels, *spatial) array lie in memory."""

    ndim: int
    channels_last: bool

    @property
    def to_memory_order(self) -> list[int]:
        """The transposition that makes such an array contiguous."""
        batch, channels, *spatial = range(self.ndim)
        return [batch, *spatial, channels] if self.channels_last else [batch, channels, *spatial]

    @property
    def from_memory_order(self) -> list[int]:
        return np.argsort(self.to_memory_order).tolist()

    def lay_out(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.to_memory_order).copy().transpose(self.from_memory_order)


def result_and_gradients(function: Callable[..., Any], dy: Any, *arrays: Any) -> tuple[Any, ...]:
    """Ours, for a row with gradients."""
    import stridewise as sw

    y, pullback = sw.vjp(function, *arrays)
    return y, *pullback(dy)


def pytorch_call(
    function: Callable[..., Any], arrays: Sequence[np.ndarray], dy: np.ndarray | None, threads: int
) -> Call:
    """PyTorch's `function` of the arrays and, if there is a `dy`, its gradients."""
    import torch

    torch.set_num_threads(threads)
    tensors = [torch.from_numpy(array).requires_grad_(dy is not None) for array in arrays]
    if dy is None:
        return lambda: function(*tensors).numpy()
    dy = torch.from_numpy(dy)

    def with_gradients() -> tuple[np.ndarray, ...]:
        y = function(*tensors)
        return y.detach().numpy(), *(gradient.numpy() for gradient in torch.autograd.grad(y, tensors, dy))

    return with_gradients


@dataclass(frozen=True)
class OnnxNode:
    """One operator, whose first input is x and whose others are constants. `None` leaves one out."""

    operator: str
    attributes: dict[str, Any]
    constants: Sequence[np.ndarray | None] = ()

    def graph(self, x_shape: tuple[int, ...], y_shape: tuple[int, ...], layout: Layout) -> bytes:
        """A graph of this node, whose input and output have their axes in memory order."""
        from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

        def declare(name: str, shape: tuple[int, ...]) -> ValueInfoProto:
            lengths = [shape[axis] for axis in layout.to_memory_order]
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, lengths)

        names = ["" if array is None else f"constant_{index}" for index, array in enumerate(self.constants)]
        constants = [numpy_helper.from_array(a, name) for a, name in zip(self.constants, names) if name]
        operate = partial(helper.make_node, self.operator, **self.attributes)
        if layout.channels_last:
            nodes = [
                helper.make_node("Transpose", ["x"], ["x_first"], perm=layout.from_memory_order),
                operate(["x_first", *names], ["y_first"]),
                helper.make_node("Transpose", ["y_first"], ["y"], perm=layout.to_memory_order),
            ]
        else:
            nodes = [operate(["x", *names], ["y"])]
        inputs, outputs = [declare("x", x_shape)], [declare("y", y_shape)]
        graph = helper.make_graph(nodes, self.operator, inputs, outputs, constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        return model.SerializeToString()


def runtime_call(
    runtime: Runtime, node: OnnxNode, x: np.ndarray, y_shape: tuple[int, ...], layout: Layout, threads: int
) -> Call:
    function = runtime(node.graph(x.shape, y_shape, layout), threads)
    contiguous, axes = x.transpose(layout.to_memory_order), layout.from_memory_order
    return lambda: function(contiguous).transpose(axes)


def eager_contenders(
    variant: Any, ours: Callable[..., Call], pytorch: Callable[..., Call], onnx: Callable[..., Call]
) -> dict[str, Contender]:
    """The ONNX runtimes take no gradients, so they run only the forward rows."""
    runtimes = {} if variant.gradients else RUNTIMES
    return {
        OURS: partial(ours, variant),
        "pytorch": partial(pytorch, variant),
        **{key: partial(onnx, runtime, variant) for key, runtime in runtimes.items()},
    }


def summarise(comparisons: Sequence[Comparison], groups: Iterable[str]) -> dict[str, dict[str, float]]:
    """The ratios of each group, and of its forward cases alone."""
    summary = {}
    for group, ending in product(groups, ["", ", forward"]):
        cases = [case for case in comparisons if case.name.startswith(group) and case.name.endswith(ending)]
        if ratios := [case.ratio for case in cases if case.ratio]:
            summary[group + ending] = {
                "cases": len(ratios),
                "geometric_mean": geometric_mean(ratios),
                "minimum": min(ratios),
            }
    return summary


def report_rows(comparisons: Sequence[Comparison], groups: Iterable[str]) -> Report:
    report, summary = report_comparisons(comparisons), summarise(comparisons, groups)
    table = [
        {"ratios of": name} | {key.replace("_", " "): f"{value:.3g}" for key, value in figures.items()}
        for name, figures in summary.items()
    ]
    return Report([*report.tables, table], report.data | {"summary": summary})
