"""Fast neural-network primitives for the arrays you already have.

The names here and in `stridewise.models` are the public interface. Every other module is private.
"""

from ._version import __version__
from .backends.cpu.threads import get_num_threads, set_num_threads
from .errors import DTypeError, ShapeError, TracingError
from .graph.autodiff import grad, value_and_grad, vjp
from .graph.compiled import compile
from .graph.profiling import profile
from .graph.trees import tree_map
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
from .ops.conv import conv, conv_algorithms, conv_grad_input, conv_grad_weight, conv_transpose
from .ops.indexing import take
from .ops.linear import linear, matmul
from .ops.losses import cross_entropy
from .ops.normalization import batch_norm, batch_norm_train, log_softmax, logsumexp, softmax
from .ops.padding import pad
from .ops.pooling import avg_pool, max_pool

__all__ = [
    "DTypeError",
    "ShapeError",
    "TracingError",
    "__version__",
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
    "elu",
    "gelu",
    "get_num_threads",
    "glu",
    "grad",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "logsumexp",
    "matmul",
    "max_pool",
    "mish",
    "pad",
    "prelu",
    "profile",
    "relu",
    "relu6",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "take",
    "tanh",
    "tree_map",
    "value_and_grad",
    "vjp",
]
