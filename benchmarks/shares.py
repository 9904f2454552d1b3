"""One eager call beside PyTorch's, and beside the limit that binds it: the machine's arithmetic or memory."""

from argparse import Namespace
from dataclasses import dataclass
from statistics import median

from benchmarks.calls import ConvolutionCall, ResamplingCall
from benchmarks.harness import check_agreement
from benchmarks.worker import Worker

# A cliff is a call under this share, unless it is so short that its fixed cost explains that.
LEAST_SHARE = 0.3
LEAST_SECONDS = 100e-6
# A loss is a call under this ratio to PyTorch, however short.
LEAST_RATIO = 0.9


@dataclass(frozen=True)
class Job:
    shape: str  # The operation's name.
    layout: str  # Where the channels lie: "first" or "last".
    call: ConvolutionCall | ResamplingCall


@dataclass(frozen=True)
class Outcome:
    """Each figure is a median over rounds."""

    shape: str
    layout: str
    work: str
    seconds: float
    pytorch_seconds: float
    flop_rate: float  # The machine's limits beside this job, per second.
    byte_rate: float
    limit: str  # The one that binds.
    share: float
    ratio: float  # PyTorch's time over ours.

    @property
    def is_cliff(self) -> bool:
        return self.seconds > LEAST_SECONDS and self.share < LEAST_SHARE


def measure(job: Job, ours: Worker, pytorch: Worker, options: Namespace) -> Outcome:
    """A machine's speed drifts within seconds, so each round times both sides and takes the limits anew."""
    from benchmarks.limits import copy_rate, peak_arithmetic

    call, threads, seconds = job.call, options.threads, options.seconds
    check_agreement(
        {ours.name: ours.load(call.with_stridewise), pytorch.name: pytorch.load(call.with_pytorch)}
    )
    times, pytorch_times, flop_rates, byte_rates = [], [], [], []
    for _ in range(options.rounds):
        pytorch_times.append(median(pytorch.take_turn(seconds)))
        times.append(median(ours.take_turn(seconds)))
        flop_rates.append(peak_arithmetic(call.dtype, threads, seconds / 4))
        byte_rates.append(copy_rate(call.bytes, threads, seconds / 4))
    shares = {
        "arithmetic": median(call.flops / rate / time for rate, time in zip(flop_rates, times)),
        "memory": median(call.bytes / rate / time for rate, time in zip(byte_rates, times)),
    }
    limit = max(shares, key=shares.get)
    ratio = median(theirs / time for theirs, time in zip(pytorch_times, times))
    medians = map(median, [times, pytorch_times, flop_rates, byte_rates])
    return Outcome(job.shape, job.layout, call.work, *medians, limit, shares[limit], ratio)
