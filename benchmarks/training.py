"""A training step through torch.compile, beside eager PyTorch and Inductor, with peak memory on Linux."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import networks
from benchmarks.footprint import STATUS, memory_row, peak_bytes
from benchmarks.harness import OURS, compare_all
from benchmarks.options import add_comparison_options, count
from benchmarks.report import Report, report_comparisons
from benchmarks.worker import Call, Contender

DEFAULT_MODELS = ["mobilenetv2_100", "efficientnet_b0", "resnext50_32x4d"]
EAGER = "pytorch-last"
# Stridewise and the first peer get the network as timm makes it, and the others the faster channels-last.
BACKENDS = {OURS: "stridewise", "pytorch": None, EAGER: None, "inductor": "inductor"}
# Channels-last, PyTorch's logits lie 3e-4 from float64's, and channels-first 4e-6. So ours are held to the
# first peer's by the usual limit, and the other peers by this one.
PEER_TOLERANCE = 1e-2
# The weights must barely move, or rounding errors would set the contenders on different paths.
RATE = 1e-9


def training_step(name: str, weights: Path, key: str, batch: int, side: int, threads: int) -> Call:
    """Forward, backward and SGD. The loss and the head's gradient are compared.

    Deeper gradients differ by more than the harness allows, whenever rounding flips a rectifier.
    """
    import torch

    torch.set_num_threads(threads)
    backend = BACKENDS[key]
    layout = torch.contiguous_format if key in (OURS, "pytorch") else torch.channels_last
    network = networks.load(name, weights).train().to(memory_format=layout)
    run = torch.compile(network, backend=backend) if backend else network
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    rng = np.random.default_rng(0)
    images = torch.from_numpy(rng.standard_normal((batch, 3, side, side), np.float32))
    labels = torch.from_numpy(rng.integers(network.num_classes, size=batch))

    def step() -> tuple[np.ndarray, ...]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(run(images.contiguous(memory_format=layout)), labels)
        loss.backward()
        optimizer.step()
        return loss.detach().numpy(), network.get_classifier().weight.grad.numpy()

    return step


def contenders(name: str, options: Namespace) -> dict[str, Contender]:
    weights = networks.weights_file(name, options.work)
    return {key: partial(training_step, name, weights, key, options.batch, options.side) for key in BACKENDS}


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        default=DEFAULT_MODELS,
        metavar="MODEL",
        help=f"timm's ({', '.join(DEFAULT_MODELS)})",
    )
    add("--batch", type=count, default=16, help="images in each step (%(default)s)")
    add("--side", type=count, default=224, help="height and width of each image (%(default)s)")
    add("--no-memory", dest="memory", action="store_false", help="take only the times")
    add_comparison_options(parser, list(BACKENDS), seconds=0.5)
    parser.set_defaults(rounds=5, peer_tolerance=PEER_TOLERANCE)


def run(options: Namespace) -> Report:
    cases = {name: partial(contenders, name, options) for name in options.models}
    comparisons = compare_all(cases, options)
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
