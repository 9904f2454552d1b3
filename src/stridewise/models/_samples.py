"""Samples of more than 8 bits, which Pillow would clip at 255. The format says which value is white."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

# TIFF's tags, and the values of theirs that matter here.
_BITS_PER_SAMPLE = 258
_COMPRESSION, _UNCOMPRESSED = 259, 1
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
_PLANAR_CONFIGURATION, _SEPARATE_PLANES = 284, 2
_SAMPLE_FORMAT, _SIGNED = 339, 2

_REMEDY = "scale them to uint8, to uint16, or to floats from 0 to 1"


def to_8_bits(image: Image) -> Image:
    """The image with 0 as black and 255 as white, or an error if its format leaves those open."""
    import PIL.Image

    tags = getattr(image, "tag_v2", {})
    if tags and (layout := _misread_layout(image, tags)):
        raise ValueError(f"Pillow misreads a TIFF with {layout}: save it another way, such as PNG")
    if _is_signed(image, tags):
        raise ValueError(f"its samples are signed integers, which have no set black and white: {_REMEDY}")
    if not image.mode.startswith(("I", "F")):
        return image

    samples = np.asarray(image)
    if image.mode == "F":
        levels = np.rint(samples.astype(np.float64) * 255)
        if not 0 <= levels.min() <= levels.max() <= 255:
            raise ValueError(f"its float samples run from {samples.min():g} to {samples.max():g}: {_REMEDY}")
    else:  # Pillow widens other formats' samples to 16 bits, and keeps TIFF's uint32 in an int32.
        bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
        levels = np.rint(samples.astype(np.uint32) * (255 / (2**bits - 1)))
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts such samples only up to 8 bits.
        levels = 255 - levels

    grey = PIL.Image.fromarray(levels.astype(np.uint8))
    if "transparency" in image.info:  # PNG can name one value as transparent.
        grey.putalpha(PIL.Image.fromarray(samples != image.info["transparency"]))
    return grey


def _misread_layout(image: Image, tags: Any) -> str | None:
    """The kinds of TIFF for which Pillow 10.3 to 13.0 gives wrong samples and no error."""
    if tags.get(_COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED:
        return "compressed big-endian floats" if image.mode == "F" and tags.prefix == b"MM" else None
    if tags.get(_PLANAR_CONFIGURATION) == _SEPARATE_PLANES:  # It reads each plane as plain bytes.
        if tags.get(_BITS_PER_SAMPLE, (1,))[0] > 8:
            return "uncompressed planes of more than 8 bits"
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
            return "uncompressed planes in which zero is white"
    return None


def _is_signed(image: Image, tags: Any) -> bool:
    """Pillow's mode does not tell: int8 in a TIFF is "L", and uint16 in a PGM is "I", as int32 is."""
    if tags:
        return _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    if image.format == "FITS":
        return image.mode.startswith("I")
    return image.mode == "I" and image.format != "PPM"
