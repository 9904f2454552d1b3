"""A progress bar on stderr, for lists long enough to need one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

# Fewer images than this are done before a bar could be read, and spare the import of tqdm.
_LONG_LIST = 10

Advance = Callable[[], AbstractContextManager[object]]


@contextmanager
def progress(total: int, unit: str) -> Iterator[Advance]:
    """Give a `step`. Print each item's result inside `with step():`, which counts it and lifts the bar."""
    if total < _LONG_LIST or not sys.stderr.isatty():
        yield nullcontext
        return
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:  # The work does not depend on the bar.
        yield nullcontext
        return

    with tqdm(total=total, unit=unit, leave=False, file=sys.stderr) as bar:

        @contextmanager
        def step() -> Iterator[None]:
            bar.update()
            bar.clear()
            yield
            bar.refresh()

        yield step
