"""Instruction sets: what schedules need to know about each, and which one this process uses."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

TRIPLE: str = llvm.get_process_triple()
ARCHITECTURE = TRIPLE.split("-")[0].replace("arm64", "aarch64")


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    registers: int  # Vector registers that a tile may fill.
    cpu: str  # LLVM's name for the least CPU that has it.
    features: str = ""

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
    name: str = llvm.get_host_cpu_name()
    return name


def _host_features() -> dict[str, bool]:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system.
        features = {}
    return features | ({"neon": True} if ARCHITECTURE == "aarch64" else {})


def _usable() -> list[Isa]:
    features = _host_features()
    return [isa for isa, needs in ISAS.items() if all(features.get(feature) for feature in needs)]


@functools.cache
def current() -> Isa:
    """The one that STRIDEWISE_ISA names, or else the host's best, tuned for the host's own CPU."""
    if _assumed:
        return _assumed
    usable = _usable()
    wanted = os.environ.get("STRIDEWISE_ISA", "").strip().lower()
    if not wanted:
        flags = (f"{'+' if present else '-'}{name}" for name, present in sorted(_host_features().items()))
        return replace(usable[0], cpu=host_cpu(), features=",".join(flags))
    for isa in usable:
        if isa.name == wanted:
            return isa
    cause = "is not supported by this CPU" if any(isa.name == wanted for isa in ISAS) else "is unknown"
    raise ValueError(
        f"STRIDEWISE_ISA={wanted} {cause}: use {' or '.join(isa.name for isa in usable)}, or unset it"
    )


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
    return replace(target, cpu=next(isa.cpu for isa in ISAS if isa.name == target.name), features="")
