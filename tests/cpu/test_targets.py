"""Code for each instruction set, whichever the host has."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from common import laid_out, normal, run_python

import stridewise as sw
from stridewise import frontend
from stridewise.backends.cpu import checksum, isa
from stridewise.backends.cpu.runtime import codegen, jit
from stridewise.lang.builder import Builder
from stridewise.lang.llvm import print_llvm

pytestmark = pytest.mark.cpu

CALL = r"\n\t(?:callq?|bl|jmpq?|b)\t[A-Za-z_]\w*"
TARGETS = {
    "avx512": ("x86_64-unknown-linux-gnu", r"vfmadd\w+ps.*zmm"),
    "avx2": ("x86_64-unknown-linux-gnu", r"vfmadd\w+ps.*ymm"),
    "neon": ("aarch64-unknown-linux-gnu", r"fmla\s+v\d+\.4s"),
    "generic": ("x86_64-unknown-linux-gnu", r"\bmulps"),
}


def one_of_each_kernel(x, w, narrow, half):
    h = sw.conv(sw.conv(x, w, padding=1, activation="gelu"), narrow, groups=6, activation="silu")
    h = sw.conv(sw.max_pool(h, 2) * h.mean((2, 3), keepdims=True), narrow.reshape(24, -1, 1, 1)[:, :24])
    return sw.log_softmax(sw.mish(h)), (half**0.3).astype(np.int64), np.tanh(x.astype(np.float64)).max(0)


def loss(x, w, depthwise, labels):
    h = sw.conv(sw.conv(x, depthwise, stride=2, groups=32), w, algorithm="winograd")
    return sw.cross_entropy(sw.max_pool(sw.conv(h, w[:3]), 2).mean((2, 3)), labels)


def traced_for(monkeypatch, target):
    """The programs of the kernels that plans will ask for. None of them is compiled."""
    programs = {}
    monkeypatch.setattr(isa, "current", lambda: target)
    monkeypatch.setattr(
        jit, "names", lambda requests: [programs.setdefault(r[:2], r.trace()) and r.name for r in requests]
    )
    monkeypatch.setattr("stridewise.backends.cpu.runtime.executable._entry", lambda holds_gil: None)
    return programs


def assembly_of(programs, target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, _ = TARGETS[target.name]
    machine, assembly = codegen.target_machine(target, triple), ""
    for program in programs.values():
        with codegen.optimized(print_llvm(program, "kernel", triple.split("-")[0]), machine) as module:
            module.verify()
            assembly += machine.emit_assembly(module)
    return assembly


@pytest.mark.parametrize("target", isa.ISAS, ids=lambda target: target.name)
def test_kernels_use_the_targets_vectors_and_call_no_helper(rng, monkeypatch, target):
    programs = traced_for(monkeypatch, target)
    shapes = (2, 3, 20, 20), (24, 3, 3, 3), (24, 4, 3, 3)
    sw.compile(one_of_each_kernel).explain(*(normal(rng, shape) for shape in shapes), np.ones(9, np.float16))

    x, w, depthwise = normal(rng, (2, 32, 24, 24)), normal(rng, (32, 32, 3, 3)), normal(rng, (32, 1, 3, 3))
    for layout in (x, laid_out(rng, x, "last")):
        sw.compile(sw.grad(loss, (0, 1, 2))).explain(layout, w, depthwise, np.zeros(2, int))
    sw.compile(sw.conv).explain(x, depthwise, groups=32)
    sw.compile(sw.grad(sw.ctc_loss)).explain(x[0, :, 0], *map(np.array, ([1, 2], 32, 2)))

    assembly = assembly_of(programs, target)
    assert len(programs) > 12
    assert re.search(TARGETS[target.name][1], assembly)
    assert not re.findall(CALL, assembly)


@pytest.mark.parametrize("target", isa.ISAS, ids=lambda target: target.name)
def test_the_checksum_multiplies_in_vectors(monkeypatch, target):
    programs = traced_for(monkeypatch, target)
    monkeypatch.setattr(checksum, "CpuExecutable", lambda *_: None)
    checksum._executable.__wrapped__(1)
    assembly = assembly_of({key: x for key, x in programs.items() if key[0] == "checksum"}, target)
    assert re.search(r"pmuludq|um(ull|lal)2?\s+v", assembly)
    assert not re.findall(CALL, assembly)


def narrow_layers(x, y):
    """A dense layer and one of narrow groups in int8, and the same two in bfloat16."""
    zero, rng = frontend.constant(0), np.random.default_rng(0)
    for shape, groups in (((72, 64, 1, 1), 1), ((72, 4, 3, 3), 18)):
        w = frontend.constant(rng.integers(-128, 128, shape, np.int8))
        sums = frontend.integer_conv(x, w, [zero] * 3, groups=groups)
        x = frontend.quantize(sums.astype(np.float32) * 0.01, zero, np.uint8)
        y = sw.conv(y, w.astype(np.float32), groups=groups)
    return x, y


@pytest.mark.parametrize(
    ("name", "extensions", "instructions"),
    [
        ("avx512", ["avx512vnni", "avx512bf16"], ["vpdpbusd.*zmm", "vdpbf16ps.*zmm", "vcvtneps2bf16"]),
        ("avx512", ["avx512vnni", "avx512bf16", *isa.MATRIX_EXTENSIONS], ["tdpbusd", "tdpbf16ps"]),
        ("avx512", [], ["vpmaddwd.*zmm"]),
        ("avx2", ["avxvnni"], [r"\{vex\}\s+vpdpbusd.*ymm"]),
        ("avx2", [], ["vpmaddwd.*ymm"]),
        ("neon", ["dotprod", "bf16"], [r"sdot\s+v\d+\.4s", r"bfdot\s+v\d+\.4s"]),
    ],
)
def test_each_widening_dot_product_is_its_instruction(monkeypatch, name, extensions, instructions):
    target = next(target for target in isa.ISAS if target.name == name).extended(extensions)
    programs = traced_for(monkeypatch, target)
    x = np.zeros((1, 14, 14, 64)).transpose(0, 3, 1, 2)
    sw.compile(narrow_layers, precision="bfloat16").explain(x.astype(np.uint8), x.astype(np.float32))
    assembly = assembly_of(programs, target)
    assert all(re.search(instruction, assembly) for instruction in instructions)
    assert "pmaddubsw" not in assembly  # It saturates.
    assert not re.findall(CALL, assembly)


def test_an_instruction_set_that_cannot_run_is_refused():
    foreign = "avx2" if isa.ARCHITECTURE == "aarch64" else "neon"
    for name, cause in ((foreign, "is not supported by this CPU"), ("sse9", "is unknown")):
        assert (
            f"STRIDEWISE_ISA={name} {cause}" in run_python("sw.relu(1.0)", False, STRIDEWISE_ISA=name).stderr
        )


def test_the_language_explains_its_misuse():
    k = Builder()
    with k.loop(3) as i:
        with pytest.raises(TypeError, match=r"k\.when"):
            bool(i < 2)
        with pytest.raises(TypeError, match="cast it"):
            i + i.cast("float32")
        with pytest.raises(TypeError, match="directly follow"), k.otherwise():
            pass
