"""Eager `stft`, `istft` and `ctc_loss` beside PyTorch's, forward alone and with gradients."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import OURS, compare_all
from benchmarks.options import add_comparison_options
from benchmarks.report import Report, report_comparisons
from benchmarks.rows import pytorch_call, result_and_gradients
from benchmarks.worker import Call, Contender

# Over hundreds of steps, PyTorch's float32 CTC gradient drifts from its own float64 one by more than the
# harness allows. So that one is the reference, and ours is held to it.
EXACT = "pytorch float64"
PEER_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Transform:
    """With a Hann window. A spectrum lies in memory as both libraries' `stft` leave it."""

    batch: int
    samples: int
    n_fft: int
    hop: int
    is_inverse: bool

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """x and dy, the same in every process."""
        rng, frames = np.random.default_rng(0), self.samples // self.hop + 1
        signal = rng.standard_normal((self.batch, self.samples), np.float32)
        spectrum = rng.standard_normal((self.batch, frames, self.n_fft // 2 + 1, 2), np.float32).swapaxes(
            1, 2
        )
        return (spectrum, signal) if self.is_inverse else (signal, spectrum)

    def options(self, convert: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        window = convert(np.hanning(self.n_fft + 1)[:-1].astype(np.float32))
        length = {"length": self.samples} if self.is_inverse else {}
        return {"n_fft": self.n_fft, "hop_length": self.hop, "window": window, **length}

    def ours(self, sw: Any) -> Callable[..., Any]:
        return partial(sw.istft if self.is_inverse else sw.stft, **self.options(np.asarray))

    def theirs(self, torch: Any) -> Callable[..., Any]:
        options = self.options(torch.from_numpy)
        if self.is_inverse:
            return lambda x: torch.istft(torch.view_as_complex(x), **options)
        return lambda x: torch.view_as_real(torch.stft(x, return_complex=True, **options))


@dataclass(frozen=True)
class Ctc:
    """After a log-softmax, which PyTorch's gradient presumes. Lengths run from half the longest up."""

    steps: int
    batch: int
    classes: int
    labels: int

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        logits = np.random.default_rng(0).standard_normal((self.steps, self.batch, self.classes), np.float32)
        return logits, np.ones((), np.float32)

    def targets_and_lengths(self) -> list[np.ndarray]:
        targets = np.random.default_rng(1).integers(1, self.classes, (self.batch, self.labels))
        return [targets, *(np.linspace(n, n // 2, self.batch).astype(int) for n in (self.steps, self.labels))]

    def ours(self, sw: Any) -> Callable[..., Any]:
        others = self.targets_and_lengths()
        return lambda logits: sw.ctc_loss(sw.log_softmax(logits), *others)

    def theirs(self, torch: Any) -> Callable[..., Any]:
        others = list(map(torch.from_numpy, self.targets_and_lengths()))
        return lambda logits: torch.nn.functional.ctc_loss(logits.log_softmax(2), *others)


FRAMINGS = {
    "1 s of speech, 400 by 160": (1, 16_000, 400, 160),
    "16 × 4 s of speech, 400 by 160": (16, 64_000, 400, 160),
    "16 × 4 s of speech, 512 by 128": (16, 64_000, 512, 128),
    "16 vocoder clips, 1024 by 256": (16, 8192, 1024, 256),
    "4 × 5 s of music, 2048 by 512": (4, 220_500, 2048, 512),
    "2 × 10 s of music, 4096 by 1024": (2, 441_000, 4096, 1024),
    "a vocoder's head, 20 by 5": (1, 60_000, 20, 5),
}
CASES: dict[str, Transform | Ctc] = {
    **{f"stft: {name}": Transform(*sizes, is_inverse=False) for name, sizes in FRAMINGS.items()},
    **{f"istft: {name}": Transform(*sizes, is_inverse=True) for name, sizes in FRAMINGS.items()},
    "ctc_loss: 1 sentence in characters": Ctc(500, 1, 29, 100),
    "ctc_loss: 32 sentences in characters": Ctc(500, 32, 29, 100),
    "ctc_loss: 16 sentences in 1024 word pieces": Ctc(250, 16, 1024, 40),
    "ctc_loss: 64 printed words": Ctc(32, 64, 37, 10),
}


def with_stridewise(case: Transform | Ctc, gradients: bool, threads: int) -> Call:
    import stridewise as sw

    function, (x, dy) = case.ours(sw), case.arrays()
    return partial(result_and_gradients, function, dy, x) if gradients else partial(function, x)


def with_pytorch(dtype: type, case: Transform | Ctc, gradients: bool, threads: int) -> Call:
    import torch

    x, dy = (array.astype(dtype) for array in case.arrays())
    return pytorch_call(case.theirs(torch), [x], dy if gradients else None, threads)


def contenders(case: Transform | Ctc, gradients: bool) -> dict[str, Contender]:
    makers = {OURS: with_stridewise}
    if isinstance(case, Ctc):
        makers[EXACT] = partial(with_pytorch, np.float64)
    makers["pytorch"] = partial(with_pytorch, np.float32)
    return {name: partial(make, case, gradients) for name, make in makers.items()}


def add_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser, [OURS, "pytorch", EXACT], seconds=0.1)
    parser.set_defaults(rounds=7, peer_tolerance=PEER_TOLERANCE)


def run(options: Namespace) -> Report:
    cases = {
        f"{name}, {work}": partial(contenders, case, work == "gradients")
        for name, case in CASES.items()
        for work in ("forward", "gradients")
    }
    return report_comparisons(compare_all(cases, options))
