"""Plans in the disk cache, so that a new process neither traces a model nor runs the passes.

An entry is one class of sizes, as two lines: its guards and arithmetic, and its template. Those of one kind
of call are numbered from 0. A plan names its kernels, and holds the graph that packs each constant from the
model's weights, but not the weights.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from io import BufferedReader
from typing import Any, TypeVar

import numpy as np

from ..backends import cache
from ..backends.cpu.runtime import compile_threads, threads
from ..ir.devices import Device
from ..ir.nested import leaves, mapped
from ..ir.node import Constant, Host, Node, apply
from .encoding import UnencodableError, decode, encode
from .program import backend_of
from .size_classes import PlanCache, SizeClass, Sizes

T = TypeVar("T")

_MOST_CLASSES = 256  # Of one kind.
_MOST_BYTES = 8 << 20  # A larger plan holds big tables, and would push many kernels out.
_CHUNK_BYTES = 1 << 20
_NARROW_TYPES = ("int8", "uint8", "bfloat16")  # Plans with these depend on the device's dot products.


def digest(arrays: Iterable[Host]) -> str:
    """SHA-256 of their bytes, a chunk at a time so that threads can share the work."""
    flat = (np.ravel(array).view(np.uint8) for array in arrays)
    chunks = [x[start : start + _CHUNK_BYTES] for x in flat for start in range(0, len(x), _CHUNK_BYTES)]
    return _digest(lambda chunk: chunk, chunks, sum(map(len, chunks)))


def read_with_digest(file: BufferedReader, size: int) -> tuple[Host, str]:
    """A file's first bytes, and their `digest`. One thread reads while the others hash."""
    data, lock = np.empty(size, np.uint8), threading.Lock()

    def read(start: int) -> Host:
        chunk = data[start : start + _CHUNK_BYTES]
        with lock:
            file.seek(start)
            if file.readinto(chunk.data) < len(chunk):
                raise OSError(f"{file.name!r} was cut short while it was read")
        return chunk

    return data, _digest(read, range(0, size, _CHUNK_BYTES), size)


def _digest(chunk_of: Callable[[T], Host], items: Sequence[T], size: int) -> str:
    most = threads.get_num_threads() if size > _CHUNK_BYTES else 0
    digests = compile_threads.side_by_side(lambda x: hashlib.sha256(chunk_of(x).data).digest(), items, most)
    return hashlib.sha256(b"".join(digests)).hexdigest()


class Weights:
    """A model's arrays, which nobody will edit. They are not copied, and plans share their packed forms."""

    def __init__(self, arrays: Sequence[Host], fingerprint: str | None = None) -> None:
        """A `fingerprint` stands for the arrays' values. With none, they are hashed for the first plan."""
        self._nodes = {id(array): apply(Constant(array)) for array in arrays}
        self._arrays, self._fingerprint = arrays, fingerprint
        self.nbytes = sum(array.nbytes for array in arrays)
        self.dtypes = {array.dtype for array in arrays}

    def node(self, array: Host) -> Node:
        return self._nodes[id(array)]

    @property
    def nodes(self) -> list[Node]:
        return list(map(self.node, self._arrays))

    @property
    def fingerprint(self) -> str:
        if self._fingerprint is None:
            specs = np.frombuffer(repr([node.spec for node in self.nodes]).encode(), np.uint8)
            self._fingerprint = digest([specs, *self._arrays])
        return self._fingerprint


class PlanStore:
    """For one function of the weights, which the repr of `name` and this package's source determine.

    `load` readies what was planned, and raises LookupError if one of its kernels has left the cache.
    """

    def __init__(self, name: object, weights: Weights, precision: str, load: Callable[[Any], object]) -> None:
        self._name, self._weights, self._precision, self._load = name, weights, precision, load
        self._read = PlanCache[dict[int, tuple[bytes, SizeClass]]]()

    def classes(self, kind: Hashable) -> Iterator[SizeClass]:
        return (known for _, known in self._entries(kind))

    def find(self, kind: Hashable, sizes: Sizes) -> tuple[SizeClass, Any] | None:
        for known in self.classes(kind):
            if found := known.at(sizes):
                with contextlib.suppress(LookupError):
                    self._load(found[0])
                    return known, found[0]
        return None

    def add(self, kind: Hashable, new: SizeClass) -> None:
        """If two processes take the same number, one plan is lost, and a later process adds it again."""
        given = self._given(kind)
        try:
            head, template = encode((new.fixed, new.function), given), encode(new.template(), given)
        except UnencodableError:  # As a plan with a vendor's library, or for PyTorch's autograd.
            return
        heads = [head for head, _ in self._entries(kind)]
        if head not in heads and len(heads) < _MOST_CLASSES and len(head) + len(template) < _MOST_BYTES:
            cache.write(f"{self._key(kind)}_{len(heads)}", head + b"\n" + template, cache.PLAN)

    def _entries(self, kind: Hashable) -> Iterator[tuple[bytes, SizeClass]]:
        """Each one's first line, and its class. A template is decoded when a size first needs it."""
        key, given = self._key(kind), self._given(kind)
        read = self._read.get(key) or self._read.keep(key, {})
        for number in range(_MOST_CLASSES):
            if number not in read:
                if (data := cache.read(f"{key}_{number}", cache.PLAN)) is None:
                    return
                head, _, rest = data.partition(b"\n")
                template = functools.cache(functools.partial(decode, rest, given))
                read[number] = head, SizeClass._make((*decode(head, given), template))
            yield read[number]

    def _given(self, kind: Hashable) -> list[Any]:
        return [*self._weights.nodes, *(leaf for leaf in leaves(kind) if isinstance(leaf, Device))]

    def _key(self, kind: Hashable) -> str:
        types = {self._precision, *(dtype.name for dtype in self._weights.dtypes)}
        is_narrow = not types.isdisjoint(_NARROW_TYPES)
        targets = mapped(kind, lambda x: x.backend.target(is_narrow) if isinstance(x, Device) else x)
        function = self._name, self._weights.fingerprint, self._precision
        return cache.plan_key("plan", *function, backend_of(None).target(is_narrow), targets)
