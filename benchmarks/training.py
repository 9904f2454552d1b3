"""A training step through torch.compile, beside eager PyTorch and Inductor, with peak memory on Linux."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks import BenchmarkError, networks
from benchmarks.footprint import STATUS, memory_row, peak_bytes
from benchmarks.harness import OURS, compare_all, relative_error
from benchmarks.in_torch import SETUPS, Setup
from benchmarks.options import add_comparison_options, add_models_option, count
from benchmarks.report import Report, report_comparisons
from benchmarks.worker import Call, Contender

if TYPE_CHECKING:
    import torch

DEFAULT_MODELS = ["mobilenetv2_100", "efficientnet_b0", "resnext50_32x4d"]
EAGER = "pytorch-last"
BACKENDS = SETUPS | {"inductor": Setup("inductor", "channels_last")}  # That is its faster layout.
# Channels-last, PyTorch's logits lie 3e-4 from float64's, and channels-first 4e-6. So ours are held to the
# first peer's by the usual limit, and the other peers by this one.
PEER_TOLERANCE = 1e-2
# The weights must barely move, or rounding errors would set the contenders on different paths.
RATE = 1e-9
MLP, MLP_BATCH, MLP_WIDTHS = "mlp", 256, (784, 1024, 1024, 10)


def mlp() -> "torch.nn.Sequential":
    from torch import nn

    layers = [layer for widths in pairwise(MLP_WIDTHS) for layer in (nn.Linear(*widths), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def training_step(name: str, weights: Path | None, key: str, options: Namespace, threads: int) -> Call:
    """Forward, backward and SGD. The loss and the head's gradient are compared.

    Deeper gradients differ by more than the harness allows, whenever rounding flips a rectifier.
    """
    import torch

    torch.manual_seed(0)
    network = (mlp() if name == MLP else networks.load(name, weights)).train()
    head = network[-1] if name == MLP else network.get_classifier()
    run = BACKENDS[key].prepare(network, threads)
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    rng = np.random.default_rng(0)
    shape = (MLP_BATCH, 1, 28, 28) if name == MLP else (options.batch, 3, options.side, options.side)
    images = torch.from_numpy(rng.standard_normal(shape, np.float32))
    labels = torch.from_numpy(rng.integers(head.out_features, size=len(images)))

    def step() -> tuple[np.ndarray, ...]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=options.autocast):
            loss = torch.nn.functional.cross_entropy(run(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach().numpy(), head.weight.grad.numpy()

    return step


def contenders(name: str, options: Namespace) -> dict[str, Contender]:
    weights = None if name == MLP else networks.weights_file(name, options.work)
    sizes = Namespace(batch=options.batch, side=options.side, autocast=options.autocast)
    return {key: partial(training_step, name, weights, key, sizes) for key in BACKENDS}


def add_options(parser: ArgumentParser) -> None:
    add_models_option(parser, DEFAULT_MODELS, f"timm's, or {MLP}")
    add = parser.add_argument
    add("--batch", type=count, default=16, help="images in each step (%(default)s)")
    add("--side", type=count, default=224, help="height and width of each image (%(default)s)")
    add("--autocast", action="store_true", help="run the forward pass under torch.autocast, in bfloat16")
    add("--no-memory", dest="memory", action="store_false", help="take only the times")
    add_comparison_options(parser, list(BACKENDS), seconds=0.5)
    parser.set_defaults(rounds=5, peer_tolerance=PEER_TOLERANCE)


def check_loss(results: Mapping[str, tuple[np.ndarray, ...]]) -> dict[str, float]:
    """Each contender rounds at other places, so only the losses are compared, to 3 ulps of bfloat16."""
    losses = {name: arrays[0] for name, arrays in results.items()}
    errors = {name: relative_error(loss, [*losses.values()][-1]) for name, loss in losses.items()}
    if not max(errors.values()) <= 3 * 2**-8:
        raise BenchmarkError(f"the losses differ: {losses}")
    return errors


def run(options: Namespace) -> Report:
    cases = {name: partial(contenders, name, options) for name in options.models}
    comparisons = compare_all(cases, options, check_loss if options.autocast else None)
    peaks = {
        case.name: {
            key: peak_bytes(cases[case.name]()[key], options.threads, False)
            for key in (OURS, EAGER)
            if key in case.times
        }
        for case in comparisons
        if options.memory and STATUS.exists()
    }
    times = report_comparisons(comparisons)
    memory = [memory_row(name, by_contender, EAGER) for name, by_contender in peaks.items()]
    return Report([*times.tables, memory], times.data | {"side": options.side, "peak_bytes": peaks})
