"""The counter-based generator, written once for NumPy arrays and a kernel's values."""

from __future__ import annotations

from typing import Any

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 13  # The fewest that its authors found to pass the BigCrush tests.


def threefry(counter0: Any, counter1: Any, key0: Any, key1: Any) -> Any:
    """The first word of Threefry-2x32 (Salmon and others, 2011). All four inputs are uint32."""
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    a, b = counter0 + key0, counter1 + key1
    for done in range(1, _ROUNDS + 1):
        rotation = _ROTATIONS[(done - 1) % len(_ROTATIONS)]
        a = a + b
        b = (b << rotation | b >> 32 - rotation) ^ a
        if done % 4 == 0:
            a, b = a + keys[done // 4 % 3], b + keys[(done // 4 + 1) % 3] + done // 4
    return a
