"""Frames of a signal, and their Fourier transforms.

A spectrum has the axes (..., bins, 2): the `points // 2 + 1` bins of a real signal, each with its real and
imaginary part. Both transforms divide by the number of points. So each is the other's adjoint, but for the
bins that also stand for their mirror images, which the inverse counts twice.
"""

from __future__ import annotations

import math

import numpy as np

from ..ir.layout import Shape, Strides, ceil_div
from ..ir.node import Array, Host, Node, Primitive, Spec
from .resample import Resample
from .taps import Entries, Taps, rows
from .views import Overlapping


class Frames(Overlapping):
    """Shows (batch, samples) as (batch, frames, size), with a frame every `hop` samples."""

    size: int
    hop: int

    def layout(self, shape: Shape, strides: Strides) -> tuple[Shape, Strides]:
        (batch, samples), (row, sample) = shape, strides
        return (batch, (samples - self.size) // self.hop + 1, self.size), (row, self.hop * sample, sample)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return overlap_add(dy, self.hop, dy.shape[1], inputs[0].shape[1])


def overlap_add(frames: Array, hop: int, count: int, samples: int) -> Array:
    """The adjoint of `Frames`, for `count` frames. If `frames` has only one, it stands for them all.

    It adds whole blocks of `hop` samples, so its table has an entry for each block and not for each sample.
    """
    batch, given, size = frames.shape
    blocks = ceil_div(size, hop)
    if rest := blocks * hop - size:
        zeros = np.broadcast_to(frames.constant(frames.dtype.type(0)), (batch, given, rest))
        frames = np.concatenate([frames, zeros], 2)
    outputs = samples // hop + 1  # Always more than enough, so that no length has a class of its own.
    taps = Taps(given * blocks, outputs, _overlapping, (count, given, blocks))
    y = frames.reshape(batch, given * blocks, hop).apply(Resample("sum", (None, taps, None), "overlap-add"))
    return y.reshape(batch, outputs * hop)[:, :samples]


def _overlapping(count: int, given: int, blocks: int) -> Entries:
    return rows(count) + np.arange(blocks), rows(count) % given * blocks + np.arange(blocks), 1.0


def multiplicities(points: int) -> Host:
    """How many bins of the whole spectrum each part of each bin stands for."""
    is_own_mirror = 2 * np.arange(points // 2 + 1) % points == 0
    return np.where(is_own_mirror[:, None], [1.0, 1.0], 2.0)


class Fourier(Primitive):
    points: int

    def flops(self, node: Node) -> int:
        """The usual count for a real FFT."""
        return node.size * math.ceil(2.5 * math.log2(self.points))


class Rfft(Fourier):
    """`numpy.fft.rfft(x, norm="forward")`."""

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense((*x.shape[:-1], self.points // 2 + 1, 2), x.dtype)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        bins = np.fft.rfft(x.astype(np.float64), norm="forward")
        return np.stack([bins.real, bins.imag], -1).astype(x.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        """The bins that the inverse counts only once are added again, which spares a copy of dy."""
        once = dy[..., :1, 0]
        if self.points % 2 == 0:
            once = once + dy[..., -1:, 0] * dy.constant(np.resize([1, -1], self.points).astype(dy.dtype))
        return (dy.apply(Irfft(self.points)) + once * (1 / self.points)) * 0.5


class Irfft(Fourier):
    """`numpy.fft.irfft`, which ignores the imaginary part of a bin that is its own mirror image."""

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense((*x.shape[:-2], self.points), x.dtype)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        bins = np.ascontiguousarray(x, np.float64).view(np.complex128)[..., 0]
        return np.fft.irfft(bins, self.points).astype(x.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy.apply(Rfft(self.points)) * dy.constant(multiplicities(self.points).astype(dy.dtype))
