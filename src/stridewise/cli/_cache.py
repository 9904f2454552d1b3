"""`stridewise cache`: the compiled kernels on disk."""

from stridewise.backends.cpu import cache
from stridewise.cli._terminal import count, printable


def run(action: str | None) -> int:
    if action == "clear":
        print(f"Removed {count(cache.clear(), 'file')} from {printable(str(cache.folder()))}")
    else:
        print(summary())
    return 0


def summary() -> str:
    entries, size = cache.usage()
    return f"{printable(str(cache.folder()))} ({count(entries, 'file')}, {size / 1e6:.1f} MB)"
