"""EfficientNet-B0 on one OpenCL device beside tinygrad: steady calls, and a new process's first result.

tinygrad runs under its JIT, with batch norms already folded, and without its search for schedules (BEAM).
"""

import os
import pickle
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tqdm import trange

from benchmarks import BenchmarkError, networks
from benchmarks.harness import OURS, compare_all
from benchmarks.options import add_comparison_options, count
from benchmarks.report import Report, report_comparisons, span
from benchmarks.startup import run_program
from benchmarks.worker import Call, Contender, environment

MODEL, PEER = "efficientnet_b0", "tinygrad"
STRIDES = (1, 2, 2, 2, 1, 2, 1)  # Of each stage's first block.
# The convolutions that bn1, bn2 and bn3 follow: around the blocks, in most of them, and in the first.
LAYERS = ("stem", "head"), ("pw", "dw", "pwl"), ("dw", "pw")
NORM_EPS = 1e-5
CACHES = "STRIDEWISE_CACHE_DIR", "CACHEDB", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"

FIRST_RESULT = """\
import pickle
print(pickle.loads({contender!r})({threads})().argmax())
"""


def limit_threads(threads: int) -> None:
    """Those of PoCL, before it starts. Its releases know the setting by two names."""
    os.environ.update(POCL_MAX_PTHREAD_COUNT=str(threads), POCL_CPU_MAX_CU_COUNT=str(threads))


def with_stridewise(weights: Path, batch: int, threads: int) -> Call:
    limit_threads(threads)
    import stridewise as sw
    import stridewise.models

    model, x = stridewise.models.load(MODEL, weights, device="opencl"), networks.images(batch)
    return lambda: sw.to_numpy(model(sw.to_device(x, "opencl")))


def with_tinygrad(weights: Path, batch: int, device_name: str, threads: int) -> Call:
    limit_threads(threads)
    os.environ["DEV"] = "CL"
    from safetensors.numpy import load_file
    from tinygrad import Device, Tensor, TinyJit

    if (its_name := Device["CL"].device_name.strip()) != device_name:
        raise BenchmarkError(f"it took {its_name}, and Stridewise {device_name}: name that in PYOPENCL_CTX")
    tensors = {key: Tensor(array).realize() for key, array in folded(load_file(weights)).items()}
    network, x = TinyJit(lambda x: efficientnet(tensors, x).realize()), networks.images(batch)
    return lambda: network(Tensor(x).realize()).numpy()


def folded(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """timm's weights, with each batch norm moved into the convolution before it."""
    result = {key: array for key, array in arrays.items() if "bn" not in key}
    for key in [key for key in result if re.search(r"(^|\.\d\.)conv_\w+\.weight", key)]:
        block, name = re.fullmatch(r"(.*)conv_(\w+)\.weight", key).groups()
        order = next(names for names in LAYERS if f"{block}conv_{names[-1]}.weight" in arrays)
        mean, var, gain, bias = (
            arrays[f"{block}bn{order.index(name) + 1}.{role}"]
            for role in ("running_mean", "running_var", "weight", "bias")
        )
        scale = gain / np.sqrt(var + np.float32(NORM_EPS))
        result[key] = arrays[key] * scale[:, None, None, None]
        result[key.replace("weight", "bias")] = bias - mean * scale
    return result


def efficientnet(tensors: dict[str, Any], x: Any) -> Any:
    def conv(name: str, x: Any, stride: int = 1) -> Any:
        w, b = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        return x.conv2d(w, b, groups=x.shape[1] // w.shape[1], stride=stride, padding=w.shape[-1] // 2)

    x = conv("conv_stem", x, 2).silu()
    for block in sorted({key[: len("blocks.0.0")] for key in tensors if key.startswith("blocks")}):
        stage, index = map(int, block.split(".")[1:])
        y = conv(f"{block}.conv_pw", x).silu() if stage else x
        y = conv(f"{block}.conv_dw", y, 1 if index else STRIDES[stage]).silu()
        gate = conv(f"{block}.se.conv_reduce", y.mean((2, 3), keepdim=True)).silu()
        y = y * conv(f"{block}.se.conv_expand", gate).sigmoid()
        y = conv(f"{block}.conv_pwl" if stage else f"{block}.conv_pw", y)
        x = x + y if index else y
    features = conv("conv_head", x).silu().mean((2, 3))
    return features.linear(tensors["classifier.weight"].T, tensors["classifier.bias"])


def first_result(contender: Contender, threads: int) -> float:
    """Seconds, with empty caches: the library's own, pyopencl's, and those of PoCL and NVIDIA's driver."""
    variables = environment(threads)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    program = FIRST_RESULT.format(contender=pickle.dumps(contender), threads=threads)
    with TemporaryDirectory(prefix="stridewise-cache-") as folder:
        caches = {name: f"{folder}/{name}" for name in CACHES}
        return run_program(program, variables | caches)[0]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--batch", type=count, default=1, help="images in each call (%(default)s)")
    parser.add_argument("--starts", type=count, default=3, help="cold starts of each library (%(default)s)")
    add_comparison_options(parser, [OURS, PEER], seconds=0.5)


def run(options: Namespace) -> Report:
    from stridewise import DeviceError
    from stridewise.graph.devices import find

    try:
        device = find("opencl").properties.name
    except DeviceError as error:
        raise BenchmarkError(str(error)) from None
    weights = networks.weights_file(MODEL, options.work)
    contenders = {
        OURS: partial(with_stridewise, weights, options.batch),
        PEER: partial(with_tinygrad, weights, options.batch, device),
    }
    steady = report_comparisons(compare_all({f"{MODEL} on {device}": lambda: contenders}, options))
    starts: dict[str, list[float]] = {name: [] for name in options.contenders}
    for _ in trange(options.starts, unit="round", leave=False, disable=None):
        for name, seconds in starts.items():
            seconds.append(first_result(contenders[name], options.threads))
    table = [
        {"first result, empty caches": name, "median (s)": f"{median(times):.2f}", "by round": span(times, 2)}
        for name, times in starts.items()
    ]
    return Report([*steady.tables, table], steady.data | {"device": device, "first_result_seconds": starts})
