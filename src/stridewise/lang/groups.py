"""Work-items and work-groups: what GPU kernels are written with. All of them lie along one axis."""

from __future__ import annotations

from .builder import Builder, Value
from .memory import Pointer
from .program import POINTER, Type


def group_number(k: Builder) -> Value:
    return k.read(k.index, "group")


def item_in_group(k: Builder) -> Value:
    return k.read(k.index, "item")


def shared_array(k: Builder, element: str, length: int) -> Pointer:
    """Memory that a work-group shares. What one work-item writes, the others see after a `barrier`."""
    address = k.register(POINTER)
    k.program.shared.append((address, Type(element, length)))
    return Pointer(Value(k, address), element)


def barrier(k: Builder) -> None:
    """Every work-item of the work-group must reach it."""
    k.do("barrier")


def multiply_high(a: Value, b: Value) -> Value:
    """The upper half of the product of two uint32."""
    return a.k.compute(a.type, "multiply_high", a, b)


def claim(word: Pointer, mark: Value) -> Value:
    """Compare-and-swap of an int32 from 0 to `mark`. It is true for one work-item of the whole launch."""
    return mark.k.read(Type("bool"), "claim", word.address, mark.cast("int32"))


def next_word(k: Builder) -> Value:
    """The kernel's next integer argument."""
    return k.read(k.index, "word")
