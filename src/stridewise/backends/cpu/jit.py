"""From a program to the address of its machine code, by way of the disk cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding as llvm

from ...lang.llvm import print_llvm
from ...lang.program import Program
from . import cache, isa

T = TypeVar("T")

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

counts: Counter[str] = Counter()
_addresses: dict[object, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM halfway through a compile.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def function(name: str, parameters: object, trace: Callable[[], Program]) -> int:
    """The address of a function that `name` and the repr of `parameters` fully determine.

    `trace` is called only if no cache has the function.
    """
    if (address := _addresses.get((name, parameters))) is None:
        with _lock:
            if (address := _addresses.get((name, parameters))) is None:
                address = _addresses[name, parameters] = _load(name, parameters, trace)
    return address


def immortal(value: T) -> T:
    """Keeps `value` past the interpreter's exit, when the pool's threads may still be running."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _load(name: str, parameters: object, trace: Callable[[], Program]) -> int:
    symbol = f"{name}_{hashlib.sha256(f'{_environment()} {parameters!r}'.encode()).hexdigest()[:32]}"
    code = cache.read(symbol)
    counts["compiled" if code is None else "loaded"] += 1
    if code is None:
        with optimized(print_llvm(trace(), symbol, isa.ARCHITECTURE), _host_machine()) as module:
            code = _host_machine().emit_object(module)
        cache.write(symbol, code)
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(symbol)
    return address


@contextlib.contextmanager
def optimized(text: str, machine: Any) -> Iterator[Any]:
    """Kernels arrive tiled and vectorised, so three passes do what -O3 would, in far less time."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        yield module


def target_machine(target: isa.Isa, triple: str = isa.TRIPLE) -> Any:
    """The small code model reaches constants without a register. It needs an object's sections to lie
    together, which llvmlite's own memory manager sees to."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple += "-elf" if "windows" in triple else ""  # MCJIT loads no COFF objects.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


@functools.cache
def _host_machine() -> Any:
    return target_machine(isa.current())


@functools.cache
def _engine() -> Any:
    """One engine serves all kernels: an object loads 25 times faster than into a new one."""
    return immortal(
        llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa.current()), use_lmm=True)
    )


@functools.cache
def _environment() -> str:
    """All that machine code depends on, but for its parameters."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for layer in ("lang", "ir", "primitives", "backends"):
        for source in sorted((package / layer).rglob("*.py")) or sorted((package / layer).rglob("*.pyc")):
            digest.update(source.read_bytes())
    return f"{digest.hexdigest()} {LLVM_VERSION} {isa.TRIPLE} {isa.current()}"
