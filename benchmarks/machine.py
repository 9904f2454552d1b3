"""The hardware and software that a timing was taken on."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

PACKAGES = [
    "stridewise",
    "numpy",
    "llvmlite",
    "torch",
    "timm",
    "onnxruntime",
    "openvino",
    "jax",
    "pyopencl",
    "tinygrad",
]
VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2"}


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    installed = {package: version for package in PACKAGES if (version := installed_version(package))}
    return {"python": platform.python_version(), **installed}


def processor() -> str:
    """Its name, and from LLVM its generation, which virtual machines often leave out of the name."""
    from llvmlite.binding import get_host_cpu_name

    name = platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    vectors = next((title for flag, title in VECTORS.items() if flag in features()), platform.machine())
    return f"{name} ({get_host_cpu_name()}, {vectors})"


def features() -> set[str]:
    from llvmlite.binding import get_host_cpu_features

    with suppress(RuntimeError):  # LLVM cannot list them on every system.
        return {name for name, present in get_host_cpu_features().items() if present}
    return set()


def describe() -> dict[str, str | int]:
    return {"processor": processor(), "cores": usable_cores(), "system": platform.platform()}
