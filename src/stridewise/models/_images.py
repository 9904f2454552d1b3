"""Any image that Pillow decodes, as the upright 8-bit RGB picture that a viewer would show."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stridewise.models._errors import ImageError, needs, reason

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "Image | str | os.PathLike[str]"

_EXIF_ORIENTATION = 0x0112
# For each EXIF orientation, the member of Pillow's Transpose that undoes it.
_UNDO_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def as_list(images: Any) -> list[ImageSource]:
    """One image or several, as a list. Text and pixel arrays are iterable, but are not several images."""
    several = isinstance(images, Iterable) and not isinstance(images, str | bytes | np.ndarray)
    return list(images) if several else [images]


def read_rgb(source: ImageSource) -> Image:
    """Decode a path or a Pillow image. The caller's image is left as it is."""
    with needs("pillow", "reading images"):
        import PIL.Image

    if isinstance(source, PIL.Image.Image):
        name = getattr(source, "filename", None) or "the image"
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    else:
        hint = ": wrap pixels in PIL.Image.fromarray" if isinstance(source, np.ndarray) else ""
        raise TypeError(f"an image is a PIL image or a path, not {type(source).__name__}{hint}")

    try:
        if isinstance(source, PIL.Image.Image):
            return _to_rgb(_upright(source))
        with PIL.Image.open(source) as image:
            return _to_rgb(_upright(image))
    except PIL.UnidentifiedImageError as error:
        raise ImageError(f"cannot read {name}: not an image in a format that Pillow knows") from error
    except Exception as error:  # Pillow's decoders report damage with a dozen types of exception.
        raise ImageError(f"cannot read {name}: {reason(error)}") from error


def _upright(image: Image) -> Image:
    """Apply the EXIF orientation. ImageOps.exif_transpose also rewrites the tags, and fails on odd ones."""
    from PIL.Image import Transpose

    image.load()
    try:
        undo = _UNDO_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # Damaged metadata does not spoil the pixels.
        undo = None
    return image.transpose(Transpose[undo]) if undo else image


def _to_rgb(image: Image) -> Image:
    import PIL.Image

    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.mode.startswith(("I", "F")):
        image = PIL.Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:  # The colour under a transparent pixel is arbitrary: show white there.
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Scale deep grey samples, which Pillow would clip at 255.

    The mode does not say which value is white, so take the first usual one that holds the brightest sample.
    """
    values = np.nan_to_num(samples.astype(np.float32), nan=0.0, posinf=0.0, neginf=0.0)
    brightest = float(values.max())
    if samples.dtype.kind == "f" and brightest < 2:  # Filtered floats overshoot their white a little.
        white = 1.0
    else:
        white = next((top for top in (255, 4095, 65535) if brightest < 1.1 * top), brightest)
    scaled: np.ndarray = np.rint(values.clip(0, white) * (255 / white))
    return scaled.astype(np.uint8)
