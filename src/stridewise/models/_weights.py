"""Filling a network's slots: with fresh values, or with stored ones once they are seen to fit."""

import math
from collections.abc import Mapping

import numpy as np

from stridewise.frontend import Array
from stridewise.models._catalog import ARCHITECTURES, Architecture
from stridewise.models._layers import Slot


def fresh(slots: Mapping[str, Slot]) -> dict[str, np.ndarray]:
    """Uniform random values for each slot, the same on every call."""
    rng = np.random.default_rng(0)
    arrays = {}
    for key, slot in slots.items():
        span = math.sqrt(12) * slot.std  # A uniform distribution's width, from its standard deviation.
        values = rng.random(slot.shape, np.float32)
        values *= span
        values += slot.mean - span / 2
        arrays[key] = values
    return arrays


def stored_classes(architecture: Architecture, arrays: Mapping[str, Array]) -> int | None:
    """The number of classes of the head among `arrays`, if they have one."""
    weight = arrays.get(architecture.head_keys[0])
    return weight.shape[0] if weight is not None and weight.ndim == 2 and weight.shape[0] else None


def owner(arrays: Mapping[str, Array]) -> str | None:
    """The name of the architecture that `arrays` fit, if there is one."""
    for architecture in ARCHITECTURES:
        classes = stored_classes(architecture, arrays)
        if classes is not None and not misfits(architecture.slots(classes), arrays):
            return architecture.name
    return None


def misfits(slots: Mapping[str, Slot], arrays: Mapping[str, Array]) -> list[str]:
    """The ways in which `arrays` fail to fill the slots exactly, with the first case of each."""
    missing = [key for key in slots if key not in arrays]
    # Extra keys matter: ResNet-34's weights include every key of ResNet-18, in the same shapes.
    extra = sorted(key for key in arrays if key not in slots)
    misshapen = [
        f"{key} is {arrays[key].shape}, not {slot.shape}"
        for key, slot in slots.items()
        if key in arrays and arrays[key].shape != slot.shape
    ]
    return [
        f"{problem} {cases[0]}" + (f" (and {len(cases) - 1} more)" if cases[1:] else "")
        for problem, cases in (("missing", missing), ("unexpected", extra), ("the shape of", misshapen))
        if cases
    ]
