"""Integer contractions that have no kernel of their own. Floats sum them exactly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...ir.dtypes import FLOAT32, FLOAT64
from ...ir.node import Node, apply
from ...primitives.contraction import LARGEST_FACTOR, Convolution, terms_of
from ...primitives.elementwise import cast

_MOST_FLOAT32_TERMS = 2**24 // LARGEST_FACTOR**2


def fits_float32(node: Node) -> bool:
    return terms_of(node) <= _MOST_FLOAT32_TERMS


def lower_in_floats(node: Node, lower: Callable[[Node], Node]) -> Node:
    """Winograd and the FFT would round. A sum too large for int32 wraps, as it would have in that type."""
    primitive, dtype = node.primitive, FLOAT32 if fits_float32(node) else FLOAT64
    if isinstance(primitive, Convolution):
        primitive = replace(primitive, algorithm="direct")
    y = lower(apply(primitive, *(cast(x, dtype) for x in node.inputs)))
    return cast(y if dtype == FLOAT32 else cast(y, np.dtype(np.int64)), node.dtype)
