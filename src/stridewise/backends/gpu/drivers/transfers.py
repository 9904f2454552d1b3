"""One kernel that makes many copies on the GPU, or stores numbers there, all named in its parameters.

The runtime takes parameters by value. So unlike a copy from the host's memory it never waits for the stream,
and a captured graph keeps the numbers.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

from ....ir.layout import ceil_div
from ....lang.dialects import Dialect
from ... import cache
from ..driver import Source
from .streams import StreamDriver

_ENTRIES = 128  # Of 24 bytes each. A kernel's parameters may take 4 KB.
_GROUP_SIZE = 256
# A work-group copies about this much, in eight turns of 16 bytes for each work-item. Two groups for each
# compute unit of a large GPU fill its memory's bandwidth.
_GROUP_BYTES, _MOST_PARTS = 8 * 16 * _GROUP_SIZE, 256

_TEXT = """\
typedef struct {{
  long long sources[{entries}]; long long targets[{entries}]; long long sizes[{entries}]; long long parts;
}} {name}_numbers;
struct alignas(16) {name}_pair {{ long long first, second; }};
{head}({name}_numbers numbers) {{
  unsigned parts = numbers.parts, entry = {group} / parts;
  long long source = numbers.sources[entry], target = numbers.targets[entry], size = numbers.sizes[entry];
  long long first = {group} % parts * {size} + {item}, step = parts * {size};
  long long pairs = (source | target) & 15 ? 0 : size / 16;
  if (!size && !first) *(long long *)target = source;
  for (long long i = first; i < pairs; i += step)
    (({name}_pair *)target)[i] = ((const {name}_pair *)source)[i];
  for (long long i = 16 * pairs + first; i < size; i += step) ((char *)target)[i] = ((const char *)source)[i];
}}
"""


class _Numbers(ctypes.Structure):
    _fields_ = (*((name, c_int64 * _ENTRIES) for name in ("sources", "targets", "sizes")), ("parts", c_int64))


@functools.cache
def _name(dialect: str) -> str:
    return cache.key("transfer", dialect, _TEXT, _ENTRIES, _GROUP_SIZE)


def source(dialect: Dialect) -> Source:
    name, group, item = _name(dialect.name), dialect.operations["group"], dialect.operations["item"]
    head = dialect.kernel.format(group=_GROUP_SIZE, name=name)
    parts = {"name": name, "head": head, "group": group, "item": item}
    return Source(name, functools.partial(_TEXT.format, entries=_ENTRIES, size=_GROUP_SIZE, **parts))


class Transfers:
    """Copies of these sizes in bytes. For a size of 0, the source is itself the 8 bytes to store.

    It serves one thread at a time.
    """

    def __init__(self, driver: StreamDriver, sizes: Sequence[int]) -> None:
        self._launch, self._batches = driver.runtime.launch, []
        for start in range(0, len(sizes), _ENTRIES):
            (self._kernel,), some = driver.kernels([source(driver.dialect)]), sizes[start : start + _ENTRIES]
            numbers = _Numbers(parts=min(ceil_div(max(1, *some), _GROUP_BYTES), _MOST_PARTS))
            numbers.sizes[: len(some)] = some
            self._batches.append((start, len(some), numbers, c_void_p(ctypes.addressof(numbers))))

    def run(self, sources: Sequence[int], targets: Sequence[int], stream: int) -> None:
        for start, count, numbers, place in self._batches:
            numbers.sources[:count] = sources[start : start + count]
            numbers.targets[:count] = targets[start : start + count]
            self._launch(self._kernel, count * numbers.parts, _GROUP_SIZE, ctypes.addressof(place), stream)
