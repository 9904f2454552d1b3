"""How near one eager call comes to the limit that binds it: the machine's arithmetic, or its memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from statistics import median

import numpy as np

from benchmarks.operations import Convolution, Variant
from benchmarks.worker import take_turn

WORKS = ["forward", "input gradient", "weight gradient"]

# A cliff is a call under this share, unless it is so short that its fixed cost explains that.
LEAST_SHARE = 0.3
LEAST_SECONDS = 100e-6


@dataclass(frozen=True)
class Job:
    shape: str  # The convolution's name.
    layout: str  # Where the channels lie: "first" or "last".
    work: str  # One of WORKS.
    convolution: Convolution
    dtype: np.dtype

    @property
    def flops(self) -> int:
        """Of the plain formula, in which each weight meets each pixel of the strided side once."""
        convolution = self.convolution
        batch, _, *lengths = convolution.x_shape if convolution.transposed else convolution.y_shape
        return 2 * batch * math.prod(lengths) * math.prod(convolution.w_shape)

    @property
    def bytes(self) -> int:
        convolution = self.convolution
        shapes = [convolution.x_shape, convolution.w_shape, convolution.y_shape]
        return sum(map(math.prod, shapes)) * self.dtype.itemsize

    def call(self) -> Callable[[], np.ndarray]:
        import stridewise as sw

        x, w, dy = arrays(Variant(self.convolution, self.layout == "last", gradients=False), self.dtype)
        if self.convolution.transposed:
            calls = [(sw.conv_transpose, x, w), (sw.conv, dy, w), (sw.conv_grad_weight, x, dy, w.shape)]
        else:
            calls = [
                (sw.conv, x, w),
                (sw.conv_grad_input, dy, w, x.shape),
                (sw.conv_grad_weight, dy, x, w.shape),
            ]
        return partial(*calls[WORKS.index(self.work)], **self.convolution.arguments)


@lru_cache(maxsize=1)  # The jobs that share arrays follow each other.
def arrays(variant: Variant, dtype: np.dtype) -> list[np.ndarray]:
    return [array.astype(dtype) for array in variant.arrays()]


@dataclass(frozen=True)
class Outcome:
    """Each figure is a median over rounds."""

    shape: str
    layout: str
    work: str
    seconds: float
    flop_rate: float  # The machine's limits beside this job, per second.
    byte_rate: float
    limit: str  # The one that binds.
    share: float

    @property
    def is_cliff(self) -> bool:
        return self.seconds > LEAST_SECONDS and self.share < LEAST_SHARE


def measure(job: Job, threads: int, rounds: int, seconds: float) -> Outcome:
    """A machine's speed drifts within seconds, so each round takes the limits anew, right after the job."""
    from benchmarks.limits import copy_rate, peak_arithmetic

    call = job.call()
    call()  # It may compile.
    times, flop_rates, byte_rates = [], [], []
    for _ in range(rounds):
        times.append(median(take_turn(call, seconds)))
        flop_rates.append(peak_arithmetic(job.dtype, threads, seconds / 4))
        byte_rates.append(copy_rate(job.bytes, threads, seconds / 4))
    shares = {
        "arithmetic": median(job.flops / rate / time for rate, time in zip(flop_rates, times)),
        "memory": median(job.bytes / rate / time for rate, time in zip(byte_rates, times)),
    }
    limit = max(shares, key=shares.get)
    medians = map(median, [times, flop_rates, byte_rates])
    return Outcome(job.shape, job.layout, job.work, *medians, limit, shares[limit])
