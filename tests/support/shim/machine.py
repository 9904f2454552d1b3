"""GPUs' memory, streams and kernels on the CPU.

Queued work is put off until its stream is waited for, and freed memory is spoiled in the order of the stream
that allocated it. So a missing wait, or work on the wrong stream, gives a wrong result.
"""

import ctypes
import gc
import itertools
import re
import shutil
import subprocess
import threading
import time
import traceback
import weakref
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stridewise.ir.memory import address_of, aligned_bytes

HERE = Path(__file__).parent
GPUS, UNITS, MEMORY_BYTES = 2, 132, 4 << 30
MOST_PARAMETER_BYTES = 4096
PER_THREAD = 2  # The handle of a stream that differs in each thread.
RELAXED = 2  # A mode of capture.
# A launch of this many items repays an optimised build.
MANY_ITEMS = 1 << 15


def clang():
    return shutil.which("clang++-19") or shutil.which("clang++")


class Refusal(Exception):
    """What a runtime would return as an error code."""


class Kernel(NamedTuple):
    name: str
    text: str
    gpu: int
    most_items: int
    sizes: tuple[int, ...]  # Of its parameters.

    @staticmethod
    def of(text, name, gpu):
        head = re.search(rf"\((\d+)[^\n]* void {name}\((.*)\) \{{", text)
        if not head:
            raise Refusal("not found")
        structure = re.search(rf"typedef struct \{{([^}}]*)\}} {name}_numbers", text)[1]
        fields = re.findall(r"(int|long long) \w+(?:\[(\d+)\])?;", structure)
        numbers = sum((4 if type == "int" else 8) * int(count or 1) for type, count in fields)
        sizes = *[8] * head[2].count("*"), numbers + -numbers % 8
        assert sum(sizes) <= MOST_PARAMETER_BYTES
        return Kernel(name, text, gpu, int(head[1]), sizes)

    @property
    def is_cuda(self):
        return "__global__" in self.text

    @property
    def for_the_cpu(self):
        given = ", ".join(f"Parameter{{all[{i}]}}" for i in range(len(self.sizes)))
        entry = (
            f'extern "C" void run_{self.name}(Place *p, void **all) {{ place = p; {self.name}({given}); }}'
        )
        text = re.sub(r"\*\(((?:const )?Pack<[^>]*>) \*\)", r"*aligned<\1>", self.text)
        return f"namespace of_{self.name} {{\n{text}{entry}\n}}\n"


class Launch(NamedTuple):
    kernel: Kernel
    groups: int
    group_size: int
    parameters: list

    @property
    def key(self):
        return self.kernel.name, self.groups * self.group_size >= MANY_ITEMS


class Capture:
    """Work that a stream has recorded, and not done."""

    def __init__(self, gpu):
        self.gpu, self.work, self.is_spoiled = gpu, [], False
        self.pool = []  # Memory that torch's allocator keeps for the graph.


class Machine:
    wavefront = 64  # Of its AMD GPUs. A test may change it before the first launch.

    def __init__(self, folder):
        assert clang(), "the shim needs clang: on Debian, install clang-19"
        self.folder, self.free_bytes = Path(folder), MEMORY_BYTES
        self.thread = _Thread()
        self.handles = {}  # Modules, kernels, events and programs.
        self._numbers, self._lock = itertools.count(0x1000), threading.RLock()
        self._queues = defaultdict(deque)  # By GPU and stream.
        self.captures = {}  # By GPU and stream.
        self.counts = Counter()  # Of launches, waits and so on.
        self.is_prompt = False  # Whether work is done as soon as it is queued.
        self.reuses_memory, self._idle = False, defaultdict(list)  # By GPU, stream and size.
        self._blocks, self._entries, self._callbacks = {}, {}, []
        self._run = self.build((HERE / "groups.cpp").read_text(), "-O2").run
        self._run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 3 + [ctypes.c_bool]
        self._run.restype = ctypes.c_bool

    def build(self, text, *options, name=None):
        path = self.folder / (name or f"{next(self._numbers)}.so")
        command = [clang(), "-x", "c++", "-", "-shared", "-fPIC", "-nostdlib++", "-w", *options, "-o", path]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert not done.returncode, done.stderr
        return ctypes.CDLL(str(path))

    def library(self, name, functions):
        """A shared object of these callbacks, all of whose parameters are integers or pointers."""
        typed, plain = (", ".join(f"{type} a{i}" for i in range(11)) for type in ("long", ""))
        addresses = {key: self.address_of(function) for key, function in functions.items()}
        lines = (
            f'extern "C" long {key}({typed}) {{ return ((long (*)({typed})){address}UL)({plain}); }}'
            for key, address in addresses.items()
        )
        return self.build("\n".join(lines), f"-Wl,-soname,{name}", name=name)

    def address_of(self, callback):
        self._callbacks.append(callback)
        return ctypes.cast(callback, ctypes.c_void_p).value

    def new(self, thing):
        self.handles[number := next(self._numbers)] = thing
        return number

    # Memory

    def allocate(self, gpu, nbytes):
        """An array of bytes, which belongs to the current stream."""
        if nbytes > self.free_bytes:
            raise MemoryError
        place = self._place(gpu, self.thread.streams[gpu])
        queue, idle, is_reused = self._queues[place], self._idle[place, nbytes], self.reuses_memory
        if is_reused and idle:  # As a caching allocator does, while earlier work on it may still be queued.
            block = idle.pop()
        else:
            (block := aligned_bytes(nbytes, 256))[: 1 << 26].fill(0xFF)
        spoiled, address = block[: 1 << 26], address_of(block)
        self.free_bytes, self._blocks[address] = self.free_bytes - nbytes, (gpu, nbytes)

        def free():
            self.free_bytes += nbytes
            queue.append(lambda: (spoiled.fill(0xFF), is_reused or self._blocks.pop(address)))
            if is_reused:
                idle.append(block)

        handed = np.frombuffer(memoryview(block), np.uint8)
        weakref.finalize(handed, free).atexit = False
        return handed

    def gpu_of(self, address):
        """None for the host's memory."""
        if address in self._blocks:
            return self._blocks[address][0]
        blocks = self._blocks.copy().items()
        return next((gpu for start, (gpu, size) in reversed(blocks) if start <= address < start + size), None)

    # Streams

    def _place(self, gpu, stream):
        return gpu, (stream, threading.get_ident()) if stream == PER_THREAD else stream or 0

    def capture_of(self, gpu, stream):
        return self.captures.get(self._place(gpu, stream))

    def enqueue(self, gpu, stream, *work):
        if capture := self.capture_of(gpu, stream):
            if capture.is_spoiled:
                raise Refusal("capture invalidated")
            capture.work += work
        else:
            self._queues[self._place(gpu, stream)].extend(work)
            if self.is_prompt:
                self._drain(self._place(gpu, stream))

    def copy(self, gpu, stream, target, source, nbytes):
        """A graph would read the host's memory at each launch, when that is long gone."""
        if self.gpu_of(source) is None:
            assert not self.capture_of(gpu, stream), "a copy from the host was captured"
            self.counts["copies from the host"] += 1
            staged = ctypes.string_at(source, nbytes)
            self.enqueue(gpu, stream, lambda: ctypes.memmove(target, staged, nbytes))
        else:
            self.enqueue(gpu, stream, lambda: ctypes.memmove(target, source, nbytes))

    def launch(self, gpu, stream, handle, grid, block, addresses):
        kernel = self.handles[handle]
        places = ctypes.cast(addresses, ctypes.POINTER(ctypes.c_void_p))
        values = [ctypes.string_at(places[i], size) for i, size in enumerate(kernel.sizes)]
        homes = {self.gpu_of(int.from_bytes(value, "little")) for value in values[:-1]}
        fits = grid[0] and grid[1:] == block[1:] == (1, 1) and block[0] == kernel.most_items
        if not fits or {kernel.gpu, *homes} - {None} != {gpu}:
            raise Refusal("invalid value")
        if kernel.name.startswith("transfer_"):
            self._check_copies(*np.frombuffer(values[0], np.int64)[:-1].reshape(3, -1).tolist())
        self.counts["launches"] += 1
        self.enqueue(gpu, stream, Launch(kernel, grid[0], block[0], values))

    def _check_copies(self, sources, targets, sizes):
        """What lies past an array's end may not be mapped."""
        for address, size in zip(sources + targets, 2 * sizes):
            if size and address in self._blocks and size > self._blocks[address][1]:
                raise Refusal("invalid value")

    def record(self, gpu, stream, event):
        self.enqueue(gpu, stream, lambda: self.handles[event].append(time.perf_counter()))

    def milliseconds(self, first, last):
        if not (self.handles[first] and self.handles[last]):
            raise Refusal("not ready")
        return 1e3 * (self.handles[last][0] - self.handles[first][0])

    def wait(self, gpu, stream):
        self._spoil([self.capture_of(gpu, stream)])
        self.counts["waits"] += 1
        self._drain(self._place(gpu, stream))

    def _spoil(self, captures):
        """Waiting for a stream that is being captured is an error, and so then is the capture."""
        for capture in (captures := list(filter(None, captures))):
            capture.is_spoiled = True
        if captures:
            raise Refusal("capture unsupported")

    def _drain(self, place):
        with self._lock:
            queue, was_collecting = self._queues[place], gc.isenabled()
            gc.disable()  # A finalizer that waited now would run later work first.
            try:
                work = [queue.popleft() for _ in range(len(queue))]
                self._compile([step for step in work if isinstance(step, Launch)])
                for step in work:
                    self._execute(step) if isinstance(step, Launch) else step()
            finally:
                if was_collecting:
                    gc.enable()

    def wait_for_all(self, gpu):
        self._spoil(capture for capture in list(self.captures.values()) if capture.gpu == gpu)
        self.counts["waits"] += 1
        for place in [place for place in list(self._queues) if place[0] == gpu]:
            self._drain(place)

    # Graphs

    def new_stream(self, flags):
        """One that waited for the default stream would make that unusable while it is captured."""
        assert flags == 1
        return next(self._numbers)

    def capture_status(self, gpu, stream):
        return 1 + capture.is_spoiled if (capture := self.capture_of(gpu, stream)) else 0

    def begin_capture(self, gpu, stream, mode):
        """The other modes forbid allocating memory, which a finalizer or another thread may do."""
        assert mode == RELAXED
        if (stream or 0) < PER_THREAD or self.capture_of(gpu, stream):
            raise Refusal("capture unsupported")
        self.captures[self._place(gpu, stream)] = Capture(gpu)

    def end_capture(self, gpu, stream):
        if (capture := self.captures.pop(self._place(gpu, stream))).is_spoiled:
            raise Refusal("capture invalidated")
        return self.new(capture)

    def instantiate(self, graph, flags):
        assert not flags
        self.counts["graphs"] += 1
        return self.new(("executable", self.handles[graph]))

    def launch_graph(self, gpu, stream, handle):
        kind, capture = self.handles[handle]
        if (kind, capture.gpu) != ("executable", gpu):
            raise Refusal("invalid value")
        if self.capture_of(gpu, stream):
            self._spoil([self.capture_of(gpu, stream)])
        self.counts["graph launches"] += 1
        self.enqueue(gpu, stream, *capture.work)

    def destroy_graph(self, handle):
        assert isinstance(self.handles.pop(handle), Capture)

    def destroy_executable(self, handle):
        self._spoil(list(self.captures.values()))
        assert self.handles.pop(handle)[0] == "executable"
        self.counts["graphs destroyed"] += 1

    # Running kernels

    def _compile(self, launches):
        missing = {launch.key: launch.kernel for launch in launches if launch.key not in self._entries}
        for is_large in {is_large for _, is_large in missing}:
            kernels = [kernel for key, kernel in missing.items() if key[1] == is_large]
            text = (HERE / "prelude.h").read_text() + "".join(kernel.for_the_cpu for kernel in kernels)
            dialect = "-DCUDA" if kernels[0].is_cuda else "-D__GFX9__" if self.wavefront == 64 else "-DHIP"
            built = self.build(
                text, dialect, "-O1" if is_large else "-O0", "-ffp-contract=off", "-march=native"
            )
            self._entries |= {(kernel.name, is_large): built[f"run_{kernel.name}"] for kernel in kernels}

    def _execute(self, launch):
        places = (ctypes.c_char_p * len(launch.parameters))(*launch.parameters)
        waits = bool(re.search("__syncthreads|s_barrier|__shfl|bpermute", launch.kernel.text))
        warp = 32 if launch.kernel.is_cuda else self.wavefront
        if not self._run(self._entries[launch.key], places, launch.groups, launch.group_size, warp, waits):
            raise Refusal("launch failed")


class _Thread(threading.local):
    def __init__(self):
        self.gpu, self.contexts, self.streams = 0, [], defaultdict(int)


def callback(codes, *parameters):
    """Makes a function a C one that returns 0, or else the code for its refusal."""

    def decorate(function):
        def guarded(*arguments):
            try:
                function(*arguments)
            except Refusal as refusal:
                return codes[str(refusal)]
            except BaseException:  # ctypes would swallow it.
                traceback.print_exc()
                return 999
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(guarded)

    return decorate
