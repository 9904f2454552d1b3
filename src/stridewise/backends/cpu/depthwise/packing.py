"""A compact channels-last copy, in scratch, of a few channels of some pixels of an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.memory import Pointer
from ....lang.vectors import at_most, join, transpose
from ...shared.access import Fused, Tensor, is_fixed


class PackedBlock(NamedTuple):
    """The arrays that it is packed from and unpacked into have axes (channel, pixel).

    Channels-first ones are transposed in blocks of lanes × lanes. There are at least a vector's worth of
    pixels, and the last block overlaps the one before.
    """

    data: Pointer
    first: Value
    end: Value
    width: int  # Lanes for each pixel.
    lanes: int

    def image(self, shape: Sequence[Int]) -> Tensor:
        """Indexed as the whole image is, which has that spatial shape."""
        strides = (math.prod(shape[axis + 1 :]) * self.width for axis in range(len(shape)))
        return Tensor(self._pixel(0), (*strides, 1))

    def _pixel(self, pixel: Int) -> Pointer:
        return self.data + (pixel - self.first) * self.width

    def pack(self, k: Builder, planes: Fused, channels: Sequence[int]) -> None:
        """`channels` names the one for each lane of a pixel."""
        lanes, count = self.lanes, max(channels) + 1
        if all(map(_is_channels_last, planes.operands)):
            with k.loop(self.first, self.end) as pixel:
                self._pixel(pixel).store(planes.transposed().at(pixel).load(k, count).shuffle(channels))
            return
        with k.loop(self.first, self.end, lanes) as pixel:
            at = at_most(pixel, self.end - lanes)
            loaded = [planes.at(channel).moved(at).load(k, lanes) for channel in range(count)]
            rows = [loaded[channel] for channel in channels]
            if self.width < lanes:
                interleaved = [row * lanes + lane for lane in range(lanes) for row in range(self.width)]
                self._pixel(at).store(join(rows).shuffle(interleaved))
                return
            for start in range(0, self.width, lanes):
                for i, vector in enumerate(transpose(rows[start : start + lanes])):
                    (self._pixel(at) + (i * self.width + start)).store(vector)

    def unpack(self, k: Builder, planes: Fused, channels: int) -> None:
        """Runs the epilogue on the way."""
        lanes = self.lanes
        if _is_channels_last(planes.results[0]):
            with k.loop(self.first, self.end) as pixel:
                planes.transposed().at(pixel).store(k, lanes, channels, self._pixel(pixel).load(lanes))
            return
        with k.loop(self.first, self.end, lanes) as pixel:
            at = at_most(pixel, self.end - lanes)
            block = transpose([(self._pixel(at) + i * lanes).load(lanes) for i in range(lanes)])
            for channel in range(channels):
                planes.at(channel).moved(at).store(k, lanes, main=block[channel])


def _is_channels_last(array: Tensor) -> bool:
    return is_fixed(array.strides[0], 1)
