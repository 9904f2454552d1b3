"""pytest's options and markers for CUDA and HIP."""

import tempfile
from pathlib import Path

import pytest

MARKERS = {
    "gpu": "passes CuPy arrays or GPU tensors, so it runs only with --device cuda or hip",
    "cuda": "runs only with --device cuda",
    "shim": "looks into the shim, so it runs only with --shim",
}


def add(parser):
    parser.addoption("--shim", action="store_true", help="let the CPU stand in for --device cuda or hip")
    parser.addoption(
        "--keep-kernels", type=Path, metavar="DIR", help="plan for an H100 too, and write its kernels"
    )


def configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.pluginmanager.import_plugin("gpu_arrays")
    if config.getoption("--shim"):
        if left_out(config)["gpu"]:
            raise pytest.UsageError("--shim needs --device cuda or --device hip")
        import shim

        folder = tempfile.TemporaryDirectory(prefix="stridewise-shim-")
        config.add_cleanup(folder.cleanup)
        shim.install(config.getoption("--device"), folder.name)
    if kept := config.getoption("--keep-kernels"):
        import h100

        h100.keep_kernels(kept)


def left_out(config):
    device, has_shim = config.getoption("--device"), config.getoption("--shim")
    return {"gpu": device not in ("cuda", "hip"), "cuda": device != "cuda", "shim": not has_shim}
