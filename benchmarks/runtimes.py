"""The peers that run an ONNX graph, each set up to do its best."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.machine import installed_version
from benchmarks.worker import Result

Inputs = dict[str, np.ndarray]
Session = Callable[[Inputs], Sequence[np.ndarray]]
Function = Callable[..., Result]  # Takes the graph's inputs, in order.
Runtime = Callable[[bytes, int], Function]  # Takes a serialised graph and a thread count.


def result_of(outputs: Sequence[np.ndarray]) -> Result:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def onnxruntime_session(graph: bytes, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is on by default, and read as the library starts.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def open_onnxruntime(graph: bytes, threads: int) -> Session:
    return partial(onnxruntime_session(graph, threads).run, None)


def load_onnxruntime(graph: bytes, threads: int) -> Function:
    session = onnxruntime_session(graph, threads)
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: result_of(session.run(None, dict(zip(names, inputs))))


def check_openvino() -> None:
    """Before its import, which is enough to start its telemetry."""
    if installed_version("openvino-telemetry"):
        raise BenchmarkError(
            "OpenVINO is not run while its telemetry is installed: "
            "remove that with `pip uninstall openvino-telemetry`"
        )


def open_openvino(graph: bytes, threads: int, precision: str = "float32") -> Session:
    """It also takes its inputs as a tuple."""
    check_openvino()
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def load_openvino(graph: bytes, threads: int) -> Function:
    run = open_openvino(graph, threads)
    return lambda *inputs: result_of(run(inputs))


RUNTIMES: dict[str, Runtime] = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}
