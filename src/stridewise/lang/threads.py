"""Atomics, foreign calls and the floating-point mode: what a CPU runtime is written with."""

from __future__ import annotations

from .builder import Builder, Int, Value
from .memory import Pointer
from .program import INDEX, Type


class Atomic:
    """A 64-bit word that threads share. `store` releases; the rest are sequentially consistent."""

    def __init__(self, word: Pointer) -> None:
        self._address, self._k = word.address, word.address.k

    def load(self) -> Value:
        return self._k.read(INDEX, "atomic_load", self._address)

    def store(self, value: Int) -> None:
        self._k.do("atomic_store", self._address, self._k.convert(value))

    def add(self, value: Int) -> Value:
        """Returns the value from before, as `exchange` does."""
        return self._k.read(INDEX, "atomic_update", self._address, self._k.convert(value), detail="add")

    def exchange(self, value: Int) -> Value:
        return self._k.read(INDEX, "atomic_update", self._address, self._k.convert(value), detail="xchg")

    def replace(self, old: Int, new: Int) -> Value:
        """Writes `new` if the word still holds `old`, and says whether it did."""
        k = self._k
        return k.read(Type("bool"), "compare_exchange", self._address, k.convert(old), k.convert(new))


def call(function: Pointer, *arguments: Pointer | Value) -> None:
    """Calls the C function whose address is stored at `function`, and ignores its result."""
    values = (a.address if isinstance(a, Pointer) else a for a in arguments)
    function.address.k.do("call", function.follow("uint8").address, *values)


def pause(k: Builder) -> None:
    """Tells the core that this thread is spinning."""
    k.do("pause")


def float_mode(k: Builder) -> Value:
    """This thread's floating-point control register."""
    return k.read(INDEX, "get_float_mode")


def set_float_mode(mode: Value) -> None:
    mode.k.do("set_float_mode", mode)
