"""Code for each instruction set, whichever the host has."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from common import laid_out, normal, run_python

import stridewise as sw
from stridewise.backends.cpu import isa
from stridewise.backends.cpu.runtime import codegen, jit
from stridewise.lang.builder import Builder
from stridewise.lang.llvm import print_llvm
from stridewise.lang.memory import Pointer
from stridewise.lang.vectors import add_dot_product

pytestmark = pytest.mark.cpu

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


@pytest.mark.parametrize("target", isa.ISAS, ids=lambda target: target.name)
def test_kernels_use_the_targets_vectors_and_call_no_helper(rng, monkeypatch, target):
    programs = {}
    monkeypatch.setattr(isa, "current", lambda: target)
    monkeypatch.setattr(
        jit, "names", lambda requests: [programs.setdefault(r[:2], r.trace()) and r.name for r in requests]
    )
    monkeypatch.setattr("stridewise.backends.cpu.runtime.executable._entry", lambda holds_gil: None)
    shapes = (2, 3, 20, 20), (24, 3, 3, 3), (24, 4, 3, 3)
    sw.compile(one_of_each_kernel).explain(*(normal(rng, shape) for shape in shapes), np.ones(9, np.float16))

    x, w, depthwise = normal(rng, (2, 32, 24, 24)), normal(rng, (32, 32, 3, 3)), normal(rng, (32, 1, 3, 3))
    for layout in (x, laid_out(rng, x, "last")):
        sw.compile(sw.grad(loss, (0, 1, 2))).explain(layout, w, depthwise, np.zeros(2, int))
    sw.compile(sw.conv).explain(x, depthwise, groups=32)
    sw.compile(sw.grad(sw.ctc_loss)).explain(x[0, :, 0], *map(np.array, ([1, 2], 32, 2)))

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, vector_product = TARGETS[target.name]
    machine, assembly = codegen.target_machine(target, triple), ""
    for program in programs.values():
        with codegen.optimized(print_llvm(program, "kernel", triple.split("-")[0]), machine) as module:
            module.verify()
            assembly += machine.emit_assembly(module)
    assert len(programs) > 12
    assert re.search(vector_product, assembly)
    assert not re.findall(r"\n\t(?:callq?|bl|jmpq?|b)\t[A-Za-z_]\w*", assembly)


@pytest.mark.parametrize(
    ("cpu", "lanes", "instruction"),
    [("x86-64", 4, r"\bpmaddwd"), ("x86-64-v3", 8, "vpmaddwd.*ymm"), ("cascadelake", 16, "vpdpwssd.*zmm")],
)
def test_the_widening_dot_product_is_one_instruction(cpu, lanes, instruction):
    k = Builder()
    x, w, sums = (Pointer(k.parameter(), storage) for storage in ("int16", "int16", "int32"))
    pair = x.load(2).shuffle([0, 1] * lanes)
    sums.store(add_dot_product(sums.load(lanes), pair, w.load(2 * lanes)))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = codegen.target_machine(isa.Isa("", 4 * lanes, 16, cpu), "x86_64-unknown-linux-gnu")
    with codegen.optimized(print_llvm(k.program, "kernel", "x86_64"), machine) as module:
        assert len(re.findall(instruction, machine.emit_assembly(module))) == 1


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
