"""Runs ONNX models. `load` gives a `Session`, and `replace_onnxruntime` stands in for ONNX Runtime.

A model becomes a function over the public operations, so it is fused and planned as any other.
ONNX Runtime's own names, such as `InferenceSession`, are here too, and load when one is first used.
"""

from typing import TYPE_CHECKING, Any

from stridewise import frontend
from stridewise.onnx._errors import ModelError, UnsupportedError
from stridewise.onnx._session import Session, load

__all__ = ["ModelError", "Session", "UnsupportedError", "load", "replace_onnxruntime"]


def replace_onnxruntime() -> None:
    """From now on, in this process, `import onnxruntime` gives Stridewise's version of its interface.

    Call it before importing the packages that use ONNX Runtime. The real one need not be installed.
    """
    with frontend.forks_postponed:
        from stridewise.onnx._replace import install
    install()


if TYPE_CHECKING:
    from stridewise.onnx._interface import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if not name.startswith("_"):
            with frontend.forks_postponed:
                from stridewise.onnx import _interface
            if name in _interface.__all__:
                return getattr(_interface, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
