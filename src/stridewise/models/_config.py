"""The config.json that timm publishes beside weights: whose they are, their preprocessing, their labels.

Each setting that timm acts on is honoured, or else refused by name.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stridewise.models._errors import WeightsError, reason
from stridewise.models._preprocess import Preprocessing

Fields = dict[str, Any]

# The one value that the architectures here implement, for settings that timm lets vary.
_FIXED = {
    "custom_load": False,
    "features_only": False,
    "global_pool": "avg",
    "hf_hub_filename": "model.safetensors",
    "in_chans": 3,
    "label_offset": 0,
    "output_stride": 32,
}
# These act in training alone, so a model that has them still classifies as in timm.
_DROP_RATES = ("drop_rate", "drop_path_rate", "drop_block_rate")
# Settings that change neither the logits nor timm's default evaluation transform.
_DESCRIPTIVE = (
    *("tag", "license", "description", "notes", "origin_url", "paper_name", "paper_ids"),
    *("source", "url", "file", "hf_hub_id"),
    *("num_features", "first_conv", "classifier", "pool_size", "zero_init_last"),
    *("fixed_input_size", "min_input_size", "test_input_size", "test_crop_pct", "test_pool_size"),
)
# What timm's newer format keeps outside `pretrained_cfg`. Other keys there are the author's own notes.
_TOP_LEVEL = (
    *("architecture", "model_args", "num_classes", "global_pool"),
    *("labels", "label_names", "label_descriptions"),
)
_TIMM_PREPROCESSING = Preprocessing((224, 224))


@dataclass(frozen=True)
class Config:
    """What is known about some weights. `None` is for what the file does not say."""

    preprocessing: Preprocessing
    architecture: str | None = None
    num_classes: int | None = None
    label_names: Mapping[int, str] = field(default_factory=dict)
    drop_rates: tuple[str, ...] = ()  # The names of those that are not zero.

    def labels(self, num_classes: int) -> tuple[str, ...] | None:
        """A name for each class, if the file names any."""
        if not self.label_names:
            return None
        return tuple(self.label_names.get(index, f"class {index}") for index in range(num_classes))


def read(path: Path, default: Preprocessing) -> Config:
    """Parse the file. `default` is the preprocessing for one that only adds to the default weights' own."""
    try:
        return _parse(_object("its content", json.loads(path.read_bytes())), default)
    except (OSError, ValueError) as error:
        raise WeightsError(f"cannot use {path}: {reason(error)}") from error


def _parse(fields: Fields, default: Preprocessing) -> Config:
    """Each part takes the fields that it honours out of `fields`, and the rest are checked."""
    if "pretrained_cfg" in fields:
        top_level = {key: fields[key] for key in _TOP_LEVEL if key in fields}
        fields = _object("pretrained_cfg", fields["pretrained_cfg"]) | top_level
    model_args = _object("model_args", fields.pop("model_args", {}))
    architecture = fields.pop("architecture", None)
    if architecture is not None:  # So timm can load the file, and fills its gaps with general defaults.
        architecture, default = str(architecture).partition(".")[0], _TIMM_PREPROCESSING

    config = Config(
        _preprocessing(fields, default),
        architecture,
        _num_classes(fields, model_args),
        _label_names(fields),
        tuple(key for key in _DROP_RATES if model_args.pop(key, 0)),
    )
    for key, value in [*model_args.items(), *fields.items()]:
        if key in _FIXED and value != _FIXED[key]:
            raise ValueError(f"{key} is {value!r}, and only {_FIXED[key]!r} is implemented")
        if key not in _FIXED and key not in _DESCRIPTIVE:
            raise ValueError(f"it sets {key} to {value!r}, and that setting is not implemented")
    return config


def _object(name: str, value: object) -> Fields:
    """The fields of a JSON object. One that is null counts as left out."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {type(value).__name__}")
    return {key: item for key, item in value.items() if item is not None}


def _preprocessing(fields: Fields, default: Preprocessing) -> Preprocessing:
    shape = fields.pop("input_size", [3, *default.size])
    if not isinstance(shape, list) or [type(size) for size in shape] != [int] * 3:
        raise ValueError(f"input_size must be three integers, such as [3, 224, 224], not {json.dumps(shape)}")
    channels, height, width = shape
    if channels != 3:
        raise ValueError(f"input_size has {channels} channels, not 3")
    return replace(
        default,
        size=(height, width),
        crop_pct=_number("crop_pct", fields.pop("crop_pct", default.crop_pct)),
        crop_mode=fields.pop("crop_mode", None) or default.crop_mode,
        interpolation=fields.pop("interpolation", None) or default.interpolation,
        mean=_per_channel("mean", fields.pop("mean", default.mean)),
        std=_per_channel("std", fields.pop("std", default.std)),
    )


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{name} has {json.dumps(value)} where a finite number belongs")
    return float(value)


def _per_channel(name: str, value: object) -> tuple[float, ...]:
    """A single number serves all three channels."""
    numbers = tuple(_number(name, item) for item in (value if isinstance(value, list | tuple) else [value]))
    return numbers * 3 if len(numbers) == 1 else numbers


def _num_classes(fields: Fields, model_args: Fields) -> int | None:
    counts: list[int] = [part.pop("num_classes") for part in (fields, model_args) if "num_classes" in part]
    for count in counts:
        if type(count) is not int:
            raise ValueError(f"num_classes must be an integer, not {json.dumps(count)}")
        if count != counts[0]:
            raise ValueError(f"num_classes is {counts[0]}, but {count} in model_args")
    return counts[0] if counts else None


def _label_names(fields: Fields) -> dict[int, str]:
    """The text to show for each class index. The file gives a list, or an object that may have gaps."""
    names = fields.pop("label_names", fields.pop("labels", []))
    descriptions = _object("label_descriptions", fields.pop("label_descriptions", {}))
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(str(index).isdecimal() for index in names):
        raise ValueError("label_names must be a list, or an object whose keys are class indices")
    return {int(index): str(descriptions.get(str(name), name)) for index, name in names.items()}
