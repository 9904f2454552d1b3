"""Fast neural-network primitives for the arrays you already have.

The names here and in `stridewise.models` are the public interface. Every other module is private.
"""

from ._version import __version__
from .backends.cpu.threads import get_num_threads, set_num_threads
from .errors import DeviceError, DTypeError, ShapeError, TracingError
from .graph.autodiff import grad, value_and_grad, vjp
from .graph.compiled import compile
from .graph.devices import devices, to_device, to_numpy
from .graph.profiling import profile
from .graph.trees import tree_map
from .ops import patterns as _patterns  # noqa: F401
from .ops.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    tanh,
)
from .ops.blocks import fold, pixel_shuffle, pixel_unshuffle, unfold
from .ops.conv import conv, conv_algorithms, conv_grad_input, conv_grad_weight, conv_transpose
from .ops.dropout import dropout
from .ops.indexing import scatter, take
from .ops.linear import linear, matmul
from .ops.losses import cross_entropy
from .ops.normalization import (
    batch_norm,
    batch_norm_train,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    logsumexp,
    softmax,
)
from .ops.padding import pad
from .ops.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, lp_pool, max_pool
from .ops.resize import grid_sample, upsample

__all__ = [
    "DTypeError",
    "DeviceError",
    "ShapeError",
    "TracingError",
    "__version__",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "batch_norm_train",
    "celu",
    "compile",
    "conv",
    "conv_algorithms",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "cross_entropy",
    "devices",
    "dropout",
    "elu",
    "fold",
    "gelu",
    "get_num_threads",
    "glu",
    "grad",
    "grid_sample",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "instance_norm",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "logsumexp",
    "lp_pool",
    "matmul",
    "max_pool",
    "mish",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "profile",
    "relu",
    "relu6",
    "scatter",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "take",
    "tanh",
    "to_device",
    "to_numpy",
    "tree_map",
    "unfold",
    "upsample",
    "value_and_grad",
    "vjp",
]
