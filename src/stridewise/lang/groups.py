"""Work-items and work-groups: what GPU kernels are written with. All of them lie along one axis."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def when_group(k: Builder, condition: Value) -> Iterator[None]:
    """A branch for whole work-groups, which take no other. So its shared memory may overlay the others'."""
    k.program.overlays.append(len(k.program.shared))
    with k.when(condition):
        yield


def warp_size(k: Builder) -> Value:
    """A power of two: 1 on a device that cannot shuffle."""
    return k.read(k.index, "warp_size")


def item_by_warps(k: Builder) -> Value:
    """`item_in_group`, in a numbering by which each `warp_size` neighbours are a warp."""
    return k.read(k.index, "item_by_warps")


def shuffle_xor(x: Value, distance: Value) -> Value:
    """The `x` of the item whose number differs in that bit. The whole warp must reach it, and hold both."""
    element, bits = x.type.element, x.type.bits
    if bits < 32:
        return shuffle_xor(x.cast("int32"), distance).cast(element)
    if bits == 64:
        whole = x.bitcast("uint64")
        low, high = (shuffle_xor(half.cast("uint32"), distance) for half in (whole, whole >> 32))
        return (high.cast("uint64") << 32 | low.cast("uint64")).bitcast(element)
    return x.k.read(Type("int32"), "shuffle_xor", x.bitcast("int32"), distance).bitcast(element)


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
