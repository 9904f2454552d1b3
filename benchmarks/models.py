"""Whole networks on 224×224 images, beside ONNX Runtime, OpenVINO and PyTorch."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import networks
from benchmarks.harness import OURS, compare_all
from benchmarks.in_torch import EAGER, Setup
from benchmarks.options import add_comparison_options, add_models_option, count
from benchmarks.report import Report, report_comparisons
from benchmarks.runtimes import RUNTIMES, Runtime
from benchmarks.worker import Call, Contender

DEFAULT_MODELS = ["efficientnet_b0", "mobilenetv2_100", "resnext50_32x4d", "resnet18"]


def with_stridewise(name: str, weights: Path, x: np.ndarray, threads: int) -> Call:
    import stridewise.models

    model = stridewise.models.load(name, weights=str(weights))
    return lambda: model(x)


def with_pytorch(name: str, weights: Path, setup: Setup, x: np.ndarray, threads: int) -> Call:
    import torch

    run = setup.prepare(networks.load(name, weights), threads)

    @torch.inference_mode()
    def call() -> np.ndarray:
        return run(torch.from_numpy(x)).numpy()

    return call


def with_runtime(runtime: Runtime, graph: Path, x: np.ndarray, threads: int) -> Call:
    return partial(runtime(graph.read_bytes(), threads), x)


def contenders(name: str, batch: int, folder: Path) -> dict[str, Contender]:
    weights = networks.weights_file(name, folder)
    graph = networks.onnx_file(name, weights, batch)
    x = networks.images(batch)
    return {
        OURS: partial(with_stridewise, name, weights, x),
        **{key: partial(with_pytorch, name, weights, setup, x) for key, setup in EAGER.items()},
        **{key: partial(with_runtime, runtime, graph, x) for key, runtime in RUNTIMES.items()},
    }


def add_options(parser: ArgumentParser) -> None:
    add_models_option(parser, DEFAULT_MODELS, "any of stridewise.models.names()")
    parser.add_argument("--batch", type=count, default=1, help="images in each call (%(default)s)")
    add_comparison_options(parser, [OURS, *EAGER, *RUNTIMES], seconds=0.1)


def run(options: Namespace) -> Report:
    cases = {name: partial(contenders, name, options.batch, options.work) for name in options.models}
    return report_comparisons(compare_all(cases, options))
