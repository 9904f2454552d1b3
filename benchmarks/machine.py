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
    """The processor's name and widest vectors. Virtual machines often hide its generation."""
    with suppress(OSError):
        info = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"model name\s*: (.+)", info):
            vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
            return f"{name[1]} ({vectors})"
    return platform.machine()


def describe() -> dict[str, str | int]:
    return {"processor": processor(), "cores": usable_cores(), "system": platform.platform()}
