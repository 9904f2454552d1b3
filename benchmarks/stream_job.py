"""One contender's whole job, in a new process: `stream_job CONTENDER THREADS MODEL INPUTS RESULTS`.

It prints the seconds to its first and last result. Those count from before NumPy's import, and leave out
only the reading of the inputs.
"""

import json
import os
import sys
import time


def stridewise(path, threads):
    import stridewise.onnx

    session = stridewise.onnx.load(path)
    return lambda inputs: session.run(None, inputs)[0]


def onnxruntime(path, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def openvino(path, threads):
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "CACHE_DIR": os.path.join(os.environ["STRIDEWISE_CACHE_DIR"], "openvino"),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True)[0]


CONTENDERS = {load.__name__: load for load in (stridewise, onnxruntime, openvino)}


def time_stream(load, inputs, keep):
    """`load()` gives the call for one input, and `keep` is handed each result."""
    start = time.perf_counter()
    import numpy as np

    imported = time.perf_counter()
    stream = list(np.load(inputs, allow_pickle=True))
    start += time.perf_counter() - imported
    run, times = load(), {}
    for sample in stream:
        keep(run(sample))
        times.setdefault("first", time.perf_counter() - start)
    print(json.dumps(times | {"job": time.perf_counter() - start}))


def main(contender, threads, model, inputs, results):
    ends = []

    def keep_first_and_last(result):
        ends[1:] = [result]

    time_stream(lambda: CONTENDERS[contender](model, int(threads)), inputs, keep_first_and_last)
    import numpy as np

    np.savez(results, *ends)


if __name__ == "__main__":
    main(*sys.argv[1:])
