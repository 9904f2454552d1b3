"""Matrix products."""

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array
from stridewise.onnx._operators.table import Flag, operator


@operator("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@operator("Gemm", widens=True)
def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Array:
    if b.ndim != 2:
        raise ShapeError("its second input must have two axes")
    y = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        np.broadcast_to(c, y.shape)  # Raises unless it is `c` alone that broadcasts.
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype)


@operator("Einsum")
def einsum(*inputs: Array, equation: str) -> Array:
    return np.einsum(equation, *inputs)
