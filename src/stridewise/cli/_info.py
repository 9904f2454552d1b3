"""`stridewise info`: what a bug report or a benchmark should say about this machine."""

import platform

import numpy as np

import stridewise as sw
from stridewise import models
from stridewise.backends import cpu
from stridewise.backends.gpu.drivers import vendors
from stridewise.cli import _cache
from stridewise.cli._terminal import printable
from stridewise.errors import DeviceError


def run() -> int:
    rows = {
        "Stridewise": sw.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        **cpu.describe(),
        "Threads": str(sw.get_num_threads()),
        **{f"Device {name}": _status(name) for name in vendors.NAMES},
        "Kernel cache": _cache.summary(),
        "Models": ", ".join(models.names()),
    }
    width = max(map(len, rows))
    for title, value in rows.items():
        print(f"{title:{width}}  {value}")
    return 0


def _status(name: str) -> str:
    try:
        status = vendors.default(name).properties.name
    except DeviceError as error:
        status = f"unavailable, as {error}"
    return printable(". ".join(filter(None, (status, vendors.CAVEATS.get(name)))))
