"""macOS and Windows, as far as Linux can show: their object code, and the Python that they would run."""

import ctypes
import struct
import sys

import graphs
import llvmlite.binding as llvm
import numpy as np
import pytest
from common import run_python

import stridewise as sw
from stridewise.backends.cpu import isa
from stridewise.backends.cpu.runtime import codegen, executable, jit
from stridewise.lang.llvm import print_llvm

pytestmark = pytest.mark.cpu

MACOS, WINDOWS = "arm64-apple-darwin", "x86_64-pc-windows-msvc"
ISAS = {target.name: target for target in isa.ISAS}


def emit(text, triple, name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = codegen.target_machine(ISAS[name], triple)
    with codegen.optimized(text, machine) as module:
        return machine.emit_object(module)


def undefined_symbols(code):
    """Of a 64-bit ELF or Mach-O object."""

    def records(form, start, count):
        return struct.iter_unpack(form, code[start : start + count * struct.calcsize(form)])

    if code.startswith(b"\x7fELF"):
        sections = list(records("<4xI16xQQI20x", *struct.unpack_from("<Q12xH", code, 40)))
        _, start, size, link = next(section for section in sections if section[0] == 2)  # SHT_SYMTAB
        names = sections[link][1]
        undefined = [name for name, section in records("<I2xH16x", start, size // 24) if name and not section]
    else:
        at = 32
        while (command := struct.unpack_from("<5I", code, at))[0] != 2:  # LC_SYMTAB
            at += command[1]
        *_, start, count, names = command
        undefined = [name for name, kind in records("<IB11x", start, count) if not kind & 0x0E]
    return [code[names + name : code.index(0, names + name)].decode() for name in undefined]


def skip_unless_it_assembles(triple):
    if triple == WINDOWS and isa.ARCHITECTURE != "x86_64":
        pytest.skip("llvmlite has only the host's assembler, and Windows objects need x86's")


def assert_no_helpers(monkeypatch, triple, name, fn, *arguments):
    """In the kernels of `fn` and of its gradients, and in the runtime."""
    skip_unless_it_assembles(triple)
    requests = {}
    monkeypatch.setattr(isa, "current", lambda: ISAS[name])
    monkeypatch.setattr(jit, "names", lambda some: [requests.setdefault(r[:2], r) and r.name for r in some])
    monkeypatch.setattr(executable, "_entry", lambda holds_gil: None)
    loss = sw.value_and_grad(lambda arrays: sum((y * y).sum() for y in fn(*arrays)))
    sw.compile(loss).explain(arguments)
    assert len(requests) > 3
    for request in requests.values():
        text = print_llvm(request.trace(), "kernel", "aarch64" if triple == MACOS else "x86_64")
        assert undefined_symbols(emit(text, triple, name)) == [], request.name


def network(x, dense, depthwise, half):
    h = sw.conv(sw.conv(x, dense, algorithm="winograd"), depthwise, groups=16, activation="gelu")
    return sw.softmax(sw.upsample(sw.max_pool(h, 2), 7, mode="linear")), np.floor(half) ** half


@pytest.mark.parametrize(("triple", "name"), [(MACOS, "neon"), (WINDOWS, "avx2")])
def test_objects_need_no_helper(monkeypatch, triple, name):
    arrays = (np.ones(shape, np.float32) for shape in [(1, 16, 12, 12), (16, 16, 3, 3), (16, 1, 3, 3)])
    assert_no_helpers(monkeypatch, triple, name, network, *arrays, np.ones(9, np.float16))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", graphs.RECIPES)
@pytest.mark.parametrize("triple", [MACOS, WINDOWS])
def test_no_operation_needs_a_helper(rng, monkeypatch, triple, recipe):
    graph = graphs.having(rng, recipe, size=1)
    name = "neon" if triple == MACOS else graph.pick("avx512", "avx2", "generic")
    dtype = graph.pick(graph.dtype, graph.dtype, np.float16)
    assert_no_helpers(monkeypatch, triple, name, graph, *(x.astype(dtype) for x in graph.arguments))


@pytest.mark.parametrize(("triple", "name", "symbol"), [(MACOS, "neon", "_sin"), (WINDOWS, "avx2", "sin")])
def test_a_helper_would_be_seen(triple, name, symbol):
    skip_unless_it_assembles(triple)
    text = """declare double @llvm.sin.f64(double)
        define double @f(double %x) nounwind { %y = call double @llvm.sin.f64(double %x) ret double %y }"""
    assert undefined_symbols(emit(text, triple, name)) == [symbol]


@pytest.mark.skipif(isa.ARCHITECTURE != "x86_64" or sys.platform != "linux", reason="runs x86 ELF objects")
def test_a_windows_object_with_a_large_frame_loads_and_runs():
    """Its fourth argument arrives in rcx, which the stack probe borrows."""
    text = """define x86_64_sysvcc i64 @large_frame(i64 %at, i64 %b, i64 %c, i64 %value) nounwind {
        %frame = alloca [5000 x i64]
        %slot = getelementptr i64, ptr %frame, i64 %at
        store volatile i64 %value, ptr %slot
        %again = load volatile i64, ptr %slot
        ret i64 %again
    }"""
    code = emit(text, WINDOWS, "generic")
    assert undefined_symbols(code) == []
    with llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), codegen.target_machine(ISAS["generic"])
    ) as engine:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(engine.get_function_address("large_frame"))
        assert [function(at, 0, 0, 7 + at) for at in (0, 4999)] == [7, 5006]


LACKS = {
    "darwin": "sched_getaffinity",
    "win32": "sched_getaffinity fork register_at_fork geteuid getuid sysconf",
}


@pytest.mark.skipif(sys.platform != "linux", reason="pretends on Linux")
@pytest.mark.parametrize("platform", LACKS)
def test_a_call_needs_nothing_that_only_linux_has(tmp_path, platform):
    code = f"""
    import ctypes, os, sys, types, llvmlite.binding
    for name in [name for name in sys.modules if name.startswith("stridewise")]:
        del sys.modules[name]
    for name in {LACKS[platform].split()}:
        delattr(os, name)
    sys.platform = {platform!r}
    kernel32 = types.SimpleNamespace(SwitchToThread=ctypes.CDLL(None).sched_yield)
    ctypes.windll = types.SimpleNamespace(kernel32=kernel32)
    used = set()
    def watch(event, details):
        if event == "ctypes.dlsym" or (event == "open" and str(details[0]).startswith(("/proc", "/sys"))):
            used.add(str(details[event != "open"]))
    sys.addaudithook(watch)
    import stridewise as sw
    assert (sw.conv(np.ones((2, 16, 40, 40), "f4"), np.ones((16, 16, 1, 3), "f4")) == 48).all()
    print(*(name for name in used if not name.startswith(("Py", "LLVMPY"))))
    """
    done = run_python(code, STRIDEWISE_CACHE_DIR=tmp_path, STRIDEWISE_NUM_THREADS="", OMP_NUM_THREADS="")
    assert (done.stdout.split(), done.stderr) == (["sched_yield"] if platform == "darwin" else [], "")
    assert list(tmp_path.iterdir())
