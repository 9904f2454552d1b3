"""Instruction sets: what schedules need to know about each, and which one this process uses.

Loading LLVM takes 50 MB, so it is asked about the host only where Linux does not describe that.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...ir.dots import BFLOAT16, INT8, INT16, MIXED_INT8, Dot

# Linux's names for the features that LLVM spells otherwise.
_LLVM_NAMES = {"bmi1": "bmi", "abm": "lzcnt", "amx_bf16": "amx-bf16", "amx_int8": "amx-int8"}
_LLVM_NAMES |= {name: name.replace("_", "") for name in ("avx512_vnni", "avx512_bf16", "avx_vnni")}
# The entry of the auxiliary vector, and the bit, by which Linux announces each on Arm.
_HWCAPS = {"dotprod": (16, 20), "bf16": (26, 14)}


class _Host(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]  # With LLVM's names for those that an instruction set needs.


def _ask_linux() -> _Host | None:
    """Under an emulator Linux still lists the real CPU. NumPy asks the CPU itself, and then disagrees."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return None
    try:
        from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            lines = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        fields = {name.strip(): value.strip() for name, _, value in lines}
        cpu = f"{fields['model name']}, family {fields['cpu family']}, model {fields['model']}"
        features = frozenset(_LLVM_NAMES.get(f, f) for f in fields["flags"].split())
    except (ImportError, OSError, KeyError):  # That table is not a public one.
        return None
    telling = "avx", "avx2", "f16c", "bmi2", "vaes", "gfni", "avx512f", "avx512bw"
    known = [name for name in telling if name.upper() in __cpu_features__]
    if any(__cpu_features__[name.upper()] != (name in features) for name in known):
        return None
    return _Host("x86_64-unknown-linux-gnu", cpu, features)


def _ask_llvm() -> _Host:
    import llvmlite.binding as llvm

    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on every system.
        features = frozenset()
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        features |= {"neon", *_arm_extensions()}
    return _Host(triple, llvm.get_host_cpu_name(), features)


def _arm_extensions() -> list[str]:
    """LLVM does not list these. Apple's cores all have the first, and run the second at half speed."""
    if sys.platform == "linux":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return [name for name, (entry, bit) in _HWCAPS.items() if getauxval(entry) >> bit & 1]
    return ["dotprod"] if sys.platform == "darwin" else []


_HOST = _ask_linux() or _ask_llvm()
TRIPLE = _HOST.triple
ARCHITECTURE = TRIPLE.split("-")[0].replace("arm64", "aarch64")


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    registers: int  # Vector registers that a tile may fill.
    cpu: str  # LLVM's name for the least CPU that has it.
    host: str = ""  # The host's CPU and features, if the code is tuned for them as by -march=native.
    extensions: tuple[str, ...] = ()  # Those of `EXTENSIONS` and `MATRIX_EXTENSIONS` that the code may use.
    # The widening dot products that beat float32. They shape plans and no kernel, so kernels' keys omit them.
    dots: tuple[Dot, ...] = field(default=(), repr=False)
    # Those of them that a GEMM runs on matrix registers.
    matrix_dots: tuple[Dot, ...] = field(default=(), repr=False)

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    def extended(self, features: Collection[str]) -> Isa:
        """With those of its extensions that are among the features."""
        found = {name: dot for name, dot in EXTENSIONS.get(self.name, {}).items() if name in features}
        amx = {name: dot for name, dot in MATRIX_EXTENSIONS.items() if name in features}
        amx = amx if self.name == "avx512" else {}
        dots = *found.values(), *self.dots
        return replace(self, extensions=(*found, *amx), dots=dots, matrix_dots=tuple(amx.values()))

    @property
    def native_dots(self) -> list[Dot]:
        """Those that are left to LLVM. The kernel language spells out any other."""
        return [
            INT16,
            *(dot for own in EXTENSIONS.values() for name, dot in own.items() if name in self.extensions),
        ]


# Best first, with the features that a host must have.
ISAS = {
    Isa("avx512", 64, 32, "x86-64-v4", dots=(INT16,)): (
        "avx512f",
        "avx512bw",
        "avx512cd",
        "avx512dq",
        "avx512vl",
    ),
    Isa("avx2", 32, 16, "x86-64-v3", dots=(INT16,)): ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"),
    Isa("neon", 16, 32, "generic"): ("neon",),
    Isa("generic", 16, 15, ""): (),  # With no fused multiply-add, the 16th register holds the product.
}
# By LLVM's names, what a CPU may have beyond its instruction set.
EXTENSIONS = {
    "avx512": {"avx512vnni": MIXED_INT8, "avx512bf16": BFLOAT16},
    "avx2": {"avxvnni": MIXED_INT8},
    "neon": {"dotprod": INT8, "bf16": BFLOAT16},
}
MATRIX_EXTENSIONS = {"amx-int8": MIXED_INT8, "amx-bf16": BFLOAT16}
_FAMILIES = {"x86_64": ("avx512", "avx2"), "aarch64": ("neon",)}

_assumed: Isa | None = None


def host_cpu() -> str:
    return _HOST.cpu


def _usable() -> list[Isa]:
    return [isa for isa, needs in ISAS.items() if _HOST.features.issuperset(needs)]


def _permitted_features() -> frozenset[str]:
    """A process must ask Linux for AMX's registers. No other system has been tried."""
    if _HOST.features.isdisjoint(MATRIX_EXTENSIONS):
        return _HOST.features
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    if sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0:
        return _HOST.features
    # These cores run the vector form of bfloat16 at half the speed of float32.
    return _HOST.features - {*MATRIX_EXTENSIONS, "avx512bf16"}


@functools.cache
def current() -> Isa:
    """The one that STRIDEWISE_ISA names, or else the host's best, tuned for the host's own CPU."""
    if _assumed:
        return _assumed
    usable = _usable()
    wanted = os.environ.get("STRIDEWISE_ISA", "").strip().lower()
    if not wanted:
        best = usable[0].extended(_permitted_features())
        return replace(best, host=" ".join([host_cpu(), *sorted(_HOST.features)]))
    for isa in usable:
        if isa.name == wanted:
            return isa
    cause = "is not supported by this CPU" if any(isa.name == wanted for isa in ISAS) else "is unknown"
    choices = " or ".join(isa.name for isa in usable)
    raise ValueError(f"STRIDEWISE_ISA={wanted} {cause}: use {choices}, or unset it")


def assume(name: str) -> None:
    """Makes it the current one, even if the host lacks it. No kernel may have been loaded yet."""
    global _assumed
    names = [*_FAMILIES.get(ARCHITECTURE, ()), "generic"]
    if name not in names:
        raise ValueError(f"{name} is not an instruction set of {ARCHITECTURE}: use {' or '.join(names)}")
    _assumed = next(isa for isa in ISAS if isa.name == name)
    current.cache_clear()


def runnable() -> Isa:
    """What the code that this process runs is compiled for: the current one, unless the host lacks that."""
    return current() if _assumed is None or _assumed in _usable() else _usable()[0]


def portable(target: Isa) -> Isa:
    """The same schedules, for any CPU that has the instruction set, with no extension."""
    plain = next(isa for isa in ISAS if isa.name == target.name)
    return replace(target, host="", extensions=(), dots=plain.dots, matrix_dots=())
