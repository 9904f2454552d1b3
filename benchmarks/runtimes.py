"""The peers that run an ONNX graph, each set up to do its best."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.machine import installed_version
from benchmarks.worker import Result

Function = Callable[..., Result]  # Takes the graph's inputs, in order.
Runtime = Callable[[bytes, int], Function]  # Takes a serialised graph and a thread count.


def result_of(outputs: Sequence[np.ndarray]) -> Result:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def load_onnxruntime(graph: bytes, threads: int) -> Function:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is on by default, and read as the library starts.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: result_of(session.run(None, dict(zip(names, inputs))))


def check_openvino() -> None:
    """Before its import, which is enough to start its telemetry."""
    if installed_version("openvino-telemetry"):
        raise BenchmarkError(
            "OpenVINO is not run while its telemetry is installed: "
            "remove that with `pip uninstall openvino-telemetry`"
        )


def load_openvino(graph: bytes, threads: int) -> Function:
    check_openvino()
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16 where the processor has that.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
    return lambda *inputs: result_of(request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())


RUNTIMES: dict[str, Runtime] = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}
