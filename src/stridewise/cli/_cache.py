"""`stridewise cache`: the compiled kernels and the tuning records on disk."""

from stridewise.backends import cache
from stridewise.cli._terminal import count, printable
from stridewise.graph import records


def run(action: str | None) -> int:
    if action == "clear":
        removed = cache.clear() + records.clear()
        print(f"Removed {count(removed, 'file')} from {printable(str(cache.folder()))}")
    else:
        print(summary())
    return 0


def summary() -> str:
    entries, size = cache.usage()
    kernels = f"{printable(str(cache.folder()))} ({count(entries, 'file')}, {size / 1e6:.1f} MB)"
    return f"{kernels} and {count(tuned, 'tuning record')}" if (tuned := records.count()) else kernels
