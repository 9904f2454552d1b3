"""From LLVM IR to object code."""

from __future__ import annotations

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from .. import isa

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Windows grows a stack one page at a time, so LLVM has a function whose frame is larger call `__chkstk`, with
# the size in rax. The JIT might not find the system's, so each object has its own, which touches every page.
_STACK_PROBE = """
module asm "__chkstk: push %rax; push %rcx; lea 24(%rsp), %rcx"
module asm "1: cmp $4096, %rax; jb 2f; sub $4096, %rcx; test %al, (%rcx); sub $4096, %rax; jmp 1b"
module asm "2: sub %rax, %rcx; test %al, (%rcx); pop %rcx; pop %rax; ret"
"""

_idle_machines: defaultdict[isa.Isa, list[Any]] = defaultdict(list)


def target_machine(target: isa.Isa, triple: str = isa.TRIPLE) -> Any:
    """The small code model reaches constants without a register.

    It needs an object's sections to lie together, which llvmlite's own memory manager sees to.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple += "-elf" if "windows" in triple else ""  # MCJIT loads no COFF objects.
    cpu, features = (llvm.get_host_cpu_name(), _host_features()) if target.host else (target.cpu, "")
    features = ",".join(filter(None, [features, *(f"+{name}" for name in target.extensions)]))
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system.
        return ""


@contextlib.contextmanager
def optimized(text: str, machine: Any) -> Iterator[Any]:
    """Kernels arrive tiled and vectorised, so three passes do what -O3 would, in far less time."""
    if machine.triple.startswith("x86_64") and "windows" in machine.triple:
        text += _STACK_PROBE
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        yield module


def object_code(text: str, target: isa.Isa) -> bytes:
    """Several threads may be in it at once."""
    try:
        machine = _idle_machines[target].pop()
    except IndexError:
        machine = target_machine(target)
    with optimized(text, machine) as module:
        code = _emit(machine, module)
    _idle_machines[target].append(machine)
    return code


def _emit(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, which is two thirds of a compile, outside llvmlite's global lock.

    LLVM needs no lock between threads that share neither a context nor a machine. The way round it is not
    a public one, so a llvmlite that lacks it compiles one kernel at a time.
    """
    unlocked = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if unlocked is None or len(unlocked.argtypes) != 4:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        if not (buffer := unlocked(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
