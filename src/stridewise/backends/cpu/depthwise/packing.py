"""A compact channels-last copy, in scratch, of a few channels of some cells of an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.memory import Pointer
from ....lang.vectors import at_most, join, transpose
from ...shared.access import Fused, Tensor, is_fixed


class PackedBlock(NamedTuple):
    """The arrays that it is filled from and emptied into have axes (channel, cell).

    Channels-first ones are transposed by squares. There are at least a vector's worth of cells, and the last
    square slides back over the one before.
    """

    data: Pointer
    first: Value
    end: Value
    width: int  # Lanes for each cell.
    lanes: int

    def image(self, pitches: Sequence[Int]) -> Tensor:
        """Indexed as the whole image is, given the cells from one position to the next on its outer axes."""
        return Tensor(self._element(0), (*(pitch * self.width for pitch in pitches), self.width, 1))

    def _element(self, element: Int) -> Pointer:
        return self.data + (element - self.first) * self.width

    def fill(self, k: Builder, planes: Fused, channels: Sequence[int]) -> None:
        """`channels` names the one for each lane of a cell."""
        lanes, count = self.lanes, max(channels) + 1
        if all(map(_is_channels_last, planes.operands)):
            with k.loop(self.first, self.end) as element:
                self._element(element).store(planes.transposed().at(element).load(k, count).shuffle(channels))
            return
        with k.loop(self.first, self.end, lanes) as element:
            at = at_most(element, self.end - lanes)
            loaded = [planes.at(channel).moved(at).load(k, lanes) for channel in range(count)]
            rows = [loaded[channel] for channel in channels]
            if self.width < lanes:
                interleaved = [row * lanes + lane for lane in range(lanes) for row in range(self.width)]
                self._element(at).store(join(rows).shuffle(interleaved))
                return
            for start in range(0, self.width, lanes):
                for i, vector in enumerate(transpose(rows[start : start + lanes])):
                    (self._element(at) + (i * self.width + start)).store(vector)

    def empty(self, k: Builder, planes: Fused, channels: int) -> None:
        """Runs the epilogue on the way."""
        lanes = self.lanes
        if _is_channels_last(planes.results[0]):
            with k.loop(self.first, self.end) as element:
                planes.transposed().at(element).store(k, lanes, channels, self._element(element).load(lanes))
            return
        with k.loop(self.first, self.end, lanes) as element:
            at = at_most(element, self.end - lanes)
            square = transpose([(self._element(at) + i * lanes).load(lanes) for i in range(lanes)])
            for channel in range(channels):
                planes.at(channel).moved(at).store(k, lanes, main=square[channel])


def _is_channels_last(array: Tensor) -> bool:
    return is_fixed(array.strides[0], 1)
