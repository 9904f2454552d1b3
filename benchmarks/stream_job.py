"""One contender's whole job, in a new process: `stream_job.py CONTENDER THREADS MODEL INPUTS RESULTS`.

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


def main(contender, threads, model, inputs, results):
    start = time.perf_counter()
    import numpy as np

    imported = time.perf_counter()
    stream = list(np.load(inputs, allow_pickle=True))
    start += time.perf_counter() - imported
    run = CONTENDERS[contender](model, int(threads))
    first = run(stream[0])
    times = {"first": time.perf_counter() - start}
    for sample in stream[1:]:
        last = run(sample)
    times["job"] = time.perf_counter() - start
    np.savez(results, first, last)
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
