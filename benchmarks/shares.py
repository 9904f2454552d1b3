"""One eager call beside PyTorch's, and beside the limit that binds it: the machine's arithmetic or memory."""

from argparse import Namespace
from dataclasses import dataclass
from statistics import median

from benchmarks.calls import ConvolutionCall, ResamplingCall
from benchmarks.harness import check_agreement
from benchmarks.worker import Worker

# A loss is a call under this ratio to PyTorch, however short.
LEAST_RATIO = 0.9


@dataclass(frozen=True)
class Job:
    family: str
    layout: str  # Where the channels lie: "first" or "last".
    call: ConvolutionCall | ResamplingCall


@dataclass(frozen=True)
class Outcome:
    """Each figure is a median over rounds."""

    family: str
    layout: str
    work: str
    seconds: float
    pytorch_seconds: float
    flop_rate: float  # The machine's limits beside this job, per second. 0 if the job has no arithmetic.
    byte_rate: float
    limit: str  # The one that binds.
    share: float
    ratio: float  # PyTorch's time over ours.

    @property
    def is_loss(self) -> bool:
        return self.ratio < LEAST_RATIO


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
        flop_rates.append(peak_arithmetic(call.dtype, threads, seconds / 4) if call.flops else 0)
        byte_rates.append(copy_rate(call.bytes, threads, seconds / 4))
    shares = {
        "arithmetic": median(rate and call.flops / rate / time for rate, time in zip(flop_rates, times)),
        "memory": median(call.bytes / rate / time for rate, time in zip(byte_rates, times)),
    }
    limit = max(shares, key=shares.get)
    ratio = median(theirs / time for theirs, time in zip(pytorch_times, times))
    medians = map(median, [times, pytorch_times, flop_rates, byte_rates])
    return Outcome(job.family, job.layout, call.work, *medians, limit, shares[limit], ratio)
