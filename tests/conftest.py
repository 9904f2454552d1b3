"""Every test runs with a kernel cache of its own, and with poisoned results and buffers."""

import gc
import hashlib
import math
import os
import sys
import tempfile
import zlib
from dataclasses import replace

import devices
import fences
import gpu_options
import numpy as np
import pocl
import pytest

from stridewise.backends import cache
from stridewise.backends.cpu import isa
from stridewise.backends.cpu.runtime import arenas
from stridewise.ir.dots import BFLOAT16, INT8, INT16, MIXED_INT8
from stridewise.runtime import recycling, size_classes
from stridewise.runtime.program import Program


def pytest_addoption(parser):
    parser.addoption(
        "--schedules",
        choices=[*(target.name for target in isa.ISAS), "h100"],
        help="use this target's vector width and tiles, but compile them for the one that runs the tests",
    )
    parser.addoption("--device", default="cpu", help="run every plan there, and leave out tests of the CPU")
    gpu_options.add(parser)
    parser.addoption("--sample", type=int, default=1, help="run about one in so many tests, chosen by name")
    parser.addoption(
        "--symbolic", action="store_true", help="plan every size as a symbol, from the first call"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--draws", type=float, default=1, help="multiply the cases of each property test")


class VaryingKind(size_classes._Kind):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.varying.update(range(len(sizes)))


def pytest_configure(config):
    if "STRIDEWISE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="stridewise-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["STRIDEWISE_CACHE_DIR"] = folder.name
    gpu_options.configure(config)
    if config.getoption("--symbolic"):
        size_classes._Kind = VaryingKind
    if config.getoption("--device") != "cpu":
        devices.install(config.getoption("--device"), like_h100=config.getoption("--schedules") == "h100")
    elif name := config.getoption("--schedules"):
        wanted = next(target for target in isa.ISAS if target.name == name)
        # The dot products of that set's best CPUs too, as the kernel language spells them out.
        shape = {"vector_bytes": wanted.vector_bytes, "registers": wanted.registers}
        dots = wanted.extended(isa.EXTENSIONS.get(name, ())).dots
        target = replace(isa.current(), **shape, extensions=(), dots=dots, matrix_dots=())
        isa.current = lambda: target


def pytest_collection_modifyitems(config, items):
    is_quick, is_elsewhere = not config.getoption("--slow"), config.getoption("--device") != "cpu"
    left_out = {"slow": is_quick, "cpu": is_elsewhere, "large": is_quick and is_elsewhere}
    left_out["subprocess"] = is_elsewhere or config.getoption("--symbolic") or config.getoption("--schedules")
    left_out |= gpu_options.left_out(config)

    def is_kept(item):
        """Each choice of schedules has a sample of its own."""
        digest = hashlib.sha256(f"{config.getoption('--schedules')} {item.nodeid}".encode()).digest()
        is_sampled = int.from_bytes(digest) % config.getoption("--sample") == 0
        return is_sampled and not any(left_out.get(marker.name) for marker in item.iter_markers())

    kept = {item: is_kept(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not kept[item]])
    items[:] = filter(kept.get, items)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection spends half a second on PyTorch's and JAX's modules.


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("draws"):
        metafunc.fixturenames.append("draw")
        metafunc.parametrize("draw", range(math.ceil(marker.args[0] * metafunc.config.getoption("--draws"))))


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so each case repeats and no two are alike."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def _quick_compiler(monkeypatch, request):
    uses_opencl = "stridewise.backends.gpu.drivers.opencl" in sys.modules
    if uses_opencl and not request.node.get_closest_marker("large"):
        pocl.hurry(monkeypatch)


@pytest.fixture(autouse=True)
def forget_plans(monkeypatch):
    """A test finds only the plans that it has stored itself, since it last called this."""
    plan_key = cache.plan_key

    def forget():
        token = os.urandom(16)
        monkeypatch.setattr(cache, "plan_key", lambda *details: plan_key(*details, token))

    forget()
    return forget


DOTS = {"vnni": (MIXED_INT8, INT16, BFLOAT16), "arm": (INT8, BFLOAT16), "avx2": (INT16,), "none": ()}
# For a host without it: AVX-512's schedules, with every instruction and the matrix registers spelled out.
AMX = {"vector_bytes": 64, "registers": 32, "extensions": ()}
AMX |= {"dots": DOTS["vnni"], "matrix_dots": (MIXED_INT8, BFLOAT16)}


@pytest.fixture(params=[*DOTS, "amx"])
def dots(monkeypatch, request):
    """Plans take the widening dot products of such a CPU: the host's own instructions, where it has them."""
    target = isa.current()
    if request.param != "amx":
        target = replace(target, dots=DOTS[request.param], matrix_dots=())
    elif not target.matrix_dots:
        target = replace(target, **AMX)
    monkeypatch.setattr(isa, "current", lambda: target)
    return request.param


@pytest.fixture
def fixed_sizes(monkeypatch):
    """Undoes `--symbolic`, for a test of what only a known length allows."""
    monkeypatch.setattr(size_classes, "_Kind", VaryingKind.__base__)


@pytest.fixture
def on_cpu(request):
    return request.config.getoption("--device") == "cpu"


@pytest.fixture(autouse=True)
def poison(monkeypatch, request):
    """Memory that a kernel forgets to write reads as NaN, not as the last call's right answer.

    In tests of kernels, each launch is also tried between guard pages.
    """
    if request.node.get_closest_marker("kernels"):
        fences.install(monkeypatch)
    borrow, allocate, recycled_bytes = arenas.borrow, Program.allocate, recycling.recycled_bytes

    def poisoned_arena(size):
        arena, free_list = borrow(size)
        arena[:size] = 0xFF
        return arena, free_list

    def poisoned_results(program, count=None):
        results = allocate(program, count)
        for result in (result for result in results if isinstance(result, np.ndarray)):
            result[...] = 85 if result.dtype.kind in "biu" else np.nan
        return results

    def poisoned_bytes(count):
        block = recycled_bytes(count)
        block[:] = 0xFF
        return block

    monkeypatch.setattr(recycling, "recycled_bytes", poisoned_bytes)
    monkeypatch.setattr(arenas, "borrow", poisoned_arena)
    monkeypatch.setattr(Program, "allocate", poisoned_results)
