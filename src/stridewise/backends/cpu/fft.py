"""Convolution by long windows, as products of Fourier transforms.

This is overlap-save. The outputs are cut into *blocks*, each with one transform of its inputs. The weights
are cut into *pieces* whose transforms fit in bounded scratch: some groups, outputs and inputs, and some of
the taps of a very long window. Each piece adds its share to every block, a few images at a time.

A transform spreads the rounding error of its largest value over the whole block, so all of it is in float64.
An output whose own terms are too small to hide even that error, as in silence, is summed again directly.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.fft  # NumPy would import it within a call, which a fork might interrupt.
from numpy.lib.stride_tricks import sliding_window_view

from ...ir.dtypes import DType
from ...ir.layout import Shape, ceil_div
from ...ir.node import Host, Node, apply
from ...ir.symbolic import deferred
from ...primitives.contraction import Conv
from ...primitives.geometry import Window, Windows
from ..shared.steps import standing_for
from .algorithm import lanes_for
from .library import LibraryAlgorithm

# Elements in the largest array of scratch, which is 4 MB. About a dozen are alive when NaNs are being traced.
_MOST_ELEMENTS = 1 << 19
# Small transforms are batched up to this many elements: 256 kB, so that a few such arrays stay in the caches.
_BATCH_ELEMENTS = 1 << 15
# A dilation that puts more zeros than this into one window leaves the transforms with little else to do.
_MOST_ZEROS = 1 << 22
# Two factors within 2^±400, times the elements of three transforms, are well within float64's 2^±1022.
_SAFE_EXPONENT = 400
# An output's error may be this many times the result type's epsilon, times the sum of its terms' magnitudes.
_ROUNDINGS = 256
# For each output of a block, summing this many terms directly takes about as long as another transform.
_DIRECT_TERMS = 8

# Costs in vector multiply-adds of the direct kernel, of which two AVX2 cores do 8 a nanosecond.
# They fit timings of NumPy 2.4 on such a core, in 1 to 3 axes, to within a factor of about 2.
_BUTTERFLY_COST = 4  # For each element of a transform and doubling of its size, with the copies in and out.
_PRODUCT_COST = 10  # For each element of each product of two spectra.
_BATCH_COST = 6e5  # For the Python around one batch.
# NumPy transforms on one thread and fuses nothing, so it must win by this factor on two cores to be chosen.
_MARGIN = 2


def can_run(windows: Windows) -> bool:
    taps = math.prod(window.size for window in windows)
    return taps > 1 and math.prod(window.reach for window in windows) - taps <= _MOST_ZEROS


def cost(node: Node, conv: Conv) -> float:
    """In vector multiply-adds of the direct kernel, with the margin by which it must win."""
    if conv.taps / lanes_for(node.dtype) < _MARGIN * _PRODUCT_COST:
        return math.inf  # The products alone would lose, so a usual window is spared the search.
    checks = 2 if node.dtype == np.float64 else 1  # With no digits to spare, it also transforms |x| and |w|.
    return _MARGIN * checks * _schedule(node, conv).cost


def lower(node: Node, conv: Conv) -> Node:
    return apply(Fft(*standing_for(node), conv.windows, conv.groups, _schedule(node, conv)), *node.inputs)


class _Channels(NamedTuple):
    """How many there are of each, or how many are taken at once. Outputs and inputs are one group's."""

    images: int
    groups: int
    outputs: int
    inputs: int


class _Schedule(NamedTuple):
    batch: _Channels
    taps: Shape  # Of a piece.
    block: Shape
    lengths: Shape  # Of a transform.
    cost: float


class Fft(LibraryAlgorithm):
    windows: Windows
    groups: int
    schedule: _Schedule

    @property
    def name(self) -> str:
        return "fft"

    def compute(self, y: Host, *inputs: Host) -> None:
        x, w = inputs
        x, y = (array.reshape(len(array), self.groups, -1, *array.shape[2:]) for array in (x, y))
        w = w.reshape(self.groups, -1, *w.shape[1:])
        batch, piece, block, lengths, _ = self.schedule
        dilations = tuple(window.dilation for window in self.windows)
        with np.errstate(all="ignore"):
            for groups, outputs, channels, *taps in _slices(w.shape, (*batch[1:], *piece)):
                weights = _Weights(w[groups, outputs, channels, *taps].astype(np.float64), lengths, dilations)
                is_first = not any(part.start for part in (channels, *taps))
                for images, *box in _slices((len(y), *y.shape[3:]), (batch.images, *block)):
                    x_block = _Factor(self._input_block(x[images, groups, channels], box, taps), lengths)
                    target = y[images, groups, outputs, *box]
                    kept = (slice(0, n * a.stride, a.stride) for n, a in zip(target.shape[3:], self.windows))
                    share = _correlate(x_block, weights, (..., *kept), y.dtype)
                    target[...] = share if is_first else target + share

    def _input_block(self, x: Host, box: Sequence[slice], taps: Sequence[slice]) -> Host:
        """What those taps read for those outputs, padding included, and zeros up to a transform's lengths."""
        x_block = np.zeros((*x.shape[:3], *self.schedule.lengths))
        sources, targets, skipped = [], [], []
        for window, block, piece in zip(self.windows, box, taps):
            counts = block.stop - block.start, piece.stop - piece.start
            origin = block.start * window.stride + piece.start * window.dilation - window.before
            first, end = max(origin, 0), min(origin + _span(window, *counts), window.length)
            if first >= end:
                return x_block
            sources.append(slice(first, end))
            targets.append(slice(first - origin, end - origin))
            skipped.append(_skipped(window, *counts))
        x_block[:, :, :, *targets] = x[:, :, :, *sources]
        for axis, unread in enumerate(skipped, 3):  # A huge value that no output holds must not drown them.
            x_block.swapaxes(0, axis)[unread] = 0
        return x_block


class _Factor:
    """One side of the products, as (image, group, input, *spatial) or (group, output, input, *taps).

    `spectrum` is the transform of its finite values, over two to the power of `exponents`.
    """

    def __init__(self, values: Host, lengths: Shape) -> None:
        self.values, self.lengths = values, lengths
        peaks = _peaks(values)
        self.is_finite = bool(np.isfinite(peaks).all())
        if not self.is_finite:
            values = np.where(np.isfinite(values), values, 0)
            peaks = _peaks(values)
        self.exponents = np.frexp(peaks)[1]
        self.exponents[abs(self.exponents) <= _SAFE_EXPONENT] = 0
        self.finite = values
        self.scaled = np.ldexp(values, -self.exponents) if self.exponents.any() else values
        self.spectrum = self.transform(self.scaled)
        flat = self.scaled.reshape(*values.shape[:2], -1)
        self.norms = np.sqrt(np.einsum("abc,abc->ab", flat, flat)).reshape(peaks.shape)

    @functools.cached_property
    def magnitudes(self) -> Host:
        return self.transform(abs(self.scaled))

    @functools.cached_property
    def nonzeros(self) -> Host:
        return self.transform((self.finite != 0).astype(np.float64))

    def transform(self, values: Host) -> Host:
        return np.fft.rfftn(values, self.lengths, range(3, values.ndim))

    def indicators(self, only_non_finite: bool) -> Iterator[Host]:
        """The transforms of 1 for each value or each non-finite one, and of those values' signs."""
        chosen = ~np.isfinite(self.values) if only_non_finite else np.ones(self.values.shape, bool)
        yield self.transform(chosen.astype(np.float64))
        yield self.transform(np.where(chosen & ~np.isnan(self.values), np.sign(self.values), 0))


class _Weights(_Factor):
    def __init__(self, values: Host, lengths: Shape, dilations: Shape) -> None:
        self._taps = [slice(0, n * gap, gap) for n, gap in zip(values.shape[3:], dilations)]
        self._reaches = [(n - 1) * gap + 1 for n, gap in zip(values.shape[3:], dilations)]
        super().__init__(values, lengths)

    def transform(self, values: Host) -> Host:
        """Conjugated, which makes a product a cross-correlation."""
        dilated = np.zeros((*values.shape[:3], *self._reaches))
        dilated[:, :, :, *self._taps] = values
        spectrum = super().transform(dilated)
        np.conjugate(spectrum, out=spectrum)
        return spectrum

    def direct_sums(self, x: Host, kept: tuple[Any, ...], indices: tuple[Host, ...]) -> Host:
        """The plain formula, at those indices of the kept outputs, a bounded number of terms at a time."""
        windows: Any = sliding_window_view(x, self._reaches, tuple(range(3, x.ndim)))  # type: ignore[call-overload,unused-ignore]
        windows = windows[:, :, :, *kept[1:], *self._taps]
        sums, step = np.empty(len(indices[0])), ceil_div(_BATCH_ELEMENTS, self.finite[0, 0].size)
        for first in range(0, len(sums), step):
            image, group, output, *pixel = (index[first : first + step] for index in indices)
            terms = windows[image, group, :, *pixel] * self.finite[group, output]
            sums[first : first + step] = terms.reshape(len(terms), -1).sum(axis=1)
        return sums


def _correlate(x: _Factor, w: _Weights, kept: tuple[Any, ...], dtype: DType) -> Host:
    """The `kept` part of the cross-correlation, as (image, group, output, *spatial), for a result's type."""
    y: Host = _summed(x.spectrum, w.spectrum, x.lengths)[kept]
    # The error is about float64's epsilon times the two norms. The terms' magnitudes sum to at least |y|.
    limit = x.norms * w.norms[:, :, 0] * (np.finfo(np.float64).eps / np.finfo(dtype).eps / _ROUNDINGS)
    doubtful = abs(y) < limit
    if x.exponents.any() or w.exponents.any():
        y = np.ldexp(y, x.exponents + w.exponents[:, :, 0])
    if np.count_nonzero(doubtful) * w.values[0, 0].size > _DIRECT_TERMS * y.size:
        doubtful &= _summed(x.magnitudes, w.magnitudes, x.lengths)[kept] < limit
    if np.count_nonzero(doubtful) * w.values[0, 0].size > _DIRECT_TERMS * y.size:
        has_terms = _summed(x.nonzeros, w.nonzeros, x.lengths)[kept] > 0.5
        y[~has_terms], doubtful = 0, doubtful & has_terms
    if doubtful.any():
        y[doubtful] = w.direct_sums(x.finite, kept, np.nonzero(doubtful))
    if x.is_finite and w.is_finite:
        return y
    # Count each output's non-finite terms, and add up their signs, where NaN and inf * 0 have none.
    # The output is an infinity if they all have one sign. A term with two such factors counts twice in both.
    terms, signs = np.zeros((2, *y.shape))
    for culprit in (factor for factor in (x, w) if not factor.is_finite):
        for total, a, b in zip((terms, signs), x.indicators(culprit is x), w.indicators(culprit is w)):
            total += np.rint(_summed(a, b, x.lengths)[kept])
    np.copyto(y, np.where(abs(signs) == terms, signs * np.inf, np.nan), where=terms > 0)
    return y


def _summed(x: Host, w: Host, lengths: Shape) -> Host:
    """The inverse transform of the spectra's products, summed over a group's inputs.

    `matmul` would be faster for many channels, but its bits may depend on the threads of a BLAS.
    """
    spectrum = x * w[:, :, 0] if x.shape[2] == 1 else np.einsum("ngc...,goc...->ngo...", x, w)
    return np.fft.irfftn(spectrum, lengths, range(3, spectrum.ndim))


def _peaks(values: Host) -> Host:
    """The largest magnitude among the values that are summed together, or NaN if one of them is."""
    axes = tuple(range(2, values.ndim))
    peaks: Host = np.maximum(values.max(axes, keepdims=True), -values.min(axes, keepdims=True))
    return peaks


def _slices(shape: Shape, steps: Shape) -> Iterator[tuple[slice, ...]]:
    """Cuts an array of that shape into boxes of at most `steps` elements a side."""
    cuts = ([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in zip(shape, steps))
    return itertools.product(*cuts)


def _span(window: Window, outputs: int, taps: int) -> int:
    """The elements from the first to the last that so many taps read for so many outputs."""
    return (outputs - 1) * window.stride + (taps - 1) * window.dilation + 1


def _skipped(window: Window, outputs: int, taps: int) -> Host:
    """The elements of that span which no tap lands on."""
    if window.dilation == 1 and window.stride <= taps:
        return np.empty(0, np.intp)
    is_skipped = np.ones(_span(window, outputs, taps), bool)
    (few, gap), (many, step) = sorted([(outputs, window.stride), (taps, window.dilation)])
    for start in range(0, few * gap, gap):
        is_skipped[start : start + many * step : step] = False
    return np.flatnonzero(is_skipped)


def _schedule(node: Node, conv: Conv) -> _Schedule:
    outputs, inputs = node.inputs[1].shape[:2]
    return _cheapest(_Channels(node.shape[0], conv.groups, outputs // conv.groups, inputs), conv.windows)


@deferred
def _cheapest(channels: _Channels, windows: Windows) -> _Schedule:
    """The cheapest, from blocks that are as long as a piece's reach to one that holds all the outputs."""
    taps = _piece(windows)
    schedules: list[_Schedule] = []
    for doublings in itertools.count():
        block = tuple(_block(window, n, 1 << doublings) for window, n in zip(windows, taps))
        lengths = _lengths(windows, block, taps)
        if math.prod(lengths) > _MOST_ELEMENTS:
            break
        schedules.append(_priced(channels, windows, taps, block, lengths))
        if block == tuple(window.outputs for window in windows):
            break
    return min(schedules, key=lambda schedule: schedule.cost)


def _piece(windows: Windows) -> Shape:
    """The whole window, or as many of its taps as let the shortest block's transform fit in the scratch."""
    taps = [window.size for window in windows]
    while True:
        lengths = _lengths(windows, [_block(window, n, 1) for window, n in zip(windows, taps)], taps)
        if math.prod(lengths) <= _MOST_ELEMENTS:
            return tuple(taps)
        longest = lengths.index(max(lengths))
        taps[longest] = ceil_div(taps[longest], 2)


def _block(window: Window, taps: int, reaches: int) -> int:
    """The outputs in each of a row of equal blocks, at most so many of the taps' reaches apart."""
    most = max(1, reaches * _span(window, 1, taps) // window.stride)
    return ceil_div(window.outputs, ceil_div(window.outputs, most))


def _lengths(windows: Windows, block: Sequence[int], taps: Sequence[int]) -> Shape:
    return tuple(map(_fast_length, map(_span, windows, block, taps)))


def _fast_length(least: int) -> int:
    """The next number with no prime factor but 2, 3 and 5, for which NumPy has passes of their own."""
    odd: list[int] = [3**i * 5**j for i in range(5) for j in range(4)]  # Lengths a few percent apart.
    return min(factor << (ceil_div(least, factor) - 1).bit_length() for factor in odd)


def _priced(channels: _Channels, windows: Windows, taps: Shape, block: Shape, lengths: Shape) -> _Schedule:
    """Batches as many channels as suit such transforms, and adds up the work."""
    elements = math.prod(lengths)
    fitting, cached = _MOST_ELEMENTS // elements, _BATCH_ELEMENTS // elements
    # Each cut of the outputs transforms x again, and each cut of the inputs y, so both are cut alike.
    inputs = min(channels.inputs, max(math.isqrt(fitting), fitting // channels.outputs))
    outputs = min(channels.outputs, fitting // inputs)
    groups = min(channels.groups, max(1, cached // (inputs * outputs)))
    images = min(channels.images, max(1, cached // (groups * max(inputs, outputs))))
    batch = _Channels(images, groups, outputs, inputs)

    cuts = _Channels(*map(ceil_div, channels, batch))
    pieces = math.prod(ceil_div(window.size, n) for window, n in zip(windows, taps))
    blocks = math.prod(ceil_div(window.outputs, n) for window, n in zip(windows, block))
    pairs, visits = channels.outputs * channels.inputs, channels.images * blocks
    transforms = pairs + visits * (channels.inputs * cuts.outputs + channels.outputs * cuts.inputs)
    per_element = transforms * math.log2(2 * elements) * _BUTTERFLY_COST + visits * pairs * _PRODUCT_COST
    work = channels.groups * elements * per_element + math.prod(cuts) * blocks * _BATCH_COST
    return _Schedule(batch, taps, block, lengths, pieces * work)
