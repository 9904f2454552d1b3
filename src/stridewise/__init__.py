"""Fast neural-network primitives for the arrays you already have.

The public interface is the names here and in `stridewise.models`, `stridewise.onnx`, `stridewise.torch` and
`stridewise.jax`. Every other module is private.
"""

# ruff: noqa: F403, F405
from typing import TYPE_CHECKING

from . import _pickles
from ._version import __version__
from .backends import forks as _forks
from .backends.cpu.runtime.threads import get_num_threads, set_num_threads
from .errors import DeviceError, DTypeError, ShapeError, TracingError
from .graph.compiled import compile
from .graph.devices import devices, to_device, to_numpy
from .graph.gradients import grad, value_and_grad
from .graph.pullbacks import vjp
from .ops import activations as _activations
from .ops import patterns as _patterns  # noqa: F401
from .ops.activations import *
from .runtime.profiling import profile
from .trace.trees import tree_map

__all__ = [
    "DTypeError",
    "DeviceError",
    "ShapeError",
    "TracingError",
    "__version__",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "batch_norm",
    "batch_norm_train",
    "compile",
    "conv",
    "conv_algorithms",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "cross_entropy",
    "ctc_loss",
    "devices",
    "dropout",
    "fold",
    "get_num_threads",
    "grad",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "istft",
    "layer_norm",
    "linear",
    "log_softmax",
    "logsumexp",
    "lp_pool",
    "matmul",
    "max_pool",
    "mel_filterbank",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "profile",
    "rms_norm",
    "rotate",
    "scaled_dot_product_attention",
    "scatter",
    "set_num_threads",
    "softmax",
    "spectrogram",
    "stft",
    "take",
    "to_device",
    "to_numpy",
    "tree_map",
    "unfold",
    "upsample",
    "value_and_grad",
    "vjp",
]
__all__ += _activations.__all__


def _publish(names: dict[str, object]) -> None:
    for name in names.keys() & __all__:
        if name.islower() and callable(names[name]):
            names[name].__module__ = __name__  # So a pickle names it as `stridewise.conv`, wherever it lies.
        globals().setdefault(name, names[name])


if TYPE_CHECKING:
    from .ops.public import *
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _forks.postponed:
            from .ops import public
        _publish(vars(public))
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})


_publish(globals())
_pickles.migrate_version_1()
