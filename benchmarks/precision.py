"""Pretrained networks in int8 and in bfloat16, beside the peers in that precision and our own float32."""

import logging
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks import networks
from benchmarks.harness import OURS, Comparison, compare_all
from benchmarks.options import add_comparison_options
from benchmarks.report import Report, comparison_data
from benchmarks.runtimes import Inputs, open_onnxruntime, open_openvino
from benchmarks.streams import minilm_file
from benchmarks.worker import Call, Contender, Worker

CLASSIFIERS = ["mobilenetv2_100", "resnext50_32x4d", "resnet50", "efficientnet_b0"]
MINILM, TOKENS = "MiniLM", 128
FLOAT32 = "our float32"
# The photographs that come with scikit-image and scikit-learn.
PHOTOS = {
    "skimage.data": ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"],
    "sklearn.datasets.images": ["china.jpg", "flower.jpg"],
}
CALIBRATION_SAMPLES, SAMPLES = 14, 28


def photos(count: int, seed: int) -> list[Inputs]:
    """Square crops of random size and place, normalised as for ImageNet."""
    from PIL import Image

    rng, crops = np.random.default_rng(seed), []
    paths = [resources.files(package) / name for package, names in PHOTOS.items() for name in names]
    for number in range(count):
        image = Image.open(paths[number % len(paths)]).convert("RGB")
        side = int(min(image.size) * rng.uniform(0.6, 1))
        left, top = (rng.integers(length - side + 1) for length in image.size)
        crop = image.resize(networks.IMAGE_SHAPE[1:], Image.BICUBIC, (left, top, left + side, top + side))
        pixels = (np.asarray(crop) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        crops.append({"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return crops


def samples(name: str) -> list[Inputs]:
    if name != MINILM:
        return photos(SAMPLES, seed=1)
    sentences = np.random.default_rng(0).integers(1000, 30000, (SAMPLES, 1, TOKENS))
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in sentences]


def float_file(name: str, folder: Path) -> Path:
    def write(path: Path) -> None:
        import torch

        network = networks.import_timm().create_model(name, pretrained=True).eval()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            x = torch.from_numpy(networks.images(1))
            torch.onnx.export(network, (x,), path, input_names=["x"], dynamo=False)

    return minilm_file() if name == MINILM else networks.write_once(folder / f"{name}-pretrained.onnx", write)


def int8_file(name: str, folder: Path) -> Path:
    """By ONNX Runtime's quantiser: QDQ, per channel, uint8 activations. MiniLM's is the published one."""

    def write(path: Path) -> None:
        from onnxruntime import quantization

        class Calibration(quantization.CalibrationDataReader):
            get_next = partial(next, iter(photos(CALIBRATION_SAMPLES, seed=0)), None)

        logging.disable(logging.WARNING)  # It advises a step that changes nothing for these files.
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(float_file(name, folder), path, Calibration(), **options)

    if name == MINILM:
        return minilm_file("model_quantized")
    return networks.write_once(folder / f"{name}-int8.onnx", write)


def open_stridewise(graph: bytes, threads: int, precision: str) -> Callable[[Inputs], list[np.ndarray]]:
    import stridewise.onnx

    return partial(stridewise.onnx.load(graph, precision=precision).run, None)


def ready(opener: Callable, graph: Path, name: str, count: int, threads: int) -> Call:
    """The first outputs for so many samples."""
    run, inputs = opener(graph.read_bytes(), threads), samples(name)[:count]
    return (lambda: run(inputs[0])[0]) if count == 1 else lambda: np.stack([run(x)[0].copy() for x in inputs])


def contenders(precision: str, name: str, folder: Path, count: int) -> dict[str, Contender]:
    original = float_file(name, folder)
    graph, floats = (int8_file(name, folder), "float32") if precision == "int8" else (original, precision)
    openers = {
        OURS: partial(open_stridewise, precision=floats),
        **({"onnxruntime": open_onnxruntime} if precision == "int8" else {}),
        "openvino": partial(open_openvino, precision=floats),
    }
    found = {key: partial(ready, opener, graph, name, count) for key, opener in openers.items()}
    return found | {
        FLOAT32: partial(ready, partial(open_stridewise, precision="float32"), original, name, count)
    }


class Accuracy(NamedTuple):
    """Against ONNX Runtime's float32 results, over all the samples."""

    distance: float  # As a share of their norm.
    same_class: int | None  # How many samples keep their first class, if the network is a classifier.


def accuracies(precision: str, name: str, options: Namespace) -> dict[str, Accuracy]:
    def results(key: str, contender: Contender) -> np.ndarray:
        with Worker(key, options.threads) as worker:
            return worker.load(contender)[0]

    def accuracy(found: np.ndarray) -> Accuracy:
        same_class = int(np.sum(found.argmax(-1) == exact.argmax(-1))) if name in CLASSIFIERS else None
        return Accuracy(float(np.linalg.norm(found - exact) / np.linalg.norm(exact)), same_class)

    original = float_file(name, options.work)
    exact = results("float32", partial(ready, open_onnxruntime, original, name, SAMPLES))
    runs = contenders(precision, name, options.work, SAMPLES)
    return {key: accuracy(results(key, run)) for key, run in runs.items() if key in options.contenders}


def row_of(comparison: Comparison, errors: dict[str, Accuracy]) -> tuple[dict[str, str], float | None]:
    """Also gives the ratio against the fastest peer, if one ran beside ours."""
    times = comparison.medians
    peers = [seconds for key, seconds in times.items() if key not in (OURS, FLOAT32)]
    row = {"case": comparison.name}
    row |= {
        f"{key} (ms; distance)": f"{t * 1e3:.2f}; {errors[key].distance:.3f}"
        for key, t in times.items()
        if key != FLOAT32
    }
    ratio = min(peers) / times[OURS] if peers and OURS in times else None
    row |= {"ratio": f"{ratio:.2f}"} if ratio else {}
    if OURS in times and FLOAT32 in times:
        row["over our float32"] = f"{times[FLOAT32] / times[OURS]:.2f}"
    if OURS in errors and errors[OURS].same_class is not None:
        row[f"our same class, of {SAMPLES}"] = str(errors[OURS].same_class)
    return row, ratio


def add_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser, [OURS, "onnxruntime", "openvino", FLOAT32], seconds=0.1)


def run(options: Namespace) -> Report:
    work = {f"int8 {name}": ("int8", name) for name in [*CLASSIFIERS, MINILM]}
    work |= {f"bfloat16 {name}": ("bfloat16", name) for name in CLASSIFIERS}
    cases = {title: partial(contenders, *pair, options.work, 1) for title, pair in work.items()}
    # No tolerance holds between libraries that round every layer, so each one's distance stands by its time.
    comparisons = compare_all(cases, options, check=lambda _: {})
    errors = {c.name: accuracies(*work[c.name], options) for c in comparisons}
    rows, ratios = zip(*(row_of(c, errors[c.name]) for c in comparisons))
    by_title = dict(zip((c.name for c in comparisons), ratios))
    groups = {
        "int8, without EfficientNet-B0": [
            t for t in work if t.startswith("int8") and "efficientnet" not in t
        ],
        "bfloat16": [title for title in work if title.startswith("bfloat16")],
    }
    means = {
        group: geometric_mean(map(by_title.get, titles))
        for group, titles in groups.items()
        if all(map(by_title.get, titles))
    }
    summary = [{"ratios of": group, "geometric mean": f"{mean:.2f}"} for group, mean in means.items()]
    data = [
        comparison_data(c)
        | {"accuracy": {key: x._asdict() for key, x in errors[c.name].items()}, "ratio": by_title[c.name]}
        for c in comparisons
    ]
    return Report([list(rows), summary], {"cases": data, "geometric_means": means})
