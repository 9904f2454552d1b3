"""The config.json that timm publishes beside weights: whose they are, their preprocessing, their labels."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stridewise.models._errors import WeightsError, reason
from stridewise.models._preprocess import Preprocessing


@dataclass(frozen=True)
class Config:
    """What is known about some weights. `None` is for what the file does not say."""

    preprocessing: Preprocessing
    architecture: str | None = None
    labels: tuple[str, ...] | None = None


def read(path: Path, default: Preprocessing) -> Config:
    """Parse the file, taking from `default` what it leaves out of the preprocessing."""
    try:
        fields = json.loads(path.read_bytes())
        preprocessing = _preprocessing(fields.get("pretrained_cfg", fields), default)
        return Config(preprocessing, fields.get("architecture"), _labels(fields))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise WeightsError(f"cannot use {path}: {reason(error)}") from error


def _preprocessing(fields: dict[str, Any], default: Preprocessing) -> Preprocessing:
    channels, height, width = fields.get("input_size") or (3, *default.size)
    if channels != 3:
        raise ValueError(f"input_size has {channels} channels, not 3")
    return replace(
        default,
        size=(int(height), int(width)),
        crop_pct=float(fields.get("crop_pct") or default.crop_pct),
        crop_mode=fields.get("crop_mode") or default.crop_mode,
        interpolation=fields.get("interpolation") or default.interpolation,
        mean=tuple(map(float, fields.get("mean") or default.mean)),
        std=tuple(map(float, fields.get("std") or default.std)),
    )


def _labels(fields: dict[str, Any]) -> tuple[str, ...] | None:
    names = fields.get("label_names")
    if isinstance(names, dict):  # Keyed by class index.
        names = [names.get(str(index), f"class {index}") for index in range(len(names))]
    if not names:
        return None
    descriptions = fields.get("label_descriptions") or {}
    return tuple(str(descriptions.get(name, name)) for name in names)
