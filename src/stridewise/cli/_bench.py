"""`stridewise bench`: an ONNX model's time here, and in the peers that are installed."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import median

import numpy as np

import stridewise as sw
from stridewise import onnx
from stridewise.cli import _contenders
from stridewise.cli._onnx import NamedShape, describe, random_inputs
from stridewise.cli._terminal import count, printable, report
from stridewise.frontend import table

_OURS = "stridewise"
_TURN_SECONDS = 0.2
# How far outputs may differ, as a share of their largest value, by the bytes in an element.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2


def run(path: str, precision: str, shapes: Sequence[NamedShape], rounds: int) -> int:
    session = onnx.load(path)
    inputs, threads = random_inputs(session, shapes), sw.get_num_threads()
    # Where each layer rounds coarsely, libraries drift apart by an amount that depends on the model.
    is_quantized = any(dtype.name.endswith("int8") for dtype in session._weights.dtypes)
    is_bounded = precision == "float32" and not is_quantized
    print(printable(f"{path}, {describe(inputs)}, on {count(threads, 'thread')}"), flush=True)
    with ExitStack() as stack:
        processes, outputs = {}, {}
        for name in [_OURS, *_installed_peers()]:
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            try:
                outputs[name] = process.submit(
                    _contenders.start, name, path, inputs, threads, precision
                ).result()
                processes[name] = process
            except (ValueError, BrokenProcessPool) as error:
                if name == _OURS:
                    raise ValueError(str(error)) from None
                report(f"{name} cannot run the model, and is left out: {error}", "warning")
        differences = {name: _difference(name, outputs[_OURS], outputs[name], is_bounded) for name in outputs}
        times: dict[str, list[float]] = {name: [] for name in processes}
        for _ in range(rounds):  # In turns, so that a busy spell of the machine costs them all alike.
            for name, process in processes.items():
                times[name] += process.submit(_contenders.take_turn, _TURN_SECONDS).result()

    medians = {name: median(seconds) for name, seconds in times.items()}
    rows = [
        (name, f"{seconds * 1e3:.3f}", f"{seconds / medians[_OURS]:.2f}", f"{differences[name]:.0e}")
        for name, seconds in medians.items()
    ]
    print(f"\n{table(('library', 'median ms', 'time / ours', 'difference'), rows, '<>>>')}")
    return 0


def _installed_peers() -> list[str]:
    peers = [name for name in _contenders.LOADERS if name != _OURS and find_spec(name)]
    if not peers:
        report("no peer is installed: pip install onnxruntime or openvino to compare with one", "warning")
    if "openvino" in peers and find_spec("openvino_telemetry"):  # Importing OpenVINO would start it.
        report("openvino is left out until you pip uninstall openvino-telemetry", "warning")
        peers.remove("openvino")
    return peers


def _difference(
    peer: str, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], is_bounded: bool
) -> float:
    """The largest difference in any output, as a share of its largest value. Past its bound it raises."""
    if (shapes := [y.shape for y in ours]) != [y.shape for y in theirs]:
        raise ValueError(f"{peer}'s outputs have shapes {[y.shape for y in theirs]}, and ours {shapes}")
    shares = [0.0]
    for position, (y, other) in enumerate(zip(ours, theirs)):
        a, b = y.astype(np.float64), other.astype(np.float64)
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        largest = float(abs(b[np.isfinite(b)]).max(initial=0)) or 1
        shares.append(float(abs(a[differs] - b[differs]).max(initial=0)) / largest)
        if is_bounded and not shares[-1] <= (limit := _HALF_TOLERANCE if y.itemsize == 2 else _TOLERANCE):
            raise ValueError(
                f"{peer}'s output {position} differs from ours by {shares[-1]:.1e} of its largest value, "
                f"and the limit is {limit:.0e}: nothing was timed"
            )
    return max(shares)
