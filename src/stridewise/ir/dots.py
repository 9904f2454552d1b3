"""The widening dot products.

A *word* is 32 bits that hold a few narrow values. A dot product multiplies two words member by member, and
adds the products to one 32-bit sum. A word has the type of that sum, so a kernel that multiplies words is the
float32 kernel with one other instruction.
"""

from __future__ import annotations

from typing import NamedTuple


class Dot(NamedTuple):
    """The types of the members of the two words."""

    x: str
    w: str

    @property
    def group(self) -> int:
        """The members of a word."""
        return 4 if self.x.endswith("int8") else 2

    @property
    def element(self) -> str:
        """The type of the sums and the words."""
        return "float32" if self == BFLOAT16 else "int32"


MIXED_INT8, INT8 = Dot("uint8", "int8"), Dot("int8", "int8")
INT16, BFLOAT16 = Dot("int16", "int16"), Dot("bfloat16", "bfloat16")
