"""Describing the host and loading kernels without LLVM, on x86-64 Linux. LLVM is the oracle for both."""

import builtins
import ctypes
import io
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from common import run_python

from stridewise.backends.cpu import isa
from stridewise.backends.cpu.runtime import codegen, loader

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif((sys.platform, isa.ARCHITECTURE) != ("linux", "x86_64"), reason="needs x86-64 Linux"),
]
needs_real_cpu = pytest.mark.skipif(not isa._ask_linux(), reason="Linux does not describe this CPU")

NETWORK = """
    import hashlib, sys
    x, w = (np.sin(np.arange(np.prod(s), dtype="f4")).reshape(s) for s in [(1, 16, 20, 20), (16, 16, 3, 3)])
    def network(x):
        return sw.softmax(sw.max_pool(sw.conv(x, w, algorithm="winograd", activation="gelu"), 2))
    print(hashlib.sha256(sw.compile(network)(x).tobytes()).hexdigest(), "llvmlite.binding" in sys.modules)
"""
TABLES = """
    @odd = private constant [3 x i8] c"abc"
    @table = private constant [4 x double] [double 1.0, double 2.0, double 4.0, double 8.0], align 64
    define double @f(i64 %at) nounwind {
        %letter = getelementptr i8, ptr @odd, i64 %at
        %byte = load i8, ptr %letter
        %code = uitofp i8 %byte to double
        %entry = getelementptr double, ptr @table, i64 %at
        %factor = load double, ptr %entry
        %product = fmul double %code, %factor
        %y = fadd double %product, 0.25
        ret double %y
    }"""


def compiled(text):
    return codegen.object_code(text, isa.runnable())


@needs_real_cpu
def test_cached_kernels_need_no_llvm_and_give_what_its_loader_does(tmp_path):
    unlinked = "\n    from stridewise.backends.cpu.runtime import loader; loader._link = lambda code: None"
    cold, warm, by_llvm = (
        run_python(before + NETWORK, STRIDEWISE_CACHE_DIR=tmp_path).stdout.split()
        for before in ("", "", unlinked)
    )
    assert cold[0] == warm[0] == by_llvm[0]
    assert (cold[1], warm[1], by_llvm[1]) == ("True", "False", "True")


def test_linked_code_finds_its_constants_and_cannot_be_written():
    image = loader._link(compiled(TABLES))
    assert image.index(bytes(6) + b"\xf0\x3f") % 64 == 0  # The table's 1.0.
    address = loader._map(image)
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)(address)
    assert [function(at) for at in range(3)] == [97.25, 196.25, 396.25]
    for span, rights, *_ in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if address in range(*(int(end, 16) for end in span.split("-"))):
            assert rights == "r-xp"


@pytest.mark.parametrize(
    "text",
    [
        """declare double @llvm.sin.f64(double)
        define double @f(double %x) nounwind { %y = call double @llvm.sin.f64(double %x) ret double %y }""",
        """@variable = private global i64 1
        define void @f(i64 %x) nounwind { store i64 %x, ptr @variable ret void }""",
        "define void @g() nounwind { ret void } define void @f() nounwind { ret void }",
    ],
    ids=["a helper", "a variable", "two functions"],
)
def test_an_object_that_needs_more_is_left_to_llvm(text):
    assert loader._link(compiled(text)) is None


def test_a_system_that_forbids_new_code_gives_an_error(monkeypatch):
    monkeypatch.setattr(loader, "_mprotect", lambda: lambda *_: -1)
    with pytest.raises(OSError, match="refuses to let a kernel's memory run"):
        loader._map(bytearray(1))


@needs_real_cpu
def test_linux_and_llvm_agree_on_the_host():
    needed = {feature for needs in isa.ISAS.values() for feature in needs}
    assert isa._ask_linux().features & needed == isa._ask_llvm().features & needed


def test_code_for_the_host_is_tuned_to_it(monkeypatch):
    monkeypatch.setattr(
        llvm.Target, "create_target_machine", lambda self, cpu, features, **_: (cpu, features)
    )
    target = isa._usable()[0]
    host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    assert codegen.target_machine(replace(target, host="this one")) == host
    assert codegen.target_machine(isa.portable(replace(target, host="this one"))) == (target.cpu, "")


@pytest.mark.parametrize("listing", ["", "processor : 0\n\nflags : avx2\n", None])
def test_a_listing_that_is_missing_or_short_is_not_used(monkeypatch, listing):
    def opened(*_, **__):
        if listing is None:
            raise PermissionError
        return io.StringIO(listing)

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", opened)
        assert isa._ask_linux() is None


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_an_emulated_cpu_is_not_taken_for_the_real_one(monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would give NumPy kernels for the real one.
    code = "from stridewise.backends.cpu import isa; print(isa._usable()[0].name)"
    command = "qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", code
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "generic\n"
