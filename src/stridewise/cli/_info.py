"""`stridewise info`: what a bug report or a benchmark should say about this machine."""

import platform

import numpy as np

import stridewise as sw
from stridewise import models
from stridewise.cli import _cache
from stridewise.cli._terminal import printable
from stridewise.frontend import describe_machine


def run() -> int:
    cpu, gpus = describe_machine()
    rows = {
        "Stridewise": sw.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        **cpu,
        "Threads": str(sw.get_num_threads()),
        **{f"Device {name}": printable(status) for name, status in gpus.items()},
        "Kernel cache": _cache.summary(),
        "Models": ", ".join(models.names()),
    }
    width = max(map(len, rows))
    for title, value in rows.items():
        print(f"{title:{width}}  {value}")
    return 0
