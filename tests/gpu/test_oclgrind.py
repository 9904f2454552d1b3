"""The GPU kernels in Oclgrind, a simulator that reports stray accesses, races and divergent barriers."""

import importlib
import inspect
import os
import pkgutil
import shutil
import subprocess
import sys

import devices
import pytest
from common import ROOT

from stridewise.backends import gpu
from stridewise.graph.devices import why_not

devices.require(why_not("opencl") if shutil.which("oclgrind") else "oclgrind is not installed")

pytestmark = [pytest.mark.cpu, pytest.mark.subprocess]

# It edits each kernel's text after the cache, so nothing that is planted is kept.
PROGRAM = """
import oclgrind_set, re
from stridewise.backends.gpu.drivers import opencl
text = opencl._text
opencl._text = lambda source: re.sub({pattern!r}, {replacement!r}, text(source))
oclgrind_set.main(*{arguments!r})
"""


def check(*arguments, pattern="", replacement=""):
    """Runs support/oclgrind_set.py, fails on any report, and gives the names of the kernels that ran."""
    program = PROGRAM.format(pattern=pattern, replacement=replacement, arguments=arguments)
    # Optimised, a stray read may vanish, and the code may hold operations that Oclgrind does not know.
    options = "--data-races", "--uniform-writes", "--max-errors", "5", "--build-options", "-cl-opt-disable"
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENCL_CTX"}
    done = subprocess.run(
        ["oclgrind", *options, sys.executable, "-c", program],
        cwd=ROOT / "tests/support",
        env=environment | {"PYOPENCL_NO_CACHE": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not done.stderr, done.stderr
    assert done.returncode == 0
    return set(done.stdout.split())


def every_kernel():
    modules = pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")
    for module in (module for module in modules if module.name.endswith(".kernel")):
        for name, function in inspect.getmembers(importlib.import_module(module.name), inspect.isfunction):
            if not name.startswith("_") and [*inspect.signature(function).parameters][:2] == ["k", "item"]:
                yield name


def test_every_kernel_is_clean_with_a_gpus_schedules():
    assert check("h100") == set(every_kernel())


def test_vector_kernels_are_clean():
    assert check("vectors") == set(every_kernel()) - {"tiled", "register_tile", "transposing", "joined"}


def test_an_item_too_many_fails_the_check():
    with pytest.raises(AssertionError, match="Invalid write of size 4 at global memory"):
        check("h100", "elementwise", pattern=r"(const bool r\d+ = r\d+) <", replacement=r"\1 <=")


def test_a_missing_barrier_fails_the_check():
    with pytest.raises(AssertionError, match="data race at local memory"):
        check("h100", "transposing", pattern=r"barrier\(\w+\)")
