"""Images of every kind become the same input as a clean photo, and bad ones give a short error."""

import io
import sys

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from timm_oracle import CAT, COFFEE, PHOTOS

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
    "16-bit.pgm": (lambda image: deep(image, 65535, np.int32), "I"),
    "16-bit.jp2": (lambda image: deep(image, 65535, "<u2"), "I;16"),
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


@pytest.fixture
def grey(cat):
    return np.asarray(cat.convert("L"))


def assert_shows(model, source, pixels):
    """The source gives the same input as these 8-bit pixels."""
    np.testing.assert_array_equal(*model.preprocess([source, Image.fromarray(np.uint8(pixels))]))


@pytest.mark.parametrize("brightest", [200, 4200, 5000, 65535])
def test_the_brightest_sample_does_not_set_the_scale(model, grey, brightest, tmp_path):
    samples = (grey * (min(brightest, 4000) / 255)).astype(np.uint16)
    samples[150, 200] = brightest
    Image.fromarray(samples).save(tmp_path / "dark.png")
    assert_shows(model, tmp_path / "dark.png", np.rint(samples / 257))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("dtype", "white", "photometric"),
    [
        ("u1", 255, "miniswhite"),
        ("u2", 2**16 - 1, "minisblack"),
        ("u2", 2**16 - 1, "miniswhite"),
        ("u2", 2**16 - 1, "rgb"),
        ("u4", 2**32 - 1, "minisblack"),
        ("f4", 1, "minisblack"),
        ("f4", 1, "miniswhite"),
    ],
)
def test_a_tiffs_tags_set_black_and_white(model, cat, grey, dtype, white, photometric, compression, tmp_path):
    pixels = np.asarray(cat) if photometric == "rgb" else grey
    levels = 255 - pixels if photometric == "miniswhite" else pixels
    path = tmp_path / "scan.tiff"
    samples = (levels * (white / 255)).astype(dtype)
    tifffile.imwrite(path, samples, photometric=photometric, compression=compression)
    assert_shows(model, path, pixels)
    with Image.open(path) as opened:
        assert_shows(model, opened, pixels)


def test_a_12_bit_tiff_is_white_at_4095(model, grey, tmp_path):
    pixels = grey[:, :450]
    samples = np.rint(pixels * (4095 / 255)).astype(">u2")
    bits = np.unpackbits(samples.view(np.uint8)).reshape(-1, 16)[:, 4:]
    path = tmp_path / "camera.tiff"
    tifffile.imwrite(path, np.zeros_like(pixels, np.uint16))
    with tifffile.TiffFile(path, mode="r+") as file:  # tifffile needs a plugin to pack bits itself.
        file.pages[0].tags["BitsPerSample"].overwrite(12)
        file.filehandle.seek(file.pages[0].dataoffsets[0])
        file.filehandle.write(np.packbits(bits).tobytes())
    assert_shows(model, path, pixels)


def test_a_pgm_is_white_at_its_stated_maximum(model, grey, tmp_path):
    samples = np.rint(grey[:40, :60] * (1023 / 255)).astype(">u2")
    (tmp_path / "10-bit.pgm").write_bytes(b"P5 60 40 1023\n" + samples.tobytes())
    assert_shows(model, tmp_path / "10-bit.pgm", grey[:40, :60])


def test_a_16_bit_png_keeps_its_transparent_value(model, grey, tmp_path):
    samples = grey * np.uint16(257)
    samples[100:200] = 1
    Image.fromarray(samples).save(tmp_path / "cut.png", transparency=1)
    assert_shows(model, tmp_path / "cut.png", np.where(samples == 1, 255, grey))


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (np.int8([[0, 100]]), {}, "signed integers"),
        (np.int16([[-1000, 3000]]), {}, "signed integers"),
        (np.int32([[0, 65535]]), {}, "signed integers"),
        (np.float32([[0, 255]]), {}, "float samples run from 0 to 255"),
        (np.float32([[-1, 1]]), {}, "float samples run from -1 to 1"),
        (np.float32([[0, np.inf]]), {}, "float samples run from 0 to inf"),
        (np.float32([[0, np.nan]]), {}, "float samples run from nan"),
        (np.float32([[0, 1]]), {"byteorder": ">", "compression": "zlib"}, "big-endian floats"),
        (np.ones((3, 8, 8), np.uint16), {"photometric": "rgb", "planarconfig": "separate"}, "planes"),
    ],
)
def test_samples_with_no_sure_meaning_are_refused(model, samples, options, cause, tmp_path):
    tifffile.imwrite(tmp_path / "data.tiff", samples, **options)
    with pytest.raises(models.ImageError, match=rf"data\.tiff: .*{cause}"):
        model.preprocess(tmp_path / "data.tiff")


def test_an_image_in_memory_is_scaled_by_its_mode(model, cat, grey):
    assert_shows(model, deep(cat, 65535, np.uint16), grey)
    assert_shows(model, deep(cat, 1, np.float32), grey)
    with pytest.raises(models.ImageError, match=r"signed integers.*scale them"):
        model.preprocess(deep(cat, 65535, np.int32))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied(model, mode, tmp_path):
    """The expected colour follows from the definitions of Adobe RGB and sRGB, which share red and blue."""
    with Image.open(PHOTOS / "rocket.jpg") as photo:
        adobe_rgb = photo.info["icc_profile"]
    stored = Image.new("RGB", (8, 8), (180, 110, 60)).convert(mode, palette=Image.Palette.ADAPTIVE)
    stored.save(tmp_path / "wide.png", icc_profile=adobe_rgb)
    linear = [[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]] @ (np.r_[180, 110, 60] / 255) ** 2.2
    srgb = np.rint(255 * (1.055 * linear ** (1 / 2.4) - 0.055))
    assert_shows(model, tmp_path / "wide.png", np.broadcast_to(srgb, (8, 8, 3)))


def test_a_damaged_colour_profile_does_not_lose_the_photo(model, cat, tmp_path):
    cat.save(tmp_path / "cat.png", icc_profile=b"nonsense")
    assert_shows(model, tmp_path / "cat.png", cat)


def test_transparent_pixels_are_white(model, cat):
    hidden = cat.copy()
    hidden.putalpha(0)
    np.testing.assert_array_equal(*model.preprocess([hidden, Image.new("RGB", cat.size, "white")]))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(model, cat, orientation, suffix, mode, tmp_path):
    cat = cat.convert(mode)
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


def test_a_deep_photo_is_turned_upright_too(model, grey, tmp_path):
    samples = np.rot90(255 - grey) * np.uint16(257)
    orientation = (ORIENTATION, "H", 1, 6, True)
    options = {"photometric": "miniswhite", "extratags": [orientation]}
    tifffile.imwrite(tmp_path / "turned.tiff", samples, **options)
    assert_shows(model, tmp_path / "turned.tiff", grey)


@pytest.mark.parametrize("bits", [8, 10])
def test_a_phones_heic_photo_is_turned_upright_once(model, cat, bits, tmp_path):
    """HEIC states the rotation both in the container and in EXIF."""
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    pixels = np.rot90(cat)
    mode, samples = ("RGB", pixels) if bits == 8 else ("RGB;16", pixels * np.uint16(257))
    path = tmp_path / "IMG_0001.HEIC"
    pillow_heif.encode(mode, cat.size[::-1], samples.tobytes(), path, exif=exif.tobytes(), quality=90)
    x = model.preprocess(path)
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
