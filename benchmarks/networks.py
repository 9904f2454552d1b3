"""timm's networks with seeded weights, and the files through which every contender gets them."""

import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from benchmarks import BenchmarkError

if TYPE_CHECKING:
    import torch

IMAGE_SHAPE = (3, 224, 224)
CALIBRATION_BATCH = 8


def images(batch: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((batch, *IMAGE_SHAPE), np.float32)


@cache
def import_timm() -> ModuleType:
    """timm imports torchvision, which fails to load if it was built for another build of PyTorch.

    All that it lacks then is two operators that no classifier uses, and declaring them is enough.
    """
    import torch

    try:
        import torchvision  # noqa: F401
    except RuntimeError:
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        for operator in ["nms", "qnms"]:
            torch.library.define(f"torchvision::{operator}", schema)
    import timm

    return timm


def create(name: str) -> "torch.nn.Module":
    timm = import_timm()
    if not timm.is_model(name):
        raise BenchmarkError(f"timm has no model {name!r}: choose from stridewise.models.names()")
    return timm.create_model(name)


def load(name: str, weights: Path) -> "torch.nn.Module":
    from safetensors.torch import load_file

    network = create(name)
    network.load_state_dict(load_file(weights))
    return network.eval()


def seeded(name: str) -> "torch.nn.Module":
    """A network with random weights, every one of which bears on its result.

    As timm makes it, the last batch norm of a residual branch scales by zero, and the signal dies out
    under the initial statistics, so that a wrong result would pass any check. Here the scales are
    random, and the statistics are those of a forward pass.
    """
    import torch

    torch.manual_seed(0)
    network = create(name).train()
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.25, 0.75)
                layer.bias.normal_(0, 0.25)
                layer.momentum = 1.0
        network(torch.from_numpy(images(CALIBRATION_BATCH, seed=1)))
    return network.eval()


def write_once(path: Path, write: Callable[[Path], None]) -> Path:
    """Keeps a file from an earlier run. One that was interrupted never gets its final name."""
    if not path.exists():
        unfinished = path.with_suffix(".partial")
        write(unfinished)
        unfinished.replace(path)
    return path


def weights_file(name: str, folder: Path) -> Path:
    def write(path: Path) -> None:
        from safetensors.torch import save_file

        save_file(seeded(name).state_dict(), path)

    return write_once(folder / f"{name}.safetensors", write)


def onnx_file(name: str, weights: Path, batch: int) -> Path:
    """The graph has a fixed batch size, which lets the runtimes plan best."""

    def write(path: Path) -> None:
        import torch

        network = load(name, weights)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            torch.onnx.export(network, (torch.from_numpy(images(batch)),), path, dynamo=False)

    return write_once(weights.with_name(f"{name}-batch{batch}.onnx"), write)
