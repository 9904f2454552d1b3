"""How time and memory grow at ten times the batch, the image's area and the graph's depth."""

import contextlib
import io
import re
import time
from argparse import ArgumentParser, Namespace
from statistics import median

import numpy as np

from benchmarks.report import Report
from benchmarks.worker import take_turn

CHANNELS = 32
USUAL = {"batch": 2, "width": 56, "depth": 16}


def measure(batch: int, width: int, depth: int, seconds: float) -> dict[str, float]:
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
    plannings = []
    for _ in range(4):  # The first also compiles kernels.
        step, start = sw.compile(sw.value_and_grad(loss)), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            text = step.explain(weights, x)
        plannings.append(time.perf_counter() - start)
    return {
        "planning (ms)": median(plannings[1:]) * 1e3,
        "call (ms)": median(take_turn(lambda: step(weights, x), seconds)) * 1e3,
        "buffers (MB)": float(re.search(r"([\d.]+) MB of buffers", text)[1]),
    }


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to call each case (%(default)s)")


def run(options: Namespace) -> Report:
    import stridewise as sw

    sw.set_num_threads(options.threads)
    cases = {"usual": USUAL} | {f"10 times the {key}": USUAL | {key: 10 * n} for key, n in USUAL.items()}
    figures = {name: measure(**sizes, seconds=options.seconds) for name, sizes in cases.items()}
    table = [
        {"case": name} | {key: f"{n:.1f} ({n / figures['usual'][key]:.1f}×)" for key, n in row.items()}
        for name, row in figures.items()
    ]
    return Report([table], {"usual": USUAL, "cases": figures})
