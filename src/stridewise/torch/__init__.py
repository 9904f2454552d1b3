"""`torch.compile(model, backend="stridewise")`, and `explain`, which says what then runs where."""

from stridewise.torch._backend import backend
from stridewise.torch._explain import explain

__all__ = ["backend", "explain"]
