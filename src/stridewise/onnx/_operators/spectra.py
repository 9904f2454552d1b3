"""Fourier transforms and the determinant. NumPy computes all but STFT, on the host.

A signal's last axis holds a real value, or a real and an imaginary part.
"""

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, arange, constant
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import check_size, reserve
from stridewise.onnx._operators.table import Flag, Known, operator, single_axis


def _numbers(signal: Array) -> Array:
    if signal.ndim < 2 or signal.shape[-1] not in (1, 2):
        raise ShapeError("its signal must have at least two axes, and the last must have length 1 or 2")
    if signal.shape[-1] == 2:
        signal = np.ascontiguousarray(signal).view(f"c{2 * signal.itemsize}")
    return signal[..., 0]


def _parts(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers)[..., None].view(numbers.real.dtype)


def _transformed(x: Array, length: int, axis: int, inverse: int, onesided: int) -> Array:
    if length < 1:
        raise ShapeError(f"the length of its transform must be positive, not {length}")
    reserve((*x.shape[:axis], length, *x.shape[axis + 1 :], 2), x.real.dtype)
    if inverse:
        return _parts((np.fft.irfft if onesided else np.fft.ifft)(x, length, axis))
    if onesided and x.dtype.kind == "c":
        raise ValueError("only a real signal has a one-sided transform")
    return _parts((np.fft.rfft if onesided else np.fft.fft)(x, length, axis))


@operator("DFT", on_host=True, widens=True)
def dft(
    signal: Array,
    length: Array = None,
    axis: Array = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
    node: Node,
) -> Array:
    x, default = _numbers(signal), 1 if node.version < 20 else -2
    axis = single_axis(default if axis is None else np.asarray(axis).item(), signal.ndim)
    if axis == x.ndim:
        raise ShapeError("it cannot transform the last axis, which holds the real and imaginary parts")
    whole = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    return _transformed(x, whole if length is None else length.item(), axis, inverse, onesided)


@operator("STFT", widens=True)
def stft(
    signal: Array, step: Known, window: Array = None, length: Known | None = None, *, onesided: Flag = 1
) -> Array:
    signal, hop = signal[..., None] if signal.ndim == 2 else signal, step.item()
    if signal.ndim != 3 or signal.shape[2] not in (1, 2):
        raise ShapeError("its signal must have shape (batch, samples, 1 or 2)")
    batch, samples, parts = signal.shape
    points = length.item() if length is not None else samples if window is None else window.size
    if window is not None and window.shape != (points,):
        raise ShapeError(f"its window must be as long as its frames, which is {points}")
    if hop < 1 or not 0 < points <= samples:
        raise ShapeError(f"it cannot cut {samples} samples into frames of {points} at a step of {hop}")
    if onesided and parts == 2:
        raise ValueError("only a real signal has a one-sided transform")
    check_size([batch, (samples - points) // hop + 1, points, parts], np.dtype(np.float64), "its frames")
    # Rounded products can cancel to a bin of exactly 0, whose phase a vocoder would then compute as NaN.
    by_part = signal.transpose(2, 0, 1).astype(np.float64)
    y = sw.stft(by_part, points, hop, window=window, center=False, onesided=bool(onesided)).swapaxes(2, 3)
    if parts == 2:  # The second spectrum is multiplied by i.
        return y[0] + y[1, ..., ::-1] * constant([-1.0, 1.0])
    # Exporters spell a phase with `imaginary > 0`, so a negative mean would get -pi, and not atan2's pi.
    is_first_imaginary = arange(2 * y.shape[3]).reshape(-1, 2) == 1
    return np.where(is_first_imaginary, float(np.finfo(np.float32).tiny), y[0])


@operator("Det", on_host=True, widens=True)
def determinant(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError("it takes square matrices")
    reserve(x.shape[:-2], x.dtype)
    return np.linalg.det(x)
