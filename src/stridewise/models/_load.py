"""From a model's name and a source of weights to a `Model`."""

import operator
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path

from stridewise.frontend import checked_precision, find_device
from stridewise.models import _catalog, _config, _files, _hub, _weights
from stridewise.models._catalog import Architecture
from stridewise.models._config import Config
from stridewise.models._errors import WeightsError
from stridewise.models._model import IMAGENET_CLASSES, Model

_REPO_ID = r"\w[\w.-]*/\w[\w.-]*"
# Repository names have dots too, so only these endings mark "runs/best.pt" as a file that is missing.
_FILE_SUFFIXES = (".safetensors", ".bin", ".ckpt", ".npz", ".onnx", ".pt", ".pth")


def load(
    name: str,
    weights: str | os.PathLike[str] | None = None,
    num_classes: int | None = None,
    device: str = "cpu",
    *,
    precision: str = "float32",
) -> Model:
    """Load the architecture that timm calls `name`.

    `weights` is a safetensors file with timm's keys, a folder with a model.safetensors, a Hugging Face
    repository id, "random", or `None` for timm's published ImageNet weights. `num_classes` is read from
    the weights when left out; a different number gives a fresh head. `device` is one of `sw.devices()`: the
    model runs there, and its `preprocess`, `params` and `state` give arrays that are there. `precision`
    is as for `stridewise.compile`.
    """
    architecture = _catalog.find(name)
    checked_precision(precision)
    find_device(device)  # Before any download.
    if num_classes is not None and operator.index(num_classes) < 1:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}")

    if weights == "random":
        slots = architecture.slots(num_classes or IMAGENET_CLASSES)
        return Model(
            architecture, slots, _weights.fresh(slots), architecture.preprocessing, None, device, precision
        )

    source = architecture.repo if weights is None else weights
    path, config = _locate(architecture, source)
    arrays = _files.read(path)
    stored_classes = _weights.stored_classes(architecture, arrays)
    slots = architecture.slots(num_classes or stored_classes or IMAGENET_CLASSES)
    head, labels = {}, config.labels(stored_classes or 0)
    if num_classes not in (None, stored_classes):
        head, labels = _weights.fresh({key: slots[key] for key in architecture.head_keys}), ()
    if problems := _weights.misfits(slots, arrays | head):
        owner = _weights.owner(arrays)
        if owner is not None:
            raise WeightsError(f"{source} holds weights for {owner}, not {name}")
        raise WeightsError(f"{source} does not fit {name}: {'; '.join(problems)}")
    if stored_classes is not None:
        _check_classes(source, config, stored_classes)
    architecture = replace(architecture, drop_rates=config.drop_rates)
    return Model(architecture, slots, arrays | head, config.preprocessing, labels, device, precision)


def _check_classes(source: str | os.PathLike[str], config: Config, stored: int) -> None:
    if config.num_classes not in (None, stored):
        claim = f"sets num_classes to {config.num_classes}"
    elif (last := max(config.label_names, default=0)) >= stored:
        claim = f"has label_names for classes up to index {last}"
    else:
        return
    raise WeightsError(f"{source} holds weights for {stored} classes, but its {_hub.CONFIG_FILE} {claim}")


def _locate(architecture: Architecture, source: str | os.PathLike[str]) -> tuple[Path, Config]:
    """The weights' file on this machine, and what is known about them."""
    path = Path(os.path.expanduser(source))
    config = Config(architecture.preprocessing)
    if isinstance(source, str) and _is_repo_id(source):
        path = _hub.snapshot(source, needs_config=source != architecture.repo)
        if source != architecture.repo and not (path / _hub.CONFIG_FILE).exists():
            message = f"found no {_hub.CONFIG_FILE} for {source}: preprocessing as for {architecture.repo}"
            warnings.warn(message, stacklevel=3)
    if not os.path.isdir(path):
        return path, config

    if os.path.lexists(path / _hub.CONFIG_FILE):  # A broken link is an error, not a folder without a config.
        config = _config.read(path / _hub.CONFIG_FILE, architecture.preprocessing)
    # Keys and shapes cannot tell every pair apart: tf_efficientnet_b0 differs in padding and eps alone.
    if config.architecture not in (None, architecture.name):
        raise WeightsError(f"{source} holds weights for {config.architecture}, not {architecture.name}")
    return path / _hub.WEIGHTS_FILE, config


def _is_repo_id(text: str) -> bool:
    return bool(re.fullmatch(_REPO_ID, text)) and not (text.endswith(_FILE_SUFFIXES) or os.path.exists(text))
