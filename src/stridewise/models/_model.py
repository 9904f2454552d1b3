"""A loaded classifier."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import stridewise as sw
from stridewise import DeviceError, DTypeError, ShapeError, _pickles
from stridewise.frontend import Array, Weights, compile_pure, in_precision, place_of, shape_of, weight
from stridewise.models._catalog import Architecture, find
from stridewise.models._errors import WeightsError
from stridewise.models._images import ImageSource
from stridewise.models._layers import Layers, Slot
from stridewise.models._preprocess import Preprocessing
from stridewise.models._weights import misfits

IMAGENET_CLASSES = 1000


class Model:
    """An image classifier with its weights, preprocessing and class names. `load` makes one."""

    def __init__(
        self,
        architecture: Architecture,
        slots: Mapping[str, Slot],
        arrays: Mapping[str, np.ndarray],
        preprocessing: Preprocessing,
        labels: tuple[str, ...] | None = None,
        device: str = "cpu",
        precision: str = "float32",
    ) -> None:
        num_classes = slots[architecture.head_keys[0]].shape[0]
        weights = Weights([arrays[key] for key in slots])

        def forward(images: Array) -> Array:  # Holds no `self`, so that dropping a model frees it at once.
            net = Layers(lambda key, _: weight(weights, arrays[key], images))
            return architecture.logits(net, images, num_classes)

        self.name = architecture.name
        self.device = device
        self.precision = precision
        self.num_classes = num_classes
        self.input_shape = (3, *preprocessing.size)
        self._architecture = architecture
        self._slots = slots
        self._arrays = arrays
        self._preprocessing = preprocessing
        self._labels = labels
        self._compiled = compile_pure(forward, weights, architecture.name, precision)

    def __repr__(self) -> str:
        place = f", on {self.device}" * (self.device != "cpu")
        return f"<Model {self.name}: {self.num_classes} classes, input {self.input_shape}{place}>"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles as its weights, with `params` and `state` if they were asked for and so may be edited."""
        settings = asdict(self._preprocessing)
        data = (
            self.name,
            self._architecture.drop_rates,
            dict(self._arrays),
            settings,
            self._labels,
            self.device,
            self.precision,
        )
        edited = {name: vars(self)[name] for name in ("params", "state") if name in vars(self)}
        return *_pickles.reduced("model", *data), edited if self.device == "cpu" else sw.to_numpy(edited)

    def __setstate__(self, edited: dict[str, Any]) -> None:
        vars(self).update(edited if self.device == "cpu" else sw.to_device(edited, self.device))

    def __call__(self, images: Array) -> Array:
        """The logits, (batch, classes), of images of any size, with the weights as loaded."""
        return self._compiled(self._checked(images))

    def explain(self, images: Array) -> str:
        """Print the fused steps that a call on `images` runs, and return that text."""
        return self._compiled.explain(self._checked(images))

    def _checked(self, images: Array) -> Array:
        """Checks the device too: the weights are constants, and would follow the images to any device."""
        _check(images)
        if self.device != "cpu" and (place := place_of(images)) not in (self.device, None):
            raise DeviceError(
                f"images are on {place} and the model on {self.device}, and Stridewise copies nothing "
                "unasked: move them with sw.to_device, or make them with model.preprocess"
            )
        return images

    def preprocess(self, images: ImageSource | Iterable[ImageSource]) -> Array:
        """One or several PIL images or paths, as a float32 array of shape (batch, *input_shape)."""
        return sw.to_device(self._preprocessing(images), self.device)

    def apply(
        self,
        params: Mapping[str, Array],
        state: Mapping[str, Array],
        images: Array,
        *,
        train: bool | Callable[[str], bool] = False,
        seed: int | Array = 0,
    ) -> tuple[Array, dict[str, Array]]:
        """The logits and the new state, as a pure function of the weights, for `sw.grad` and `sw.compile`.

        `train` says which batch norms use the batch's statistics and update their running ones: all, none,
        or those whose name, such as "layer4.0.bn1", it accepts. `seed` is for layers that draw random
        numbers, which no architecture has.
        """
        _check(images)
        if not (callable(train) or isinstance(train, bool | np.bool_)):
            raise TypeError(f"train must be True, False or a function of a layer's name, not {train!r}")
        if train and (rates := self._architecture.drop_rates):
            raise WeightsError(
                f"the config.json of these weights sets {' and '.join(rates)}, and {self.name} has no "
                "dropout here: remove that from its model_args to train without it"
            )
        arrays = {**params, **state}
        if problems := misfits(self._slots, arrays):
            raise WeightsError(f"params and state do not fit {self.name}: {'; '.join(problems)}")

        def forward(arrays: dict[str, Array], images: Array) -> tuple[Array, dict[str, Array]]:
            net = Layers(lambda key, _: arrays[key], train if callable(train) else lambda _: bool(train))
            logits = self._architecture.logits(net, images, self.num_classes)
            return logits, {key: net.updates.get(key, old) for key, old in state.items()}

        results: tuple[Array, dict[str, Array]] = in_precision(self.precision, forward, arrays, images)
        return results

    @cached_property
    def params(self) -> dict[str, Array]:
        """The trainable arrays under timm's keys. They are copies: edits do not reach `model(images)`."""
        return self._copies(trainable=True)

    @cached_property
    def state(self) -> dict[str, Array]:
        """The running means and variances of the batch norms, copied like `params`."""
        return self._copies(trainable=False)

    def _copies(self, trainable: bool) -> dict[str, Array]:
        keys = (key for key, slot in self._slots.items() if slot.trainable == trainable)
        return {key: sw.to_device(self._arrays[key].copy(), self.device) for key in keys}

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """A name for each class: those that came with the weights, else ImageNet's, else numbers."""
        labels = self._labels
        if labels is None:
            labels = tuple(Path(__file__).with_name("imagenet_labels.txt").read_text("utf-8").splitlines())
        if len(labels) == self.num_classes:
            return labels
        return tuple(f"class {index}" for index in range(self.num_classes))


def restored(
    name: str,
    drop_rates: Any,
    arrays: Any,
    preprocessing: Any,
    labels: Any,
    device: str,
    precision: str = "float32",
) -> Model:
    architecture = replace(find(name), drop_rates=drop_rates)
    slots = architecture.slots(len(arrays[architecture.head_keys[0]]))
    return Model(architecture, slots, arrays, Preprocessing(**preprocessing), labels, device, precision)


def _check(images: Array) -> None:
    shape = shape_of(images)
    if shape is None:
        raise DTypeError(
            f"images must be an array, not {type(images).__name__}: model.preprocess makes one from "
            "PIL images or paths"
        )
    if len(shape) == 4 and shape[1] == 3:
        return
    if len(shape) == 4 and shape[3] == 3:
        remedy = "put the channels first with images.transpose(0, 3, 1, 2)"
    elif len(shape) == 3 and shape[0] == 3:
        remedy = "add a batch axis with images[None]"
    else:
        remedy = "model.preprocess makes such an array from PIL images or paths"
    raise ShapeError(f"images must have shape (batch, 3, height, width), not {tuple(shape)}: {remedy}")
