"""Tables of taps: for each output along one axis, the input elements that it is made of, and their weights.

An element with a weight of 0 is left out, so a NaN there does not reach the output. Along a long axis,
kernels compute the taps of the rules that are marked `computable`, and no table is made.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..ir.budget import budget, check_budget
from ..ir.layout import ceil_div
from ..ir.nested import leaves
from ..ir.node import Host
from ..ir.symbolic import deferred, less, maximum, minimum, specialised
from .geometry import Window

F = TypeVar("F", bound=Callable[..., Any])

_SHORT = 8192  # Positions of an axis, before and after.
_POSITION_BYTES = 64  # About what making a table takes for each output.
# A table of so many taps takes about 10 ms to make, and fills L2. Cubic resizing to 8K stays under it.
_MOST_LISTED = 1 << 15

# For each computable rule, a function of its arguments that bounds a kernel's entries: those of an output,
# and those of an element in the transpose. None says that a table is needed.
_Bounds = Callable[..., tuple[int | None, int | None]]
_BOUNDS: dict[Callable[..., Any], _Bounds] = {}


class Table(NamedTuple):
    """One entry for each tap, sorted by output and then by source. Output i has those from `starts[i]` on."""

    targets: Host
    sources: Host
    weights: Host
    starts: Host

    @property
    def counts(self) -> Host:
        return np.diff(self.starts)


# The targets, sources and weights of taps in any order, as arrays that broadcast. Repeated taps add up.
Entries = tuple[Any, Any, Any]


class Sliding(NamedTuple):
    """Taps that need no table: each window serves `repeats` outputs, with weights of 1."""

    window: Window
    repeats: int

    def counts(self) -> tuple[int, int, int]:
        w, most = self.window, minimum(self.window.size, self.window.length)
        at_ends = w.reach - w.before, w.length + w.before - (w.outputs - 1) * w.stride
        fewest = maximum(0, minimum(most, *at_ends))
        if w.dilation > 1:  # Only whether there are any. A window may straddle a short axis.
            fewest = minimum(fewest, less(w.dilation, w.length + 1))
        return w.outputs * self.repeats * most, most, fewest


class Taps(NamedTuple):
    """Holds the rule, not the table, so that shapes are checked before anything large is made."""

    length: int
    outputs: int
    rule: Callable[..., Entries]
    arguments: tuple[Any, ...]

    @property
    def table(self) -> Table:
        return _table(specialised(self))

    @property
    def sliding(self) -> Sliding | None:
        if self.rule is repeated:
            return Sliding(Window(self.length, 1), self.arguments[1])
        if self.rule is under_windows:
            return Sliding(self.arguments[0], 1)
        if self.original.rule is repeated:
            repeats = self.original.arguments[1]
            return Sliding(Window(self.length, repeats, repeats), 1)
        if self.original.rule is under_windows and (w := self.original.arguments[0]).stride == 1:
            before, after = w.reach - 1 - w.before, w.reach - 1 - w.after
            if minimum(before, after) >= 0:
                return Sliding(Window(self.length, w.size, 1, w.dilation, before, after), 1)
        return None

    @property
    def original(self) -> Taps:
        """The taps that these are the transpose of, or else these."""
        return self.arguments[0] if self.rule is _transposed else self

    @property
    def bound(self) -> int | None:
        """On the entries that a kernel tries for one output. None if it cannot compute them."""
        bounds = _BOUNDS.get(self.original.rule)
        return bounds(*self.original.arguments)[self.rule is _transposed] if bounds else None

    @property
    def is_long(self) -> bool:
        """Whether kernels compute them because a table would be large."""
        if (bound := self.bound) is None:
            return False
        return self.rule is even_parts or maximum(self.length, self.outputs * bound) > _MOST_LISTED

    @property
    def _counts(self) -> tuple[int, int, int]:
        if sliding := self.sliding:
            return sliding.counts()
        if (bound := self.bound) is not None and self.is_long:
            return self.outputs * bound, bound, int(self.original.rule is adaptive)
        return _counts(self)

    @property
    def total(self) -> int:
        """A bound on the taps of all outputs."""
        return self._counts[0]

    @property
    def most(self) -> int:
        """A bound on the taps of one output."""
        return self._counts[1]

    @property
    def fewest(self) -> int:
        """A lower bound."""
        return self._counts[2]

    @property
    def transposed(self) -> Taps:
        if self.rule is _transposed:
            return self.original
        return Taps(self.outputs, self.length, _transposed, (self,))


def computable(bounds: _Bounds) -> Callable[[F], F]:
    """Marks a rule that `backends/shared/taps.py` repeats."""

    def mark(rule: F) -> F:
        _BOUNDS[rule] = bounds
        return rule

    return mark


@deferred
def _counts(taps: Taps) -> tuple[int, int, int]:
    counts = taps.table.counts.tolist()
    return len(taps.table.sources), max(counts, default=0), min(counts, default=1)


def recent_tables(make: F) -> F:
    """Remembers what is made of some taps: for many short axes, and for the last two long ones."""

    def counted(taps: Taps, *options: Any) -> Any:
        check_budget(_POSITION_BYTES * taps.outputs, "its tables")
        made = make(taps, *options)
        if (allowed := budget.get()) and taps.length + taps.outputs > _SHORT:
            for array in (leaf for leaf in leaves(made) if isinstance(leaf, np.ndarray)):
                allowed.keep(array, array.nbytes)
        return made

    short, long = (functools.lru_cache(maxsize=count)(counted) for count in (32, 2))

    @functools.wraps(make)
    def remembered(taps: Taps, *options: Any) -> Any:
        return (long if taps.length + taps.outputs > _SHORT else short)(taps, *options)

    return cast(F, remembered)


@recent_tables
def _table(taps: Taps) -> Table:
    targets, sources, weights = map(np.ravel, np.broadcast_arrays(*taps.rule(*taps.arguments)))
    kept = (weights != 0) & (sources >= 0) & (sources < taps.length)
    keys = targets[kept].astype(np.int64) * taps.length + sources[kept]
    unique, where = np.unique(keys, return_inverse=True)
    targets, sources = np.divmod(unique, max(taps.length, 1))
    starts = np.searchsorted(targets, np.arange(taps.outputs + 1)).astype(np.int64)
    return Table(targets, sources, np.bincount(where, weights[kept], len(unique)), starts)


def _transposed(taps: Taps) -> Entries:
    return taps.table.sources, taps.table.targets, taps.table.weights


def unweighted(taps: Taps) -> Taps:
    """The same elements, each once, even where a border repeats them."""
    if taps.original.rule in (under_windows, adaptive):
        return taps
    return Taps(taps.length, taps.outputs, _unweighted, (taps,))


def _unweighted(taps: Taps) -> Entries:
    return taps.table.targets, taps.table.sources, 1.0


def in_stages(taps: Taps, most: int) -> tuple[Taps, Taps]:
    """Splits long sums in two stages: partial sums of at most `most` taps, and then the sum of those."""
    if (bound := taps.bound) is not None and (taps.is_long or taps.sliding):
        count = ceil_div(bound, most)
        parts = Taps(taps.length, taps.outputs * count, even_parts, (taps, count, most))
        return parts, window_taps(Window(parts.outputs, count, count))
    count, arguments = _split_count(taps, most), (taps, most)
    return Taps(taps.length, count, _partial, arguments), Taps(count, taps.outputs, _joining, arguments)


@computable(lambda taps, count, most: (most, taps.transposed.bound))
def even_parts(taps: Taps, count: int, most: int) -> Entries:
    """Every output has `count` partial sums, of which some may be empty."""
    targets, sources, weights, starts = taps.table
    return targets * count + (np.arange(len(targets)) - starts[targets]) // most, sources, weights


@deferred
def _split_count(taps: Taps, most: int) -> int:
    return int(_splits(taps, most)[-1])


def _splits(taps: Taps, most: int) -> Host:
    """Each output's first split, and after them the number of splits."""
    return np.append(0, np.cumsum(-(-taps.table.counts // most)))


def _partial(taps: Taps, most: int) -> Entries:
    targets, sources, weights, starts = taps.table
    split_in_output = (np.arange(len(targets)) - starts[targets]) // most
    return _splits(taps, most)[targets] + split_in_output, sources, weights


def _joining(taps: Taps, most: int) -> Entries:
    targets = np.repeat(np.arange(taps.outputs), np.diff(_splits(taps, most)))
    return targets, np.arange(len(targets)), 1.0


def rows(count: int) -> Host:
    """Numbers the outputs down a column, for rules whose taps run along the rows."""
    return np.arange(count)[:, None]


def window_taps(window: Window) -> Taps:
    """Padding takes no part."""
    return Taps(window.length, window.outputs, under_windows, (window,))


def _windows_over_element(w: Window) -> int:
    return minimum(w.size, ceil_div(w.reach, w.stride))


@computable(lambda w: (w.size, _windows_over_element(w)))
def under_windows(w: Window) -> Entries:
    first, _ = w.taps_between(0, w.length)  # A window may be far longer than its axis.
    taps = first[:, None] + np.arange(min(w.size, w.length))
    return rows(w.outputs), rows(w.outputs) * w.stride + taps * w.dilation - w.before, taps < w.size


def repeating_taps(length: int, repeats: int) -> Taps:
    return Taps(length, length * repeats, repeated, (length, repeats))


@computable(lambda length, repeats: (1, repeats))
def repeated(length: int, repeats: int) -> Entries:
    """The rule of `numpy.repeat`, which is resizing to the nearest element by a whole factor."""
    return rows(length * repeats), rows(length * repeats) // repeats, 1.0


def adaptive_taps(length: int, outputs: int) -> Taps:
    """Windows that cover the axis evenly, and overlap where `outputs` does not divide its length."""
    return Taps(length, outputs, adaptive, (length, outputs))


@computable(lambda length, outputs: (ceil_div(length, outputs) + 1, ceil_div(outputs, length) + 1))
def adaptive(length: int, outputs: int) -> Entries:
    indices = rows(outputs) * length // outputs + np.arange(length // outputs + 2)
    return rows(outputs), indices, indices * outputs < (rows(outputs) + 1) * length


def folding_taps(window: Window) -> Taps:
    """col2im along one axis: from (tap, output) pairs back to the elements that they were read from."""
    return Taps(window.size * window.outputs, window.length, folding, (window,))


@computable(lambda w: (_windows_over_element(w), 1))
def folding(w: Window) -> Entries:
    indices = (rows(w.size) * w.dilation + np.arange(w.outputs) * w.stride - w.before).ravel()
    return indices, np.arange(indices.size), (indices >= 0) & (indices < w.length)


def border_taps(length: int, width: tuple[int, int], mode: str) -> Taps:
    """`numpy.pad` along one axis. The elements of a constant border have no taps."""
    return Taps(length, length + sum(width), bordered, (length, width, mode))


def _border_bounds(length: int, width: tuple[int, int], mode: str) -> tuple[None, int | None]:
    """Only the gradient is computed, where each side copies an element once at most."""
    return None, 3 if mode in ("reflect", "symmetric", "wrap") and maximum(*width) < length else None


@computable(_border_bounds)
def bordered(length: int, width: tuple[int, int], mode: Any) -> Entries:
    sources = np.pad(np.arange(1, length + 1), width, mode) - 1
    return np.arange(len(sources)), sources, 1.0


def after_border(taps: Taps, border: Taps) -> Taps:
    """Taps that read, in place of a padded axis, the elements that it was made from."""
    return Taps(border.length, taps.outputs, _after_border, (taps, border))


def _after_border(taps: Taps, border: Taps) -> Entries:
    _, sources, _ = border.rule(*border.arguments)
    return taps.table.targets, sources[taps.table.sources], taps.table.weights
