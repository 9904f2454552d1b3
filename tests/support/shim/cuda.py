"""A libcuda for the real cuda-bindings to load. Prototypes and codes are those of cuda.h."""

import functools
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

from stridewise.backends.gpu.drivers import nvrtc

from .machine import GPUS, MEMORY_BYTES, Kernel, Refusal, callback

CODES = {"invalid value": 1, "no context": 201, "not found": 500, "not ready": 600, "launch failed": 719}
CODES |= {"capture unsupported": 900, "capture invalidated": 901}
NEW = POINTER(c_void_p)
call = functools.partial(callback, CODES)


def install(machine):
    def gpu():
        if not machine.thread.contexts:
            raise Refusal("no context")
        return machine.thread.contexts[-1] - 1

    def put(place, value):
        place[0] = value

    def launch(kernel, x, y, z, width, height, depth, shared, stream, parameters, extra):
        assert (shared, extra) == (0, None)
        machine.launch(gpu(), stream, kernel, (x, y, z), (width, height, depth), parameters)

    functions = {
        "cuInit": call(c_uint)(lambda flags: None),
        "cuDriverGetVersion": call(POINTER(c_int))(lambda version: put(version, 1000 * nvrtc.version()[0])),
        "cuDeviceGet": call(POINTER(c_int), c_int)(put),
        "cuDevicePrimaryCtxRetain": call(NEW, c_int)(lambda context, device: put(context, device + 1)),
        "cuCtxPushCurrent": call(c_void_p)(lambda context: machine.thread.contexts.append(context)),
        "cuCtxPopCurrent": call(NEW)(lambda context: put(context, machine.thread.contexts.pop())),
        "cuCtxGetCurrent": call(NEW)(lambda context: put(context, [None, *machine.thread.contexts][-1])),
        "cuCtxGetDevice": call(POINTER(c_int))(lambda device: put(device, gpu())),
        "cuDeviceGetCount": call(POINTER(c_int))(lambda count: put(count, GPUS)),
        "cuDeviceTotalMem": call(POINTER(c_size_t), c_int)(lambda size, device: put(size, MEMORY_BYTES)),
        "cuCtxSynchronize": call()(lambda: machine.wait_for_all(gpu())),
        "cuModuleLoadData": call(NEW, c_char_p)(lambda module, code: put(module, machine.new(code.decode()))),
        "cuModuleGetFunction": call(NEW, c_void_p, c_char_p)(
            lambda kernel, module, name: put(
                kernel, machine.new(Kernel.of(machine.handles[module], name.decode(), gpu()))
            )
        ),
        "cuLaunchKernel": call(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)(launch),
        "cuMemcpyAsync": call(c_uint64, c_uint64, c_size_t, c_void_p)(
            lambda target, source, nbytes, stream: machine.copy(gpu(), stream, target, source, nbytes)
        ),
        "cuStreamSynchronize": call(c_void_p)(lambda stream: machine.wait(gpu(), stream)),
        "cuEventCreate": call(NEW, c_uint)(lambda event, flags: put(event, machine.new([]))),
        "cuEventRecord": call(c_void_p, c_void_p)(lambda event, stream: machine.record(gpu(), stream, event)),
        "cuEventElapsedTime": call(POINTER(c_float), c_void_p, c_void_p)(
            lambda time, first, last: put(time, machine.milliseconds(first, last))
        ),
        "cuEventDestroy": call(c_void_p)(machine.handles.pop),
        "cuStreamCreate": call(NEW, c_uint)(lambda stream, flags: put(stream, machine.new_stream(flags))),
        "cuStreamIsCapturing": call(c_void_p, POINTER(c_int))(
            lambda stream, status: put(status, machine.capture_status(gpu(), stream))
        ),
        "cuStreamBeginCapture": call(c_void_p, c_int)(lambda *given: machine.begin_capture(gpu(), *given)),
        "cuStreamEndCapture": call(c_void_p, NEW)(
            lambda stream, graph: put(graph, machine.end_capture(gpu(), stream))
        ),
        "cuGraphInstantiateWithFlags": call(NEW, c_void_p, c_uint64)(
            lambda made, *given: put(made, machine.instantiate(*given))
        ),
        "cuGraphLaunch": call(c_void_p, c_void_p)(lambda graph, on: machine.launch_graph(gpu(), on, graph)),
        "cuGraphDestroy": call(c_void_p)(machine.destroy_graph),
        "cuGraphExecDestroy": call(c_void_p)(machine.destroy_executable),
    }
    addresses = {name.encode(): machine.address_of(function) for name, function in functions.items()}
    find = call(c_char_p, NEW, c_int, c_uint64, c_void_p)(lambda name, to, *_: put(to, addresses.get(name)))

    def compile(text, target):
        """A kernel's text is its binary. The version keeps those apart from real ones in a disk cache."""
        return nvrtc.Output(text.encode() + b"\0", "")

    major, _ = nvrtc.version()
    nvrtc.compile, nvrtc.version = compile, lambda: (major, "shim")
    return machine.library("libcuda.so.1", {"cuGetProcAddress_v2": find})._name
