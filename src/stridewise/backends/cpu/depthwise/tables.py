"""Where `conv.py` finds the axis."""

from .cuts import DepthwiseAxis

__all__ = ["DepthwiseAxis"]
