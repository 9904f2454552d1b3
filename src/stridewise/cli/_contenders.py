"""The libraries that `stridewise bench` compares. Each is imported in a process of its own."""

import functools
import os
import signal
import time
from collections.abc import Callable, Sequence
from importlib import import_module

import numpy as np

import stridewise as sw
from stridewise import onnx

Inputs = dict[str, np.ndarray]
Call = Callable[[], Sequence[np.ndarray]]

# Untimed, before each turn: the last contender's threads stop spinning, and this one's wake.
_WARM_UP_SECONDS = 0.05


def _stridewise(path: str, inputs: Inputs, threads: int, precision: str) -> Call:
    sw.set_num_threads(threads)
    return functools.partial(onnx.load(path, precision=precision).run, None, inputs)


def _onnxruntime(path: str, inputs: Inputs, threads: int, precision: str) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is on by default, and read as the library starts.
    onnxruntime = import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4  # It raises what matters.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, inputs)


def _openvino(path: str, inputs: Inputs, threads: int, precision: str) -> Call:
    core = import_module("openvino").Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in inputs.items()})  # It plans best for fixed shapes.
    settings = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


LOADERS = {"stridewise": _stridewise, "onnxruntime": _onnxruntime, "openvino": _openvino}

_call: Call  # This process's contender.


def start(name: str, path: str, inputs: Inputs, threads: int, precision: str) -> list[np.ndarray]:
    """Makes this process that contender, and returns its outputs."""
    global _call
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command to answer.
    try:
        _call = LOADERS[name](path, inputs, threads, precision)
        return list(map(np.array, _call()))
    except Exception as error:  # A peer's own classes would import it into the command's process.
        raise ValueError(" ".join(str(error).split()) or type(error).__name__) from None


def take_turn(seconds: float) -> list[float]:
    """The time of each call in a turn of about that length."""
    _timed_calls(_WARM_UP_SECONDS)
    return _timed_calls(seconds)


def _timed_calls(seconds: float) -> list[float]:
    marks = [time.perf_counter()]
    while len(marks) == 1 or marks[-1] - marks[0] < seconds:
        _call()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()
