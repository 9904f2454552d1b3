"""Fourier transforms and the determinant, which NumPy computes on the host.

A signal's last axis holds a real value, or a real and an imaginary part.
"""

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import reserve
from stridewise.onnx._operators.table import Flag, operator, single_axis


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


@operator("STFT", on_host=True, widens=True)
def stft(
    signal: Array, step: Array, window: Array = None, length: Array = None, *, onesided: Flag = 1
) -> Array:
    x, step = _numbers(signal[..., None] if signal.ndim == 2 else signal), step.item()
    if x.ndim != 2:
        raise ShapeError("its signal must have shape (batch, samples, 1 or 2)")
    length = length.item() if length is not None else x.shape[1] if window is None else window.size
    if window is not None and window.shape != (length,):
        raise ShapeError(f"its window must be as long as its frames, which is {length}")
    if step < 1 or not 0 < length <= x.shape[1]:
        raise ShapeError(f"it cannot cut {x.shape[1]} samples into frames of {length} at a step of {step}")
    frames = np.lib.stride_tricks.sliding_window_view(x, length, 1)[:, ::step]
    reserve(frames.shape, np.result_type(frames, np.float64), "its frames")
    # Rounded products can cancel to a bin of exactly 0, whose phase a vocoder would then compute as NaN.
    frames = frames if window is None else frames * window.astype(np.float64)
    bins = _transformed(frames, length, 2, 0, onesided)
    if x.dtype.kind != "c":
        # Exporters spell a phase with `imaginary > 0`, so a negative mean would get -pi, and not atan2's pi.
        bins[:, :, 0, 1] = np.finfo(np.float32).tiny
    return bins


@operator("Det", on_host=True, widens=True)
def determinant(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError("it takes square matrices")
    reserve(x.shape[:-2], x.dtype)
    return np.linalg.det(x)
