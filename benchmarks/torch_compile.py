"""Inference through torch.compile, which checks its weights each call, beside ONNX Runtime and PyTorch."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import networks
from benchmarks.harness import compare_all
from benchmarks.in_torch import SETUPS
from benchmarks.models import DEFAULT_MODELS, with_runtime
from benchmarks.options import add_comparison_options, add_models_option, count
from benchmarks.report import Report, report_comparisons
from benchmarks.runtimes import load_onnxruntime
from benchmarks.worker import Call, Contender


def with_torch(name: str, weights: Path, key: str, edits: bool, x: np.ndarray, threads: int) -> Call:
    import torch

    network = networks.load(name, weights)
    torch.compiler.reset()  # Or the last row's guards are checked in every call of this one.
    run = SETUPS[key].prepare(network, threads)
    first = next(network.parameters()).detach().numpy()

    @torch.inference_mode()
    def call() -> np.ndarray:
        if edits:  # By one step of float32, which leaves the results alike.
            first.flat[0] = np.nextafter(first.flat[0], np.inf)
        return run(torch.from_numpy(x)).numpy()

    for _ in range(2):  # Packed weights are kept from the second call on.
        call()
    return call


def contenders(name: str, options: Namespace) -> dict[str, Contender]:
    weights, x = networks.weights_file(name, options.work), networks.images(options.batch)
    in_torch = {key: partial(with_torch, name, weights, key, options.edit, x) for key in SETUPS}
    if options.edit:
        return in_torch
    graph = networks.onnx_file(name, weights, options.batch)
    return in_torch | {"onnxruntime": partial(with_runtime, load_onnxruntime, graph, x)}


def add_options(parser: ArgumentParser) -> None:
    add_models_option(parser, DEFAULT_MODELS, "timm's")
    add = parser.add_argument
    add("--batch", type=count, default=1, help="images in each call (%(default)s)")
    add("--edit", action="store_true", help="change a weight before each call, which ONNX Runtime cannot")
    add_comparison_options(parser, [*SETUPS, "onnxruntime"], seconds=0.1)


def run(options: Namespace) -> Report:
    return report_comparisons(
        compare_all({name: partial(contenders, name, options) for name in options.models}, options)
    )
