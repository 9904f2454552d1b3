"""`stridewise cache`: the kernels, the plans and the tuning records on disk."""

from typing import Any

from stridewise.cli._terminal import count, printable
from stridewise.frontend import cache_state, clear_cache


def run(action: str | None, **options: Any) -> int:
    if action == "warm":
        from stridewise.cli._warm import warm

        print(warm(**options))
    elif action == "clear":
        print(f"Removed {count(clear_cache(), 'file')} from {printable(cache_state().folder)}")
    else:
        print(summary())
    return 0


def summary() -> str:
    state = cache_state()
    kernels = f"{printable(state.folder)} ({count(state.files, 'file')}, {state.bytes / 1e6:.1f} MB)"
    return f"{kernels} and {count(tuned, 'tuning record')}" if (tuned := state.tuning_records) else kernels
