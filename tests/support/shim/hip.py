"""A HIP runtime, and a hiprtc beside it. Prototypes and codes are those of hip_runtime_api.h and hiprtc.h."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

from stridewise.backends.gpu.drivers import hip

from .machine import Kernel, callback

CODES = {"invalid value": 1, "not found": 500, "not ready": 600, "launch failed": 719}
CODES |= {"capture unsupported": 900, "capture invalidated": 901}
NAMES = {code: ctypes.create_string_buffer(f"hipError{code}".encode()) for code in (*CODES.values(), 999)}
NEW = POINTER(c_void_p)
call = functools.partial(callback, CODES)


def install(machine):
    thread, handles = machine.thread, machine.handles

    def put(place, value):
        place[0] = value

    def launch(kernel, x, y, z, width, height, depth, shared, stream, parameters, extra):
        assert (shared, extra) == (0, None)
        machine.launch(thread.gpu, stream, kernel, (x, y, z), (width, height, depth), parameters)

    def copy(target, source, nbytes, kind, stream):
        assert kind == 4  # hipMemcpyDefault
        machine.copy(thread.gpu, stream, target, source, nbytes)

    def compile(program, count, options):
        """A kernel's text is its binary."""
        assert b"--offload-arch=gfx942:sramecc+:xnack-" in options[:count]

    runtime = {
        "hipRuntimeGetVersion": call(POINTER(c_int))(lambda version: put(version, 0)),
        "hipGetDevice": call(POINTER(c_int))(lambda gpu: put(gpu, thread.gpu)),
        "hipSetDevice": call(c_int)(lambda gpu: setattr(thread, "gpu", gpu)),
        "hipGetLastError": call()(lambda: None),
        "hipGetErrorName": ctypes.CFUNCTYPE(c_void_p, c_int)(lambda code: ctypes.addressof(NAMES[code])),
        "hipModuleLoadData": call(NEW, c_char_p)(
            lambda module, code: put(module, machine.new(code.decode()))
        ),
        "hipModuleGetFunction": call(NEW, c_void_p, c_char_p)(
            lambda kernel, module, name: put(
                kernel, machine.new(Kernel.of(handles[module], name.decode(), thread.gpu))
            )
        ),
        "hipModuleLaunchKernel": call(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)(launch),
        "hipMemcpyAsync": call(c_void_p, c_void_p, c_size_t, c_int, c_void_p)(copy),
        "hipStreamSynchronize": call(c_void_p)(lambda stream: machine.wait(thread.gpu, stream)),
        "hipDeviceSynchronize": call()(lambda: machine.wait_for_all(thread.gpu)),
        "hipEventCreate": call(NEW)(lambda event: put(event, machine.new([]))),
        "hipEventRecord": call(c_void_p, c_void_p)(lambda event, on: machine.record(thread.gpu, on, event)),
        "hipEventElapsedTime": call(POINTER(c_float), c_void_p, c_void_p)(
            lambda time, first, last: put(time, machine.milliseconds(first, last))
        ),
        "hipEventDestroy": call(c_void_p)(handles.pop),
        "hipStreamCreateWithFlags": call(NEW, c_uint)(
            lambda made, flags: put(made, machine.new_stream(flags))
        ),
        "hipStreamIsCapturing": call(c_void_p, POINTER(c_int))(
            lambda stream, status: put(status, machine.capture_status(thread.gpu, stream))
        ),
        "hipStreamBeginCapture": call(c_void_p, c_int)(
            lambda *given: machine.begin_capture(thread.gpu, *given)
        ),
        "hipStreamEndCapture": call(c_void_p, NEW)(
            lambda stream, graph: put(graph, machine.end_capture(thread.gpu, stream))
        ),
        "hipGraphInstantiateWithFlags": call(NEW, c_void_p, c_uint64)(
            lambda made, *given: put(made, machine.instantiate(*given))
        ),
        "hipGraphLaunch": call(c_void_p, c_void_p)(
            lambda graph, on: machine.launch_graph(thread.gpu, on, graph)
        ),
        "hipGraphDestroy": call(c_void_p)(machine.destroy_graph),
        "hipGraphExecDestroy": call(c_void_p)(machine.destroy_executable),
    }
    compiler = {
        "hiprtcCreateProgram": call(NEW, c_char_p, c_char_p, c_int, c_void_p, c_void_p)(
            lambda program, text, *_: put(program, machine.new(text))
        ),
        "hiprtcCompileProgram": call(c_void_p, c_int, POINTER(c_char_p))(compile),
        "hiprtcGetProgramLogSize": call(c_void_p, POINTER(c_size_t))(lambda program, size: put(size, 0)),
        "hiprtcGetProgramLog": call(c_void_p, c_void_p)(lambda program, log: None),
        "hiprtcGetCodeSize": call(c_void_p, POINTER(c_size_t))(
            lambda program, size: put(size, len(handles[program]))
        ),
        "hiprtcGetCode": call(c_void_p, c_void_p)(
            lambda program, code: ctypes.memmove(code, handles[program], len(handles[program]))
        ),
        "hiprtcDestroyProgram": call(NEW)(lambda program: handles.pop(program[0])),
    }
    hip.started = lambda: None
    machine.library("libhiprtc.so.7", compiler)
    return machine.library("libamdhip64.so.7", runtime)._name
