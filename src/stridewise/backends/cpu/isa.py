"""Instruction sets: what schedules need to know about each, and which one this process uses.

Loading LLVM takes 50 MB, so it is asked about the host only where Linux does not describe that.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple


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
        features = frozenset({"bmi1": "bmi", "abm": "lzcnt"}.get(f, f) for f in fields["flags"].split())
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
    return _Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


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

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


# Best first, with the features that a host must have.
ISAS = {
    Isa("avx512", 64, 32, "x86-64-v4"): ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    Isa("avx2", 32, 16, "x86-64-v3"): ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"),
    Isa("neon", 16, 32, "generic"): ("neon",),
    Isa("generic", 16, 15, ""): (),  # With no fused multiply-add, the 16th register holds the product.
}
_FAMILIES = {"x86_64": ("avx512", "avx2"), "aarch64": ("neon",)}

_assumed: Isa | None = None


def host_cpu() -> str:
    return _HOST.cpu


def _usable() -> list[Isa]:
    features = _HOST.features | ({"neon"} if ARCHITECTURE == "aarch64" else set())
    return [isa for isa, needs in ISAS.items() if features.issuperset(needs)]


@functools.cache
def current() -> Isa:
    """The one that STRIDEWISE_ISA names, or else the host's best, tuned for the host's own CPU."""
    if _assumed:
        return _assumed
    usable = _usable()
    wanted = os.environ.get("STRIDEWISE_ISA", "").strip().lower()
    if not wanted:
        return replace(usable[0], host=" ".join([host_cpu(), *sorted(_HOST.features)]))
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
    """The same schedules, for any CPU that has the instruction set."""
    return replace(target, host="")
