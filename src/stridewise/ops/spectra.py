"""The short-time Fourier transform, its inverse, and the spectrogram.

A spectrum has the axes (..., bins, frames, 2), of which the last holds the real and imaginary parts. In
memory each frame's bins lie together, as in PyTorch.
"""

from __future__ import annotations

import math

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array
from ..ir.symbolic import is_number
from ..primitives.fourier import Frames, Irfft, Rfft, overlap_add
from . import padding
from .checks import unless
from .windows import whole_number

# PyTorch's limit on the sum of the squared windows over a sample, under which it cannot be recovered.
_LEAST_ENVELOPE = 1e-11


@operation("x", "window")
def stft(
    x: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    *,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool = True,
    out: Array | None = None,
) -> Array:
    """The Fourier transform of each frame of `n_fft` samples along the last axis, times `window`.

    `hop_length` is `n_fft // 4` by default, and the window all ones. One of fewer than `n_fft` samples lies
    in the middle of its frame.
    """
    if not x.ndim:
        raise ShapeError("stft takes x of shape (..., samples), not a single number")
    points, hop, window = _framing(x, n_fft, hop_length, win_length, window)
    signals = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    padding.mode_of(pad_mode, "pad_mode")
    signals = _centred(signals, points // 2, pad_mode) if center else signals
    if signals.shape[1] < points:
        raise ShapeError(f"a frame of n_fft={points} does not fit x's {x.shape[-1]} samples: pad x")
    gain = math.sqrt(points) if normalized else points  # The primitive divides by the points.
    y = (signals.apply(Frames(points, hop)) * (window * gain)).apply(Rfft(points))
    if not onesided:
        mirrored = y[:, :, (points - 1) // 2 : 0 : -1] * x.constant(np.array([1, -1], x.dtype))
        y = np.concatenate([y, mirrored], 2)
    return y.reshape(*x.shape[:-1], *y.shape[1:]).swapaxes(-2, -3)


@operation("x", "window", sizes=("length",))
def istft(
    x: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    *,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    out: Array | None = None,
) -> Array:
    """The signal whose `stft` is nearest to `x`, cut or padded with zeros to `length` samples."""
    points, hop, window = _framing(x, n_fft, hop_length, win_length, window)
    half = points // 2 + 1
    bins = [half, points] if onesided is None else [half if onesided else points]
    if x.ndim < 3 or x.shape[-1] != 2 or x.shape[-3] not in bins or not x.shape[-2]:
        raise ShapeError(
            f"istft's x has shape {x.shape}, and n_fft={points} needs (..., {' or '.join(map(str, bins))}, "
            "frames, 2) with at least one frame"
        )
    if hop > (win_length or points):
        raise ValueError(f"hop_length={hop} leaves gaps between windows of {win_length or points} samples")
    count = x.shape[-2]
    spectra = x[..., :half, :, :].swapaxes(-2, -3).reshape(math.prod(x.shape[:-3]), count, half, 2)
    frames = spectra.apply(Irfft(points)) * (window * math.sqrt(points) if normalized else window)

    covered, start = points + hop * (count - 1), points // 2 if center else 0
    length = covered - 2 * start if length is None else whole_number(length, "length", 1)
    kept = slice(start, min(start + length, covered))
    y = overlap_add(frames, hop, count, covered)[:, kept]
    envelope = overlap_add((window * window)[None, None], hop, count, covered)[:, kept]
    if envelope.size:
        message = (
            "istft cannot recover a sample at which every window is 0: use a smaller hop_length, center=True "
            "or another window"
        )
        y = y / (envelope * unless(envelope.min() < _LEAST_ENVELOPE, message).astype(x.dtype))
    if y.shape[1] < length:
        y = padding.pad(y, [(0, 0), (0, length - y.shape[1])])
    return y.reshape(*x.shape[:-3], length)


@operation("x", "window")
def spectrogram(
    x: Array,
    n_fft: int = 400,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    *,
    pad: int = 0,
    power: float | None = 2.0,
    normalized: bool | str = False,
    center: bool = True,
    pad_mode: str = "reflect",
    onesided: bool = True,
    out: Array | None = None,
) -> Array:
    """The magnitudes of `stft` to a `power`, in shape (..., bins, frames), as torchaudio's `Spectrogram`.

    The default window is Hann's, and `hop_length` half of its length.
    """
    if normalized not in (False, True, "window", "frame_length"):
        raise ValueError(f"normalized={normalized!r} is unknown: use a bool, 'window' or 'frame_length'")
    if power is not None and not is_number(power):
        raise TypeError(f"power must be a fixed number, not {power!r}: in a compiled function, close over it")
    if power is not None and not power > 0:
        raise ValueError(f"power must be positive, not {power}")
    size = (
        whole_number(n_fft, "n_fft", 1) if win_length is None else whole_number(win_length, "win_length", 1)
    )
    if window is None:
        window = x.table(_hann, (size,), (size,), x.dtype)
    if normalized in (True, "window"):
        window = window / np.sqrt((window * window).sum())
    if whole_number(pad, "pad", 0) and x.ndim:
        x = padding.pad(x, [(0, 0)] * (x.ndim - 1) + [(pad, pad)])
    hop, by_length = size // 2 if hop_length is None else hop_length, normalized == "frame_length"
    y = stft(
        x, n_fft, hop, size, window, center=center, pad_mode=pad_mode, normalized=by_length, onesided=onesided
    )
    if power is None:
        return y
    squares = (y * y).sum(-1)
    if power == 2:
        return squares
    is_zero = squares == 0  # There the slope is 0, as that of PyTorch's `abs`.
    return np.where(is_zero, 0, np.where(is_zero, 1, squares) ** (float(power) / 2))


def _hann(size: int) -> Array:
    """The periodic form, which as in PyTorch is 1 if it has a single sample."""
    return np.hanning(size + 1)[:-1] if size > 1 else [1.0]


def _framing(
    x: Array, n_fft: int, hop_length: int | None, win_length: int | None, window: Array | None
) -> tuple[int, int, Array]:
    """The samples in a frame and in a hop, and a window as long as a frame."""
    points = int(whole_number(n_fft, "n_fft", 1))
    hop = whole_number(points // 4 if hop_length is None else hop_length, "hop_length", 1)
    size = points if win_length is None else whole_number(win_length, "win_length", 1)
    if size > points:
        raise ValueError(f"win_length={size} must be at most n_fft={points}")
    if window is None:
        window = np.broadcast_to(x.constant(x.dtype.type(1)), (size,))
    if window.shape != (size,):
        raise ShapeError(f"the window has shape {window.shape}: it needs win_length, which is {size}")
    before = (points - size) // 2
    return points, hop, padding.pad(window, [(before, points - size - before)])


def _centred(signals: Array, width: int, mode: str) -> Array:
    """A reflection is made of slices, since the gradient of `pad` takes a table as long as the signal."""
    if mode != "reflect" or width >= signals.shape[1]:
        return padding.pad(signals, [(0, 0), (width, width)], mode)
    return np.concatenate([signals[:, width:0:-1], signals, signals[:, -2 : -2 - width : -1]], 1)
