"""What the packages' jobs work on: pages, sound, sentences and photographs, and the models' files."""

import contextlib
from functools import cache
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import package_job
from benchmarks.networks import import_timm

SAMPLE_RATE, PIPER_SAMPLE_RATE = 16000, 22050
WORDS = """
    morning river window garden letter evening market station winter harbour candle meadow teacher bridge
    quiet narrow golden distant heavy gentle early bright carried watched opened followed painted crossed
    beside under toward across before the the the a a and and with of in
""".split()  # noqa: SIM905


def sentence(rng: np.random.Generator, fewest: int = 3, most: int = 16) -> str:
    return " ".join(rng.choice(WORDS, rng.integers(fewest, most + 1))).capitalize() + "."


def page(rng: np.random.Generator) -> np.ndarray:
    from PIL import Image, ImageDraw

    width, height, size = rng.integers((700, 800, 22), (1100, 1400, 30)).tolist()
    image = Image.new("RGB", (width, height), "white")
    for top in range(40, height - 60, 2 * size):
        text = sentence(rng, 2, width // (4 * size))
        ImageDraw.Draw(image).text((40, top), text, "black", font_size=size)
    return np.asarray(image)


def photograph(rng: np.random.Generator) -> np.ndarray:
    """A part of one of the two that come with ultralytics, in OpenCV's order of colours."""
    from PIL import Image

    name = rng.choice(["bus", "zidane"])
    pixels = np.asarray(Image.open(installed("ultralytics", f"assets/{name}.jpg")))
    top, left, bottom, right = rng.integers(1, 200, 4)
    return np.ascontiguousarray(pixels[top:-bottom, left:-right, ::-1])


def speech(rng: np.random.Generator, shortest: int, longest: int) -> np.ndarray:
    """So many seconds of a few sentences, over and over, at changing loudness and with pauses and noise."""
    sound, start = rng.normal(0, 0.003, rng.integers(shortest * SAMPLE_RATE, longest * SAMPLE_RATE)), 0
    while len(rest := sound[start:]):
        spoken = spoken_sentences()[rng.integers(len(spoken_sentences()))][: len(rest)]
        rest[: len(spoken)] += rng.uniform(0.2, 0.9) * spoken
        start += len(spoken) + rng.integers(4 * SAMPLE_RATE)
    return sound.astype(np.float32)


@cache
def spoken_sentences() -> list[np.ndarray]:
    say, rng, sounds = package_job.piper(*piper_files()), np.random.default_rng(0), []
    for _, sound in map(say, [sentence(rng) for _ in range(4)]):
        times = np.arange(0, len(sound), PIPER_SAMPLE_RATE / SAMPLE_RATE)
        sounds.append(np.interp(times, np.arange(len(sound)), sound))
    return sounds


def installed(package: str, name: str) -> Path:
    return Path(metadata.distribution(package).locate_file(f"{package}/{name}"))


def rapidocr_files(work: Path) -> list[Path]:
    """Its defaults, which come with it. Given by name, they are never downloaded."""
    names = "PP-OCRv6_det_small", "ch_ppocr_mobile_v2.0_cls_mobile", "PP-OCRv6_rec_small"
    return [installed("rapidocr", f"models/{name}.onnx") for name in names]


def piper_files(work: Path | None = None) -> list[Path]:
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{name}.json")  # Piper looks for it beside the model.
    return [Path(hf_hub_download("rhasspy/piper-voices", name))]


def kokoro_files(work: Path) -> list[Path]:
    """The model, and one voice, "average", which is made from its weights.

    A random style gives noise that is far too loud. But a style enters through layers `w @ style + b`, and
    training moved `w` along the styles that it saw as it moved `b`. So `b @ w` points to their average.
    """
    import onnx
    from huggingface_hub import hf_hub_download

    model = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(model).graph.initializer}
    layers, halves = [name.removesuffix("weight") for name in weights if name.endswith(".fc.weight")], []
    for part in ("decoder.", "encoder.predictor."):
        half = sum(weights[f"{x}bias"] @ weights[f"{x}weight"] for x in layers if x.startswith(part))
        halves.append(half / np.linalg.norm(half))
    by_phonemes = np.broadcast_to(np.concatenate(halves), (510, 1, 256))
    np.savez(voices := work / "voices.npz", average=by_phonemes)
    return [model, voices]


def yolo_files(work: Path) -> list[Path]:
    """YOLO11n with its suppression step, and seeded weights with which it finds some dozens of boxes."""
    if (path := work / "yolo11n.onnx").exists():
        return [path]
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo, rng = YOLO("yolo11n.yaml"), np.random.default_rng(0)
    pictures = [torch.from_numpy(photograph(rng)).flip(2).permute(2, 0, 1)[None] / 255 for _ in range(4)]
    batch = torch.cat([torch.nn.functional.interpolate(picture, (640, 640)) for picture in pictures])
    with torch.no_grad():
        # Untrained, its activations fade to nothing. So each norm takes its statistics from the pictures.
        for norm in (x for x in yolo.model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
            norm.momentum = 1
            norm.weight.fill_(0.5)
            norm.bias.fill_(1)  # SiLU is nearly straight there, so no score grows until it rounds to 1.
        yolo.model.train()(batch)
        for last in (branch[-1] for branch in yolo.model.model[-1].cv3):
            last.weight *= 3
            last.bias.zero_()
        # One place in 100 then passes the usual threshold of 0.25.
        scores = yolo.model.eval()(batch)[0][:, 4:].amax(1)
        for last in (branch[-1] for branch in yolo.model.model[-1].cv3):
            last.bias += torch.tensor(0.25).logit() - scores.quantile(0.99).logit()
    with contextlib.chdir(work), traceable_nms():
        yolo.export(format="onnx", nms=True, simplify=False)
    return [path]


def traceable_nms() -> contextlib.AbstractContextManager:
    """The export traces torchvision's native `nms`, which is missing if that was built for another PyTorch.

    Only the call is recorded, so its answer need not be right.
    """
    import torch

    try:
        import torchvision  # noqa: F401
    except RuntimeError:
        import_timm()
        torch.library.impl("torchvision::nms", "cpu", lambda boxes, scores, _: scores.argsort())
        return mock.patch("torchvision.ops.nms", torch.ops.torchvision.nms)
    return contextlib.nullcontext()
