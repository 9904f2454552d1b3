"""Images of every kind become the same input as a clean photo, and bad ones give a short error."""

import io
import sys

import numpy as np
import pytest
from PIL import Image
from timm_oracle import CAT, COFFEE

from stridewise import models

pytestmark = pytest.mark.cpu

ORIENTATION = 0x0112


@pytest.fixture(scope="module")
def model():
    return models.load("resnet18")


@pytest.fixture
def cat():
    return Image.open(CAT).convert("RGB")


def deep(image, white, dtype):
    """The image in grey, with samples that run from 0 to `white`."""
    return Image.fromarray((np.asarray(image.convert("L")) * (white / 255)).astype(dtype))


def transparent_palette(image):
    image = image.quantize(255)
    image.paste(255, (0, 0, 20, 20))
    image.info["transparency"] = 255
    return image


# File name: how to make it from the photo, and the mode in which Pillow reads it back.
KINDS = {
    "grey.png": (lambda image: image.convert("L"), "L"),
    "grey-alpha.png": (lambda image: image.convert("LA"), "LA"),
    "palette.gif": (lambda image: image.quantize(), "P"),
    "transparent-palette.png": (transparent_palette, "P"),
    "alpha.png": (lambda image: image.convert("RGBA"), "RGBA"),
    "cmyk.jpg": (lambda image: image.convert("CMYK"), "CMYK"),
    "16-bit.png": (lambda image: deep(image, 65535, "<u2"), "I;16"),
    "big-endian.tiff": (lambda image: deep(image, 65535, ">u2"), "I;16B"),
    "32-bit.tiff": (lambda image: deep(image, 65535, np.int32), "I"),
    "float.tiff": (lambda image: deep(image, 1, np.float32), "F"),
    "1-bit.png": (lambda image: image.resize((1804, 1200)).convert("1"), "1"),
}


@pytest.mark.parametrize("file_name", KINDS)
def test_every_kind_of_photo_shows_a_cat(model, cat, file_name, tmp_path):
    make, mode = KINDS[file_name]
    path = tmp_path / file_name
    make(cat).save(path)
    with Image.open(path) as stored:
        assert stored.mode == mode
    x = model.preprocess(path)
    clean = cat.convert("L") if Image.getmodebase(mode) == "L" else cat
    assert np.abs(x - model.preprocess(clean)).mean() < 0.06  # Three and a half levels of 255.
    assert " cat" in model.labels[model(x).argmax()]


@pytest.mark.parametrize(
    ("white", "dtype"),
    [(255, np.uint16), (4095, np.uint16), (65535, np.int32), (1, np.float32), (255, np.float32)],
)
def test_deep_samples_are_scaled_by_their_range(model, cat, white, dtype):
    np.testing.assert_array_equal(
        model.preprocess(deep(cat, white, dtype)), model.preprocess(cat.convert("L"))
    )


def test_floats_that_are_not_finite_are_black(model):
    samples = np.array([[np.nan, np.inf], [-np.inf, 1]], np.float32)
    expected = np.array([[0, 0], [0, 255]], np.uint8)
    np.testing.assert_array_equal(*model.preprocess([Image.fromarray(samples), Image.fromarray(expected)]))


def test_transparent_pixels_are_white(model, cat):
    hidden = cat.copy()
    hidden.putalpha(0)
    np.testing.assert_array_equal(*model.preprocess([hidden, Image.new("RGB", cat.size, "white")]))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(model, cat, orientation, suffix, tmp_path):
    pixels = np.asarray(cat)
    if orientation > 4:  # The stored rows are the picture's columns.
        pixels = pixels.swapaxes(0, 1)
    flips = {2: 1, 3: (0, 1), 4: 0, 6: 0, 7: (0, 1), 8: 1}.get(orientation, ())
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    path = tmp_path / f"turned.{suffix}"
    Image.fromarray(np.flip(pixels, flips)).save(path, exif=exif)
    with Image.open(path) as opened:
        for x in model.preprocess([path, opened, opened]):
            np.testing.assert_array_equal(x, model.preprocess(cat)[0])


def test_a_rotated_jpeg_shows_a_cat(model, cat, tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    cat.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif, quality=95)
    x = model.preprocess(tmp_path / "phone.jpg")
    assert np.abs(x - model.preprocess(cat)).mean() < 0.06
    assert " cat" in model.labels[model(x).argmax()]


def test_damaged_exif_does_not_lose_the_photo(model, cat, tmp_path):
    cat.save(tmp_path / "cat.png", exif=b"Exif\0\0nonsense")
    np.testing.assert_array_equal(model.preprocess(tmp_path / "cat.png"), model.preprocess(cat))


def test_paths_and_images_mix_in_any_iterable(model, cat):
    batch = model.preprocess(iter([str(CAT), COFFEE, cat]))
    assert batch.shape == (3, 3, 224, 224)
    np.testing.assert_array_equal(batch[0], batch[2])
    np.testing.assert_array_equal(batch[1], model.preprocess(str(COFFEE))[0])


@pytest.mark.parametrize("size", [(1, 1), (1, 200_000), (200_000, 1)])
def test_slivers_are_cropped_at_their_centre(model, size):
    image = Image.new("RGB", size)
    x, y = size[0] // 2, size[1] // 2
    image.paste("red", (x - 5, y - 5, x + 5, y + 5))
    np.testing.assert_array_equal(*model.preprocess([image, Image.new("RGB", (224, 224), "red")]))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.write_bytes(b""), "not an image"),
        (lambda path: path.write_text("<html>404</html>"), "not an image"),
        (lambda path: path.write_bytes(CAT.read_bytes()[:50_000]), "(?i:truncated)"),
    ],
    ids=["missing", "directory", "empty", "text", "truncated"],
)
def test_a_bad_file_is_named_with_the_cause(model, make, cause, tmp_path):
    make(tmp_path / "bad.png")
    with pytest.raises(models.ImageError, match=rf"^cannot read .*bad\.png: .*{cause}"):
        model.preprocess([CAT, tmp_path / "bad.png"])


def test_bad_images_in_memory(model):
    with pytest.raises(models.ImageError, match=r"(?i)truncated"):
        model.preprocess(Image.open(io.BytesIO(CAT.read_bytes()[:50_000])))
    with pytest.raises(models.ImageError, match="no pixels"):
        model.preprocess(Image.new("RGB", (0, 4)))
    with pytest.raises(TypeError, match="fromarray"):
        model.preprocess(np.zeros((8, 8, 3), np.uint8))


def test_missing_pillow_says_what_to_install(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r'needs pillow: run pip install "\.\[models\]"'):
        model.preprocess(CAT)
