"""Conversions between float32 and the bits of the two 16-bit floats.

Where the target has no instruction they use integer arithmetic, since LLVM would call a helper that a JIT
cannot count on. None of the intermediate values is a float32 denormal, which a contraction flushes.
"""

from __future__ import annotations

from .builder import Value, select
from .program import Type

FORMATS = ("float16", "bfloat16")

_DROPPED = 23 - 10  # Mantissa bits that float32 has and float16 lacks.
_REBIAS = (127 - 15) << 23
_INFINITY = 0xFF << 23
_SMALLEST_NORMAL = (127 - 14) << 23
_TOO_LARGE = (127 + 16) << 23


def widen(bits: Value, storage: str) -> Value:
    wide = _widened(bits, storage)
    bits.k.widened[wide.key, storage] = bits
    return wide


def _widened(bits: Value, storage: str) -> Value:
    if storage == "float16" and bits.k.converts_halves:
        return bits.k.compute(Type("float32", bits.type.lanes), "widen_half", bits)
    bits = bits.cast("uint32")
    if storage == "bfloat16":
        return (bits << 16).bitcast("float32")
    magnitude = (bits & 0x7FFF) << _DROPPED
    denormal = (magnitude + _SMALLEST_NORMAL).bitcast("float32") - 2.0**-14
    wide = select(magnitude < 1 << 23, denormal.bitcast("uint32"), magnitude + _REBIAS)
    wide = select(magnitude >= 31 << 23, magnitude | _INFINITY, wide)
    return (wide | (bits & 0x8000) << 16).bitcast("float32")


def narrow(x: Value, storage: str) -> Value:
    """Rounds to the nearest, ties to even."""
    if (known := x.k.widened.get((x.key, storage))) is not None:
        return known
    if storage == "float16" and x.k.converts_halves:
        return x.k.compute(Type("uint16", x.type.lanes), "narrow_half", x)
    bits = x.bitcast("uint32")
    if storage == "bfloat16":
        return select(x != x, 0x7FC0, _round_off(bits, 16)).cast("uint16")
    magnitude = bits & 0x7FFFFFFF
    # Near 0.5 a float32 has a float16 denormal's spacing, so the addition itself rounds.
    denormal = (abs(x) + 0.5).bitcast("uint32") & 0x7FF
    small = select(magnitude < _SMALLEST_NORMAL, denormal, _round_off(magnitude - _REBIAS, _DROPPED))
    small = select(x != x, 0x7E00, select(magnitude >= _TOO_LARGE, 0x7C00, small))
    return (small | (bits >> 16) & 0x8000).cast("uint16")


def _round_off(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
