"""Small work beside eager PyTorch: two compiled chains of narrow layers, and one tiny eager call."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.chains import CHAINS, Chain
from benchmarks.harness import OURS, compare_all
from benchmarks.options import add_comparison_options
from benchmarks.report import Report, report_comparisons
from benchmarks.worker import Call, Contender

# Tiny calls in each sample. The harness's own cost vanishes, and the milliseconds read as µs a call.
TINY_CALLS = 1000


def chain_with_stridewise(chain: Chain, gradients: bool, threads: int) -> Call:
    import stridewise as sw

    loss = partial(chain.loss, sw)
    step = partial(sw.compile(sw.value_and_grad(loss) if gradients else loss), *chain.arguments())

    def with_gradients() -> tuple[np.ndarray, ...]:
        value, grads = step()
        return value, *(array for layer in grads for array in layer)

    return with_gradients if gradients else step


def chain_with_pytorch(chain: Chain, gradients: bool, threads: int) -> Call:
    import torch
    import torch.nn.functional as F

    torch.set_num_threads(threads)
    library = SimpleNamespace(
        conv=F.conv2d, relu=F.relu, max_pool=F.max_pool2d, linear=F.linear, cross_entropy=F.cross_entropy
    )
    layers, images, labels = chain.arguments()
    layers = [[torch.tensor(array, requires_grad=gradients) for array in layer] for layer in layers]
    parameters = [tensor for layer in layers for tensor in layer]
    loss = partial(chain.loss, library, layers, torch.from_numpy(images), torch.from_numpy(labels))

    def with_gradients() -> tuple[np.ndarray, ...]:
        value = loss()
        return value.detach().numpy(), *(grad.numpy() for grad in torch.autograd.grad(value, parameters))

    return with_gradients if gradients else lambda: loss().numpy()


def chain_contenders(chain: Chain, gradients: bool) -> dict[str, Contender]:
    return {
        OURS: partial(chain_with_stridewise, chain, gradients),
        "pytorch": partial(chain_with_pytorch, chain, gradients),
    }


def tiny_calls(conv: Callable[[Any, Any], Any], adopt: Callable[[np.ndarray], Any]) -> Call:
    """Each library works on its own kind of array, since a conversion would rival the call."""
    rng = np.random.default_rng(0)
    x, w = (adopt(rng.standard_normal(shape, np.float32)) for shape in [(1, 4, 8, 8), (4, 4, 3, 3)])

    def call() -> np.ndarray:
        for _ in range(TINY_CALLS):
            y = conv(x, w)
        return np.asarray(y)

    return call


def tiny_with_stridewise(threads: int) -> Call:
    import stridewise as sw

    return tiny_calls(sw.conv, np.asarray)


def tiny_with_pytorch(threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    return tiny_calls(torch.nn.functional.conv2d, torch.from_numpy)


def add_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser, [OURS, "pytorch"], seconds=0.1)


def run(options: Namespace) -> Report:
    cases = {
        f"{name}, {work}": partial(chain_contenders, chain, work == "gradients")
        for name, chain in CHAINS.items()
        for work in ["forward", "gradients"]
    }
    cases[f"tiny conv, {TINY_CALLS} calls"] = lambda: {
        OURS: tiny_with_stridewise,
        "pytorch": tiny_with_pytorch,
    }
    return report_comparisons(compare_all(cases, options))
