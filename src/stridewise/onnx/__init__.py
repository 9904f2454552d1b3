"""Runs ONNX models. `load` gives a `Session`, which is called as ONNX Runtime's is.

A model becomes a function over the public operations, so it is fused and planned as any other.
"""

from stridewise.onnx._errors import ModelError, UnsupportedError
from stridewise.onnx._session import Session, load

__all__ = ["ModelError", "Session", "UnsupportedError", "load"]
