"""The real nvidia-cudnn-frontend, as far as it goes with no cuDNN.

It takes the tensors and the operation, and validates them. Each later call is checked against the real
method's signature, and `execute` computes with NumPy from what the frontend has recorded.
"""

import ctypes
import inspect
from ctypes import POINTER, c_size_t, c_void_p

import ml_dtypes
import numpy as np

from stridewise.primitives.contraction import Conv, ConvGradInput, ConvGradWeight
from stridewise.primitives.geometry import Window

from .machine import callback

WORKSPACE_BYTES = 1000
STEPS = ["build_operation_graph", "create_execution_plans", "deselect_numeric_notes"]
STEPS += ["deselect_behavior_notes", "deselect_workspace_greater_than", "check_support", "build_plans"]
STEPS += ["get_workspace_size"]
TYPES = {"FLOAT": np.float32, "HALF": np.float16, "BFLOAT16": ml_dtypes.bfloat16}
# For each operation: ours, its inputs in our order, and the ports of x and w.
OPERATIONS = {
    "CONV_FPROP": (Conv, ("image", "weight"), "image", "weight"),
    "CONV_DGRAD": (ConvGradInput, ("loss", "filter"), "DX", "filter"),
    "CONV_WGRAD": (ConvGradWeight, ("loss", "image"), "image", "DW"),
}

graphs = []  # Those that were built.
declined = set()  # Names among the operations and the types.


def install(machine):
    import cudnn

    streams, real = {}, cudnn.pygraph

    def put(place, value):
        place[0] = value

    backend = {
        "cudnnGetVersion": ctypes.CFUNCTYPE(c_size_t)(lambda: 91500),
        "cudnnGetLastErrorString": callback({}, c_void_p, c_size_t)(
            lambda text, _: ctypes.memset(text, 0, 1)
        ),
        "cudnnCreate": callback({}, POINTER(c_void_p))(
            lambda handle: put(handle, machine.new(machine.thread.contexts[-1] - 1))
        ),
        "cudnnSetStream": callback({}, c_void_p, c_void_p)(streams.__setitem__),
        "cudnnGetStream": callback({}, c_void_p, POINTER(c_void_p))(
            lambda key, to: put(to, streams.get(key))
        ),
    }
    cudnn._pybind_module._set_dlhandle_cudnn(machine.library("libcudnn.so.9", backend)._handle)

    class Graph:
        def __init__(self, **options):
            self.real, self.calls = real(**options), {}

        def __getattr__(self, name):
            method = getattr(self.real, name)
            if name not in STEPS:
                return method

            def step(*arguments, **options):
                self.calls[name] = inspect.signature(method).bind(*arguments, **options).args
                earlier = STEPS[: STEPS.index(name) + 1]
                assert list(self.calls) == [x for x in earlier if x in self.calls or "behavior" not in x]
                (node,) = self.real.nodes
                names = {node.node_type.name, *(x.data_type.name for x in node.inputs.values())}
                if name == "check_support" and names & declined:
                    raise cudnn.cudnnGraphNotSupportedError("no engine")
                if name == "get_workspace_size":
                    graphs.append(self)
                    return WORKSPACE_BYTES

            return step

        def execute(self, *arguments, **options):
            given = inspect.signature(self.real.execute).bind(*arguments, **options).arguments
            addresses, workspace = self.real._native_var_pack(given["tensor_dict"], given["workspace"])
            handle = getattr(given["handle"], "backend_handle", given["handle"])
            gpu, (node,) = machine.handles[handle], self.real.nodes
            assert machine.thread.contexts[-1] - 1 == gpu
            assert {(machine.gpu_of(at), at % 16) for at in (*addresses.values(), workspace)} == {(gpu, 0)}
            machine.enqueue(gpu, streams.get(handle), lambda: _compute(node, addresses, workspace))

    cudnn.pygraph = Graph


def _compute(node, addresses, workspace):
    def array(tensor):
        dtype = np.dtype(TYPES[tensor.data_type.name])
        assert len(tensor.dim) in (4, 5)
        assert not tensor.is_virtual
        assert dtype == np.float32 or tensor.stride[1] == 1, "tensor cores take channels last"
        memory = (ctypes.c_char * int(np.prod(tensor.dim) * dtype.itemsize)).from_address(
            addresses[tensor.uid]
        )
        return np.ndarray(tensor.dim, dtype, memory, 0, [dtype.itemsize * stride for stride in tensor.stride])

    arrays = {port: array(tensor) for port, tensor in (node.inputs | node.outputs).items()}
    (result,), (kind, inputs, *ports) = node.outputs, OPERATIONS[node.node_type.name]
    x, w = (arrays[port].shape for port in ports)
    settings = (node.params[name] for name in ("stride", "dilation", "pre_padding", "post_padding"))
    conv = kind(tuple(map(Window, x[2:], w[2:], *settings)), groups=x[1] // w[1])
    ctypes.memset(workspace, 0, WORKSPACE_BYTES)
    with np.errstate(all="ignore"):
        arrays[result][...] = conv.reference(*(arrays[port].astype(np.float32) for port in inputs))
