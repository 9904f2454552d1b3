"""`stridewise cache`: the compiled kernels and the tuning records on disk."""

from typing import Any

from stridewise.backends import cache
from stridewise.cli._terminal import count, printable
from stridewise.runtime import records


def run(action: str | None, **options: Any) -> int:
    if action == "warm":
        from stridewise.cli._warm import warm

        print(warm(**options))
    elif action == "clear":
        removed = cache.clear() + records.clear()
        print(f"Removed {count(removed, 'file')} from {printable(str(cache.folder()))}")
    else:
        print(summary())
    return 0


def summary() -> str:
    entries, size = cache.usage()
    kernels = f"{printable(str(cache.folder()))} ({count(entries, 'file')}, {size / 1e6:.1f} MB)"
    tuned = records.count()
    return f"{kernels} and {count(tuned, 'tuning record')}" if tuned else kernels
