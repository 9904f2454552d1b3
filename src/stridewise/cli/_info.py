"""`stridewise info`: what a bug report or a benchmark should say about this machine."""

import platform

import numpy as np

import stridewise as sw
from stridewise import models
from stridewise.backends import cpu
from stridewise.cli import _cache


def run() -> int:
    rows = {
        "Stridewise": sw.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        **cpu.describe(),
        "Threads": str(sw.get_num_threads()),
        "Kernel cache": _cache.summary(),
        "Models": ", ".join(models.names()),
    }
    width = max(map(len, rows))
    for title, value in rows.items():
        print(f"{title:{width}}  {value}")
    return 0
