"""The host's time for warm calls on CUDA, against a driver that does nothing. It needs no GPU.

The driver is a few lines of C under the real cuda-bindings, so this needs a C compiler. The arrays are
torch's tensors, from its allocator for the CPU. A real driver adds its own time for each launch, and cuDNN is
left out.
"""

import ctypes
import os
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from benchmarks import BenchmarkError, gpu_contenders, networks
from benchmarks.options import add_filter_option, chosen, count
from benchmarks.report import Report

MODEL = "mobilenetv2_100"
# Addresses take a few calls to settle, and the graph is recorded then.
WARM_UP_CALLS = 12

DRIVER = r"""
#include <string.h>
long kernels, graphs;
static int nothing(void) { return 0; }
static int kernel(void) { return kernels++, 0; }
static int graph(void) { return graphs++, 0; }
static int handle(void **result) { return *result = &kernels, 0; }
static int version(int *result) { return *result = 99000, 0; }
static int not_capturing(void *stream, int *status) { return *status = 0; }
int cuGetProcAddress_v2(const char *name, void **function, int wanted, long flags, void *status) {
  *function = !strcmp(name, "cuLaunchKernel") ? (void *)kernel
    : !strcmp(name, "cuGraphLaunch") ? (void *)graph
    : !strcmp(name, "cuDriverGetVersion") ? (void *)version
    : !strcmp(name, "cuStreamIsCapturing") ? (void *)not_capturing
    : !strcmp(name, "cuCtxGetCurrent") || !strcmp(name, "cuDevicePrimaryCtxRetain") ? (void *)handle
    : (void *)nothing;
  return 0;
}
"""


def install(folder: Path) -> Callable[[], tuple[int, int]]:
    """From now on every tensor passes for one on an H100. Gives a count of kernels and graphs launched."""
    path = folder / "libcuda.so.1"
    command = [
        os.environ.get("CC", "cc"),
        "-x",
        "c",
        "-",
        "-O2",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{path.name}",
    ]
    try:
        subprocess.run([*command, "-o", path], input=DRIVER, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"the driver does not compile ({error}): install a C compiler") from None
    driver = ctypes.CDLL(str(path))

    import torch

    from stridewise.backends.gpu.drivers.streams import StreamDriver

    card = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
    torch.cuda.get_device_properties = lambda _: card
    torch.Tensor.is_cuda = torch._C.TensorBase.is_cpu
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: -1, lambda _: 0
    torch._C._dynamo.guards._empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cpu
    torch._foreach_copy_ = lambda targets, sources: None
    StreamDriver._binaries = lambda _, sources: [b"\0"] * len(sources)
    sys.modules["cudnn"] = None
    # Like torch's allocator for a GPU, malloc must keep what is freed (M_TRIM_THRESHOLD), and cut no small
    # array out of a large one (M_MMAP_THRESHOLD).
    for setting in [(-1, -1), (-3, 20 << 20)]:
        ctypes.CDLL(None).mallopt(*setting)
    return lambda: tuple(ctypes.c_long.in_dll(driver, name).value for name in ("kernels", "graphs"))


def eager(name: str, shapes: list[tuple[int, ...]], _: int, **options: Any) -> Callable[[], Any]:
    """The first array is channels-last, for which a convolution packs its weights."""
    import torch

    import stridewise as sw

    x = torch.empty(shapes[0], memory_format=torch.channels_last)
    return partial(getattr(sw, name), x, *map(torch.empty, shapes[1:]), **options)


def training_step(batch: int) -> Callable[[], Any]:
    """That of the `gpu` suite: each call takes the weights and statistics that the last one made."""
    return gpu_contenders.our_step(MODEL, "random", batch, "cpu", tune=False)


def through_torch_compile(batch: int) -> Callable[[], Any]:
    """Forward and backward, with the time of TorchDynamo's guards and of autograd."""
    import torch

    network, images = networks.create(MODEL).train(), torch.empty(batch, *networks.IMAGE_SHAPE)
    compiled, dy = torch.compile(network, backend="stridewise"), torch.empty(batch, network.num_classes)
    parameters = list(network.parameters())
    return lambda: torch.autograd.grad(compiled(images), parameters, dy)


X = (8, 144, 56, 56)
CASES = {
    "eager relu": partial(eager, "relu", [X]),
    "eager depthwise convolution": partial(eager, "conv", [X, (144, 1, 3, 3)], padding=1, groups=144),
    "eager dense convolution": partial(eager, "conv", [X, (32, 144, 3, 3), (32,)], activation="relu"),
    "training step": training_step,
    "torch.compile, forward and backward": through_torch_compile,
}


def measure(
    call: Callable[[], Any], counts: Callable[[], tuple[int, int]], seconds: float
) -> dict[str, float]:
    """The first call launches every step by itself."""
    before = counts()
    call()
    launches = counts()[0] - before[0]
    for _ in range(WARM_UP_CALLS):
        call()
    times, before, deadline = [], counts(), time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    kernels, graphs = ((late - early) / len(times) for early, late in zip(before, counts()))
    return {
        "least (µs)": 1e6 * min(times),
        "median (µs)": 1e6 * median(times),
        "mean (µs)": 1e6 * sum(times) / len(times),
        "launches, first call": launches,
        "launches, warm call": kernels,
        "graphs, warm call": graphs,
    }


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--batch", type=count, default=64, help=f"images in each step of {MODEL} (%(default)s)")
    add("--seconds", type=float, default=1.0, help="for which each case is timed (%(default)s)")
    add_filter_option(parser)
    parser.set_defaults(rounds=None, threads=1)


def run(options: Namespace) -> Report:
    names, counts = chosen(CASES, options.filter), install(options.work)
    figures = {name: measure(CASES[name](options.batch), counts, options.seconds) for name in names}
    table = [{"case": name} | {key: f"{n:,.1f}" for key, n in row.items()} for name, row in figures.items()]
    return Report([table], {"figures": figures})
