"""Pointers. An array's storage type may be narrower than the type that a kernel computes in."""

from __future__ import annotations

from dataclasses import dataclass

from . import half
from .builder import Builder, Int, Value
from .program import ANY_LANE, INDEX, POINTER, Type

_STORED_AS = {"bool": "uint8", "float16": "uint16", "bfloat16": "uint16"}
# The prefetch distance: about what one core has in flight from memory.
_PREFETCH_BYTES = 2048


def compute_element(storage: str) -> str:
    """The type in which values of a storage type are held in registers."""
    return "float32" if storage in half.FORMATS else storage


@dataclass(frozen=True, eq=False)
class Pointer:
    address: Value
    storage: str
    # For a sequential pass over more than the last-level cache: loads prefetch, and stores are non-temporal.
    streams: bool = False

    def __add__(self, elements: Int) -> Pointer:
        offset = self.address.k.convert(elements)
        if offset.literal == 0:
            return self
        moved = self.address.k.compute(POINTER, "offset", self.address, offset, detail=self._stored_as)
        return Pointer(moved, self.storage, self.streams)

    def load(self, lanes: int = 1, count: Int | None = None) -> Value:
        """A vector of which only the first `count` lanes touch memory. The others hold any value."""
        k = self.address.k
        if self.streams and lanes > 1 and count is None:
            for line in range(0, lanes * self.itemsize, 64):
                (self.viewed_as("uint8") + (_PREFETCH_BYTES + line)).prefetch()
        if isinstance(count, Value):
            value = k.read(Type(self._stored_as, lanes), "load_first", self.address, count)
        else:
            count = count or lanes
            value = k.read(Type(self._stored_as, count), "load", self.address)
            value = value.shuffle([lane if lane < count else ANY_LANE for lane in range(lanes)])
        return self._widened(value)

    def gather(self, offsets: Value, present: Value) -> Value:
        """One element for each lane of `offsets`. A lane that is not `present` reads nothing, and is 0."""
        type = Type(self._stored_as, offsets.type.lanes)
        return self._widened(self.address.k.read(type, "gather", self.address, offsets, present))

    def _widened(self, value: Value) -> Value:
        return half.widen(value, self.storage) if self.storage in half.FORMATS else value.cast(self.storage)

    def store(self, value: Value, count: Int | None = None) -> None:
        """Writes the first `count` lanes."""
        if value.type.element != compute_element(self.storage):
            raise TypeError(f"a kernel stores {value.type.element} into {self.storage}: cast it")
        stored = self._stored_as
        value = half.narrow(value, self.storage) if self.storage in half.FORMATS else value.cast(stored)
        if isinstance(count, Value):
            value.k.do("store_first", self.address, value, count)
        elif self.streams and count is None and value.type.lanes > 1:
            k, alignment = value.k, min(value.type.lanes * value.type.bits // 8, 64)
            with k.when(k.compute(INDEX, "address", self.address) & alignment - 1 == 0):
                k.do("stream", self.address, value, detail=alignment)
            with k.otherwise():
                k.do("store", self.address, value)
        else:
            value.k.do("store", self.address, value.shuffle(range(count or value.type.lanes)))

    def prefetch(self, to_write: bool = False, once: bool = False) -> None:
        """A hint, which is safe at any address. A line that is used `once` may skip the outer caches."""
        self.address.k.do("prefetch", self.address, detail=(to_write, once))

    def viewed_as(self, storage: str) -> Pointer:
        return Pointer(self.address, storage)

    def follow(self, storage: str) -> Pointer:
        """The pointer that is stored here."""
        return Pointer(self.viewed_as("pointer").load(), storage)

    @property
    def itemsize(self) -> int:
        return Type(self._stored_as).bits // 8

    @property
    def _stored_as(self) -> str:
        return _STORED_AS.get(self.storage, self.storage)


def local_array(k: Builder, element: str, length: int) -> Pointer:
    """A little memory of this thread's own, for values that a loop must index."""
    address = k.register(POINTER)
    k.program.arrays.append((address, Type(element, length)))
    return Pointer(Value(k, address), element)
