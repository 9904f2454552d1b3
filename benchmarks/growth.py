"""How time and memory grow at ten times the batch, the image's area and the graph's depth.

Single convolutions follow, at ten times a stride, a length, or a dilation with its padding.
"""

import contextlib
import io
import re
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

from benchmarks.operations import Convolution, Variant
from benchmarks.report import Report
from benchmarks.rows import result_and_gradients
from benchmarks.worker import take_turn

CHANNELS = 32
USUAL = {"batch": 2, "width": 56, "depth": 16}
# The work of a transposed one grows with its window, and that of a dilated one not at all.
CONVOLUTIONS = {
    "transposed, stride": lambda n: Convolution((1, 256, 200), 1, 1024 * n, stride=256 * n, transposed=True),
    "transposed, length": lambda n: Convolution((1, 21, 16, 16 * n), 21, 64, stride=32, transposed=True),
    "dilated, dilation": lambda n: Convolution((1, 16, 32, 32), 16, 3, padding=2048 * n, dilation=2048 * n),
}


def training_step(batch: int, width: int, depth: int, seconds: float) -> dict[str, float]:
    """Of a training step through `depth` residual blocks."""
    import stridewise as sw

    def loss(weights: list, x: np.ndarray) -> np.ndarray:
        for depthwise, pointwise in weights:
            h = sw.silu(sw.group_norm(sw.conv(x, depthwise, padding=1, groups=CHANNELS), 4))
            x = x + sw.conv(h, pointwise)
        return (x * x).mean()

    rng = np.random.default_rng(0)
    shapes = (CHANNELS, 1, 3, 3), (CHANNELS, CHANNELS, 1, 1)
    weights = [[rng.standard_normal(shape, np.float32) / CHANNELS for shape in shapes] for _ in range(depth)]
    x = rng.standard_normal((batch, CHANNELS, USUAL["width"], width), np.float32)
    return measure(sw.value_and_grad(loss), (weights, x), seconds)


def convolution_and_gradients(convolution: Convolution, seconds: float) -> dict[str, float]:
    import stridewise as sw

    convolve = partial(getattr(sw, convolution.function_name), **convolution.arguments)
    x, w, dy = Variant(convolution, channels_last=False, gradients=True).arrays()
    return measure(partial(result_and_gradients, convolve), (dy, x, w), seconds)


def measure(
    function: Callable[..., object], arguments: tuple[object, ...], seconds: float
) -> dict[str, float]:
    import stridewise as sw

    plannings = []
    for _ in range(4):  # The first also compiles kernels.
        step, start = sw.compile(function), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            text = step.explain(*arguments)
        plannings.append(time.perf_counter() - start)
    return {
        "planning (ms)": median(plannings[1:]) * 1e3,
        "call (ms)": median(take_turn(lambda: step(*arguments), seconds)) * 1e3,
        "buffers (MB)": float(re.search(r"([\d.]+) MB of buffers", text)[1]),
    }


def row(name: str, figures: dict[str, float], usual: dict[str, float]) -> dict[str, str]:
    growth = {key: f" ({n / usual[key]:.1f}×)" if usual[key] else "" for key, n in figures.items()}
    return {"case": name} | {key: f"{n:.2f}{growth[key]}" for key, n in figures.items()}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to call each case (%(default)s)")


def run(options: Namespace) -> Report:
    import stridewise as sw

    sw.set_num_threads(options.threads)
    cases = {"usual": USUAL} | {f"10 times the {key}": USUAL | {key: 10 * n} for key, n in USUAL.items()}
    figures = {name: training_step(**sizes, seconds=options.seconds) for name, sizes in cases.items()}
    table = [row(name, case, figures["usual"]) for name, case in figures.items()]
    for name, at in CONVOLUTIONS.items():
        usual, larger = (convolution_and_gradients(at(n), options.seconds) for n in (1, 10))
        pair = {f"{name} as usual": usual, f"{name} 10 times": larger}
        table += [row(*case, usual) for case in pair.items()]
        figures |= pair
    return Report([table], {"usual": USUAL, "cases": figures})
