"""Any image that Pillow decodes, as the upright 8-bit sRGB picture that a viewer would show."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stridewise.models._errors import ImageError, needs, reason
from stridewise.models._samples import to_8_bits

if TYPE_CHECKING:
    from PIL.Image import Image, Transpose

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
# The mode in which a colour profile applies, for the modes that are not RGB or a palette of it.
_COLOUR_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK", "LAB": "LAB"}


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
        with needs("pillow-heif", "reading image files"):
            import pillow_heif
        pillow_heif.register_heif_opener()
    else:
        hint = ": wrap pixels in PIL.Image.fromarray" if isinstance(source, np.ndarray) else ""
        raise TypeError(f"an image is a PIL image or a path, not {type(source).__name__}{hint}")

    try:
        if isinstance(source, PIL.Image.Image):
            return _as_shown(source)
        with PIL.Image.open(source) as image:
            return _as_shown(image)
    except PIL.UnidentifiedImageError as error:
        raise ImageError(f"cannot read {name}: not an image in a format that Pillow knows") from error
    except Exception as error:  # Pillow's decoders report damage with a dozen types of exception.
        raise ImageError(f"cannot read {name}: {reason(error)}") from error


def _as_shown(stored: Image) -> Image:
    import PIL.Image

    _decode(stored)
    if 0 in stored.size:
        raise ValueError("it has no pixels")
    image, profile = to_8_bits(stored), stored.info.get("icc_profile")
    mode = _COLOUR_MODES.get(image.mode, "RGB")
    if image.has_transparency_data:  # The colour under a transparent pixel is arbitrary: show white there.
        rgba, white = image.convert("RGBA"), PIL.Image.new("RGB", image.size, "white")
        image = PIL.Image.composite(_to_srgb(rgba.convert(mode), profile), white, rgba)
    else:
        image = _to_srgb(image.convert(mode), profile)
    undo = _undo_orientation(stored)
    return image if undo is None else image.transpose(undo)


def _decode(image: Image) -> None:
    """Load the pixels. Given a TIFF's name, Pillow maps the file, and scrambles one that is on its side."""
    from PIL.TiffImagePlugin import TiffImageFile

    if not (isinstance(image, TiffImageFile) and image.tile):  # No tiles are left once it is loaded.
        image.load()
        return
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _to_srgb(image: Image, profile: bytes | None) -> Image:
    """Convert from the embedded colour profile. An image without one is sRGB already."""
    if not profile:
        return image.convert("RGB")
    from PIL import ImageCms

    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, image.mode, "RGB")
    except ImageCms.PyCMSError:  # It is damaged, or left over from before a conversion such as RGB to grey.
        return image.convert("RGB")
    return transform.apply(image)


def _undo_orientation(image: Image) -> Transpose | None:
    """What undoes the EXIF orientation. ImageOps.exif_transpose rewrites the tags, and fails on odd ones."""
    from PIL.Image import Transpose

    try:
        undo = _UNDO_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # Damaged metadata does not spoil the pixels.
        return None
    return Transpose[undo] if undo else None
