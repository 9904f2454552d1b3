"""From pictures to a network's input: resize, crop the centre and normalise, as timm does for evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from stridewise.models._images import ImageSource, as_list, read_rgb

if TYPE_CHECKING:
    from PIL.Image import Image

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
CROP_MODES = ("center", "squash")

# Resizing a sliver's short side to 256 can take gigabytes. Past this length, which no photo reaches
# (a 30:1 panorama does not), only the part that survives the crop is resized.
_LONGEST_RESIZED_SIDE = 16384


@dataclass(frozen=True)
class Preprocessing:
    """The fields mean what they do in timm's config.json. The default mean and std are ImageNet's."""

    size: tuple[int, int]  # (height, width)
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if min(self.size) < 1:
            raise ValueError(f"the input size {self.size} is not positive")
        if not 0 < self.crop_pct <= 1:
            raise ValueError(f"crop_pct {self.crop_pct} is not in (0, 1]")
        if self.crop_mode not in CROP_MODES:
            raise ValueError(f"crop_mode {self.crop_mode!r} is not one of {', '.join(CROP_MODES)}")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(
                f"interpolation {self.interpolation!r} is not one of {', '.join(INTERPOLATIONS)}"
            )
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError(f"mean {self.mean} and std {self.std} need 3 values each, and std positive ones")

    def __call__(self, images: ImageSource | Iterable[ImageSource]) -> np.ndarray:
        """One image or several, as a float32 array of shape (batch, 3, height, width)."""
        sources = as_list(images)
        batch = np.empty((len(sources), 3, *self.size), np.float32)
        for image, source in zip(batch, sources):
            image[...] = np.asarray(self._crop(read_rgb(source))).transpose(2, 0, 1)
        batch /= 255
        batch -= np.array(self.mean, np.float32).reshape(3, 1, 1)
        batch /= np.array(self.std, np.float32).reshape(3, 1, 1)
        return batch

    def _crop(self, image: Image) -> Image:
        from PIL.Image import Resampling

        resampling = Resampling[self.interpolation.upper()]
        height, width = self.size
        full_height, full_width = self._resized(image.height, image.width)
        top, left = round((full_height - height) / 2), round((full_width - width) / 2)
        right, bottom = left + width, top + height
        if max(full_height, full_width) <= _LONGEST_RESIZED_SIDE:
            return image.resize((full_width, full_height), resampling).crop((left, top, right, bottom))
        across, down = image.width / full_width, image.height / full_height
        box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
        return image.resize((width, height), resampling, box)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """The size to which an image is resized before the crop. The roundings are timm's."""
        least_height, least_width = (math.floor(side / self.crop_pct) for side in self.size)
        if self.crop_mode == "squash":
            return least_height, least_width
        if least_height == least_width:
            short = min(height, width)
            return least_height * height // short, least_width * width // short
        shrink = min(height / least_height, width / least_width)
        return round(height / shrink), round(width / shrink)
