"""Operations that memory binds: upsampling, pooling and a compiled chain of broadcasts."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from tqdm import tqdm

from benchmarks.harness import OURS, compare_all
from benchmarks.options import add_comparison_options
from benchmarks.report import Report, span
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
from benchmarks.worker import Call, Contender, Worker

GROUP = "memory"


@dataclass(frozen=True)
class Eager:
    """One call on a batch of images, whose arguments have the same names here and in PyTorch."""

    x_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    name: str
    pytorch_name: str
    arguments: dict[str, Any]
    node: OnnxNode


def bilinear(x_shape: tuple[int, ...], factor: int) -> Eager:
    y_shape = (*x_shape[:2], *(n * factor for n in x_shape[2:]))
    node = OnnxNode("Resize", {"mode": "linear"}, [None, np.float32([1, 1, factor, factor])])
    arguments = {"scale_factor": factor, "mode": "bilinear"}
    return Eager(x_shape, y_shape, "upsample", "interpolate", arguments, node)


def pool(name: str, x_shape: tuple[int, ...], window: int, stride: int, padding: int = 0) -> Eager:
    y_shape = (*x_shape[:2], *((n + 2 * padding - window) // stride + 1 for n in x_shape[2:]))
    attributes = {"kernel_shape": [window] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
    node = OnnxNode({"max_pool": "MaxPool", "avg_pool": "AveragePool"}[name], attributes)
    arguments = {"kernel_size": window, "stride": stride, "padding": padding}
    return Eager(x_shape, y_shape, name, f"{name}2d", arguments, node)


@dataclass(frozen=True)
class Chain:
    """A normalisation by four operands of one value a channel, and a SiLU. Both sides compile it."""

    x_shape: tuple[int, ...]

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.x_shape

    def operands(self) -> list[np.ndarray]:
        rng = np.random.default_rng(2)
        return [rng.uniform(0.5, 1.5, (1, self.x_shape[1], 1, 1)).astype(np.float32) for _ in range(4)]

    @staticmethod
    def formula(sigmoid: Callable[[Any], Any]) -> Callable[..., Any]:
        def chain(x: Any, m: Any, w: Any, s: Any, b: Any) -> Any:
            y = (x - m) * w / (s * s + 1e-3) ** 0.5 + b
            return y * sigmoid(y)

        return chain


BILINEAR = "bilinear x2"
OPERATIONS = {
    BILINEAR: bilinear((16, 128, 128, 128), 2),
    "max pool 3": pool("max_pool", (2, 3, 224, 224), 3, stride=3),
    "average pool 3": pool("avg_pool", (2, 3, 224, 224), 3, stride=3),
    "max pool 3 stride 2": pool("max_pool", (10, 64, 112, 112), 3, stride=2, padding=1),
    "broadcast chain": Chain((8, 96, 112, 112)),
}


@dataclass(frozen=True)
class Variant:
    """One of the four ways to run an operation. Its arrays are the same in every process."""

    operation: Eager | Chain
    channels_last: bool
    gradients: bool

    @property
    def layout(self) -> Layout:
        return Layout(len(self.operation.x_shape), self.channels_last)

    def x(self) -> np.ndarray:
        return self._normal(self.operation.x_shape, seed=0)

    def dy(self) -> np.ndarray | None:
        return self._normal(self.operation.y_shape, seed=1) if self.gradients else None

    def _normal(self, shape: tuple[int, ...], seed: int) -> np.ndarray:
        """Drawn in memory order, since transposing half a gigabyte takes seconds."""
        lengths = [shape[axis] for axis in self.layout.to_memory_order]
        values = np.random.default_rng(seed).standard_normal(lengths, np.float32)
        return values.transpose(self.layout.from_memory_order)


def our_function(operation: Eager) -> Callable[[np.ndarray], np.ndarray]:
    import stridewise as sw

    return partial(getattr(sw, operation.name), **operation.arguments)


def with_stridewise(variant: Variant, threads: int) -> Call:
    function = our_function(variant.operation)
    if variant.gradients:
        return partial(result_and_gradients, function, variant.dy(), variant.x())
    return partial(function, variant.x())


def with_pytorch(variant: Variant, threads: int) -> Call:
    import torch

    operation = variant.operation
    function = partial(getattr(torch.nn.functional, operation.pytorch_name), **operation.arguments)
    return pytorch_call(function, [variant.x()], variant.dy(), threads)


def with_runtime(runtime: Runtime, variant: Variant, threads: int) -> Call:
    operation = variant.operation
    return runtime_call(runtime, operation.node, variant.x(), operation.y_shape, variant.layout, threads)


def chain_with_stridewise(variant: Variant, threads: int) -> Call:
    import stridewise as sw

    chain, arrays = Chain.formula(sw.sigmoid), [variant.x(), *variant.operation.operands()]
    if variant.gradients:
        return partial(sw.compile(partial(result_and_gradients, chain)), variant.dy(), *arrays)
    return partial(sw.compile(chain), *arrays)


def chain_with_inductor(variant: Variant, threads: int) -> Call:
    import torch

    torch.compiler.reset()  # Or the last row's guards are checked in every call of this one.
    chain = torch.compile(Chain.formula(torch.sigmoid), dynamic=False)
    return pytorch_call(chain, [variant.x(), *variant.operation.operands()], variant.dy(), threads)


def contenders(variant: Variant) -> dict[str, Contender]:
    if isinstance(variant.operation, Eager):
        return eager_contenders(variant, with_stridewise, with_pytorch, with_runtime)
    return {OURS: partial(chain_with_stridewise, variant), "inductor": partial(chain_with_inductor, variant)}


def one_direction(variant: Variant, threads: int) -> Call:
    """The forward pass alone, or the backward pass alone. Its result stays in its process."""
    import stridewise as sw

    function, array = our_function(variant.operation), variant.x()
    if variant.gradients:
        function, array = sw.vjp(function, array)[1], variant.dy()

    def call() -> tuple[np.ndarray, ...]:
        function(array)
        return ()

    return call


def share_of_copy(variant: Variant, worker: Worker, options: Namespace) -> dict[str, Any]:
    """Bytes in and out a second, beside a copy of as many. Each round times both, since speed drifts."""
    from benchmarks.limits import copy_rate

    size = 4 * (math.prod(variant.operation.x_shape) + math.prod(variant.operation.y_shape))
    worker.load(partial(one_direction, variant))
    rates, copy_rates = [], []
    for _ in range(options.rounds):
        rates.append(size / median(worker.take_turn(options.seconds)))
        copy_rates.append(copy_rate(size, options.threads, options.seconds))
    shares = [ours / copy for ours, copy in zip(rates, copy_rates)]
    return {"rate": median(rates), "copy_rate": median(copy_rates), "share": median(shares), "shares": shares}


def shares_of_copy(variants: dict[str, Variant], options: Namespace) -> dict[str, dict[str, Any]]:
    """For those of bilinear upsampling's rows that were chosen."""
    wanted = {
        name.removeprefix(f"{GROUP}: ").replace("gradients", "backward"): variant
        for name, variant in variants.items()
        if BILINEAR in name and options.filter.search(name)
    }
    if not wanted or OURS not in options.contenders:
        return {}
    with Worker(OURS, options.threads) as worker:
        progress = tqdm(wanted.items(), "beside a copy", unit="row", leave=False, disable=None)
        return {name: share_of_copy(variant, worker, options) for name, variant in progress}


def share_row(name: str, figures: dict[str, Any]) -> dict[str, str]:
    return {
        "one direction": name,
        "GB/s": f"{figures['rate'] / 1e9:.1f}",
        "a copy's GB/s": f"{figures['copy_rate'] / 1e9:.1f}",
        "share": f"{figures['share']:.2f}",
        "by round": span(figures["shares"], 2),
    }


def add_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser, [OURS, "pytorch", "inductor", *RUNTIMES], seconds=0.1)


def run(options: Namespace) -> Report:
    variants = {
        f"{GROUP}: {name}, {row}": Variant(operation, **settings)
        for name, operation in OPERATIONS.items()
        for row, settings in ROWS.items()
    }
    cases = {name: partial(contenders, variant) for name, variant in variants.items()}
    report, shares = report_rows(compare_all(cases, options), [GROUP]), shares_of_copy(variants, options)
    table = [share_row(name, figures) for name, figures in shares.items()]
    return Report([*report.tables, table], report.data | {"shares_of_copy": shares})
