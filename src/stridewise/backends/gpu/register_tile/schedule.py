"""Tiles for depthwise and grouped convolution on a GPU.

A tile covers some of the weights, by a rule that looks only at channels and taps, and some of the pixels.
Along the axis on which neighbouring work-items lie it is exactly one vector long, so that accesses coalesce.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div
from ....ir.node import Node
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import hint, maximum, minimum, specialised
from ...shared.arguments import Fixed
from ...shared.summation import MOST_TERMS
from ..algorithm import WARP, always_divides, bind, is_channels_last, power_of_two_above, tensor, typical
from ..contraction.kernel import SlidingWindow
from ..contraction.loop_nest import CHANNEL, GROUP, IMAGE, OUTPUT, LoopNest
from ..contraction.schedule import Contraction
from ..driver import Properties
from ..index_space import IndexSpace
from ..launch import Launch
from ..teams import NEIGHBOURS, Team
from .kernel import RegisterTileArguments, RegisterTileSchedule, Vector, reach, register_tile

_LOAD_BYTES, _SECTOR_BYTES = 16, 32  # The widest load, and the smallest memory transaction.
# Registers for weights: 3 × 3 taps of a vector take 36, 3 taps of a 4 × 4 block 48, and 7 × 7 taps alone 49.
_WEIGHT_REGISTERS = 52
# For all that one turn of the loops loads and sums. Not all of it is alive at once, so this leaves room for
# addresses in the 168 with which three work-groups of `_GROUP_SIZE` fit a compute unit.
_REGISTERS, _GROUP_SIZE = 168, 128
# A compute unit does four warps' FMAs in the time that its cache hands one warp a float.
_LOAD_COST = 4
_PIXELS = 1, 2, 3, 4, 7  # Along an axis. With 8, the addresses of a grouped convolution no longer fit.
_OUTPUT_BYTES = 128  # In a tile. With more, ptxas takes up to 250 registers.
# With so many outputs in a group, all groups' weights outgrow the cache, and one group's fill whole sectors.
_WIDE_GROUP = 16
# A split of a weight gradient sums about this many pixels at most, which needs no blocked summation, and at
# least this many, which repays joining it to the others.
_MOST_TERMS, _FEWEST_TERMS = MOST_TERMS // 2, 16
# A team sums this many if it can, which makes the partial results a small share of the traffic.
_TEAM_TERMS = 256


class RegisterTiled(Contraction):
    schedule: RegisterTileSchedule
    # Split-K, for each axis. A weight gradient's first axis has a partial result for each team of splits.
    splits: tuple[int, ...] | None = None
    team: int = 1
    is_inner: bool = False  # Whether neighbouring pixels lie side by side, and so the members of a team do.

    @property
    def name(self) -> str:
        return "direct"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        (b,), s, nest = step.weights, self.schedule, self.nest
        splits, size = self.splits or (Fixed(1),) * len(s.tile), _group_size(self.device)

        def strides(operand: str, array: MemRef) -> Strides:
            """They are 0 along an axis of length 1, where any other would look misaligned."""
            steps = [n if axis.extent > 1 else 0 for n, axis in zip(nest.strides(operand, array), nest.axes)]
            for axis, (output, tap, _) in enumerate(nest.windows if operand == "a" else (), 2):
                steps[output], steps[tap] = array.strides[axis] if array.shape[axis] > 1 else 0, 0
            along, lanes = s.vectors["aby".index(operand)]
            return *steps, steps[along] if lanes > 1 else 0

        tiles = [ceil_div(axis.extent, length) for axis, length in zip(nest.axes, s.tile)]
        extents = [*step.shape[: bool(self.splits)], *(tiles[axis] for axis in s.threads)]
        windows = []
        for output, tap, w in nest.windows:
            before = Fixed(w.before) if s.is_transposed or s.vectors[0].axis == output else w.before
            fixed = map(Fixed, (output, tap, w.stride, w.dilation))
            windows.append(SlidingWindow._make([*fixed, before, w.outputs if s.is_transposed else w.length]))
        arguments = RegisterTileArguments(
            bind(prologue, lambda array: strides("a", array)),
            tensor(b, strides("b", b)),
            bind(step.epilogue, lambda y: (y.strides[0] if self.splits else 0, *strides("y", y))),
            IndexSpace.of(extents),
            extents=tuple(axis.extent for axis in nest.axes),
            splits=splits,
            windows=tuple(windows),
            cuts=IndexSpace.of([splits[axis] for axis in s.loops]) if self.splits else None,
            team=Team.of(self.team, size, self.is_inner) if self.splits else None,
        )
        terms = math.prod(ceil_div(tiles[axis], splits[axis]) * s.tile[axis] for axis in s.depth)
        s, groups = s._replace(is_long=terms > MOST_TERMS), ceil_div(math.prod(extents) * self.team, size)
        return Launch(register_tile, s, arguments, groups, size, aligns=not self.splits)


def forward(device: Properties, nest: LoopNest, x: Node, w: Node, y: Node) -> RegisterTileSchedule:
    """The pixels of a tile do not change the order of a sum, so their shape may follow the hints."""
    tile, pixels = _smallest_tile(nest, x, y), nest.having("row")[1:]
    choices = {axis: [n for n in _PIXELS if n % tile[axis] == 0] or [tile[axis]] for axis in pixels[-2:]}
    lanes = _lanes_along_width(nest, tile, x, y, always_divides)
    if not _has_wide_pixels(y):
        choices[pixels[-1]] = [max(lanes, tile[pixels[-1]])]
    channels = math.prod(nest.axes[axis].extent // tile[axis] for axis in (GROUP, OUTPUT))
    # So many pixels for each work-item still leave enough of them to fill the device, at half its registers.
    filling = 2 * typical(nest.size("row")) * channels // device.items_to_fill
    values = tile[GROUP] * tile[OUTPUT] * x.dtype.itemsize
    most = specialised(minimum(power_of_two_above(filling), 16, _OUTPUT_BYTES // values))

    def cost(candidate: list[int]) -> float:
        lengths = [(hint(nest.axes[axis].extent), candidate[axis]) for axis in choices]
        items = math.prod(ceil_div(extent, length) for extent, length in lengths)
        return items * (math.prod(candidate) + _LOAD_COST * sum(_elements(nest, candidate)[:2]))

    candidates = [
        [dict(zip(choices, lengths)).get(axis, length) for axis, length in enumerate(tile)]
        for lengths in itertools.product(*choices.values())
    ]
    small = (each for each in candidates if math.prod(each[axis] for axis in pixels) <= most)
    tile = min([each for each in small if _fits(nest, each, x)] or candidates[:1], key=cost)
    threads = nest.by_stride((GROUP, OUTPUT, IMAGE, *pixels), "y", y)
    if nest.axes[OUTPUT].extent >= _WIDE_GROUP and is_channels_last(y):
        threads = GROUP, *(axis for axis in threads if axis != GROUP)
    return _schedule(nest, tile, threads, (x, w, y), pixels, lanes)


def weight_gradient(
    device: Properties, nest: LoopNest, x: Node, dy: Node, dw: Node
) -> tuple[RegisterTileSchedule, tuple[int, ...], int, bool]:
    """The fields of a `RegisterTiled`. Inner axes are split first, so that neighbours share their loads."""
    tile, pixels = _smallest_tile(nest, x, dy), nest.having("depth")[1:]
    is_inner = not is_channels_last(dy) or dy.shape[1] * dy.dtype.itemsize <= _LOAD_BYTES
    tile[pixels[-1]] = lanes = _lanes_along_width(nest, tile, x, dy, lambda n, length: length % n == 0)
    for axis in pixels[-1:] if _has_wide_pixels(dy) else pixels[-2:-1]:
        tile[axis] = next((n for n in (4, 2) if _fits(nest, [*tile[:axis], n, *tile[axis + 1 :]], x)), 1)
    threads = nest.by_stride((GROUP, OUTPUT, *nest.having("row")), "y", dw)
    if nest.axes[OUTPUT].extent >= _WIDE_GROUP:
        threads = GROUP, *(axis for axis in threads if axis != GROUP)
    items, terms = math.prod(ceil_div(nest.axes[n].extent, tile[n]) for n in threads), nest.size("depth")
    filling = minimum(device.items_to_fill // items, terms // _FEWEST_TERMS)
    wanted, splits = maximum(ceil_div(terms, _MOST_TERMS), filling, WARP if is_inner else 1), [1] * len(tile)
    schedule = _schedule(nest, tile, threads, (x, dy, dw), pixels, lanes)
    for axis in reversed(schedule.loops):
        tiles = ceil_div(nest.axes[axis].extent, tile[axis])
        splits[axis] = ceil_div(tiles, ceil_div(tiles, wanted // math.prod(splits)))
    count, size = math.prod(splits), _group_size(device)
    team = min(WARP, size) if is_inner else minimum(_TEAM_TERMS * count // terms, size // NEIGHBOURS)
    return schedule, tuple(splits), power_of_two_above(minimum(team, count)), is_inner


def _group_size(device: Properties) -> int:
    return min(_GROUP_SIZE, device.group_size)


def holds_all_phases(nest: LoopNest, dy: Node, dx: Node) -> bool:
    """For an input gradient: whether a tile has room for all the taps, and a stride of outputs each way."""
    tile = _smallest_tile(nest, dy, dx)
    if any(tile[tap] < window.size for _, tap, window in nest.windows):
        return False
    return _elements(nest, tile)[2] * dx.dtype.itemsize <= _OUTPUT_BYTES and _fits(nest, tile, dy)


def _smallest_tile(nest: LoopNest, x: Node, y: Node) -> list[int]:
    """Its channels and taps, and the fewest pixels. For a weight gradient, y is dy."""
    tile, lanes = [1] * len(nest.axes), _LOAD_BYTES // x.dtype.itemsize

    def cover(axis: int, *lengths: int) -> None:
        tile[axis] = next((n for n in lengths if nest.axes[axis].extent % n == 0), 1)

    if is_channels_last(y):
        cover(GROUP if nest.extents((OUTPUT, CHANNEL)) == [1, 1] else OUTPUT, lanes, 2)
    else:
        cover(OUTPUT, 4, 3, 2)
    if is_channels_last(x):
        cover(CHANNEL, lanes, 2)
    for _, tap, window in reversed(nest.windows):
        room, size = _WEIGHT_REGISTERS * 4 // x.dtype.itemsize // math.prod(tile), int(window.size)
        if size <= room or tap == len(tile) - 1:
            tile[tap] = ceil_div(size, ceil_div(size, room))
        if size > room:
            break
    for output, _, window in nest.windows if nest.is_transposed else ():
        tile[output] = int(window.stride)
    return tile


def _has_wide_pixels(y: Node) -> bool:
    """Whether a pixel's channels fill a sector, so that a tile of any width coalesces."""
    return is_channels_last(y) and y.shape[1] * y.dtype.itemsize >= _SECTOR_BYTES


def _lanes_along_width(
    nest: LoopNest, tile: Sequence[int], x: Node, y: Node, divides: Callable[[int, int], bool]
) -> int:
    """With channels first, the widest vector that each row holds a whole number of."""
    if any(is_channels_last(array) or array.strides[-1] != 1 for array in (x, y)):
        return 1
    width, lengths = -1, [nest.axes[-1].extent]
    if nest.windows:
        width, tap, window = nest.windows[-1]
        lengths = [window.length] if nest.is_transposed else [window.length, window.outputs]
        if tile[tap] < window.size:
            return 1
    choices = (n for n in (_LOAD_BYTES // x.dtype.itemsize, 2) if n % tile[width] == 0)
    return next((n for n in choices if all(divides(n, length) for length in lengths)), 1)


def _elements(nest: LoopNest, tile: Sequence[int]) -> tuple[int, int, int]:
    """How many of a, b and y a tile touches."""
    a, b, y = (
        [length if getattr(axis, operand) else 1 for axis, length in zip(nest.axes, tile)]
        for operand in "aby"
    )
    for output, tap, window in nest.windows:
        steps, points = (
            (int(window.stride), int(window.dilation)),
            itertools.product(range(a[output]), range(a[tap])),
        )
        a[output], a[tap] = (
            len({reach(*point, *steps, 0, nest.is_transposed) for point in points} - {None}),
            1,
        )
    return math.prod(a), math.prod(b), math.prod(y)


def _fits(nest: LoopNest, tile: Sequence[int], x: Node) -> bool:
    a, b, y = _elements(nest, tile)
    return (a + b + y) * x.dtype.itemsize <= 4 * _REGISTERS


def _schedule(
    nest: LoopNest,
    tile: Sequence[int],
    threads: Sequence[int],
    arrays: tuple[Node, Node, Node],
    pixels: Sequence[int],
    lanes: int,
) -> RegisterTileSchedule:
    """`lanes` are those along the width."""
    width = pixels[-1] if lanes > 1 else None

    def vector(operand: str, array: Node) -> Vector:
        strides = nest.strides(operand, array)
        if (
            width is not None
            and getattr(nest.axes[width], operand)
            and not (operand == "a" and nest.is_transposed)
        ):
            return Vector(width, tile[width])
        channels = (axis for axis in (GROUP, OUTPUT, CHANNEL) if strides[axis] == 1 and tile[axis] in (2, 4))
        return next((Vector(axis, tile[axis]) for axis in channels), Vector(GROUP, 1))

    def takes_steps(axis: int) -> bool:
        return nest.axes[axis].extent > (1 if axis in pixels else tile[axis])

    def is_ragged(axis: int) -> bool:
        return tile[axis] > 1 and (
            axis != width if axis in pixels else nest.axes[axis].extent % tile[axis] > 0
        )

    depth = nest.by_stride(nest.having("depth"), "a", arrays[0])
    a, b, y = map(vector, "aby", arrays)
    return RegisterTileSchedule(
        name_of(arrays[0].dtype),
        tuple(tile),
        tuple(filter(takes_steps, threads)) or (GROUP,),
        depth,
        tuple(filter(takes_steps, depth)),
        tuple(filter(is_ragged, range(len(tile)))),
        (a, b, y),
        nest.is_transposed,
    )
