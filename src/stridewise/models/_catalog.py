"""The architectures by name, each with timm's default weights and the preprocessing that those expect."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from stridewise.frontend import Array, placeholder
from stridewise.models._efficientnet import efficientnet, mobilenetv2
from stridewise.models._layers import Layers, Slot, Survey
from stridewise.models._preprocess import Preprocessing
from stridewise.models._resnet import resnet18, resnet50, resnext50_32x4d


@dataclass(frozen=True)
class Architecture:
    """A network: its features, then a linear layer called `head`. `tag` names its default weights.

    `drop_rates` names the kinds of dropout that a config asks for in training, which no network here has.
    """

    name: str
    features: Callable[[Layers, Array], Array]
    head: str
    tag: str
    preprocessing: Preprocessing
    drop_rates: tuple[str, ...] = ()

    @property
    def repo(self) -> str:
        return f"timm/{self.name}.{self.tag}"

    @property
    def head_keys(self) -> tuple[str, str]:
        return f"{self.head}.weight", f"{self.head}.bias"

    def logits(self, net: Layers, images: Array, num_classes: int) -> Array:
        return net.linear(self.head, self.features(net, images), num_classes)

    def slots(self, num_classes: int) -> dict[str, Slot]:
        """Every array that the network asks for, by key, found by running it with no data."""
        slots: dict[str, Slot] = {}
        float32 = np.dtype(np.float32)

        def note(key: str, slot: Slot) -> Array:
            slots[key] = slot
            return placeholder(slot.shape, float32)

        self.logits(Survey(note), placeholder((1, 3, *self.preprocessing.size), float32), num_classes)
        return slots


def _efficientnet(name: str, width: float, depth: float, tag: str, inputs: Preprocessing) -> Architecture:
    return Architecture(name, partial(efficientnet, width=width, depth=depth), "classifier", tag, inputs)


_B1_INPUTS = Preprocessing((240, 240), crop_pct=0.9, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
_RESNET_INPUTS = Preprocessing((224, 224), crop_pct=0.95)

ARCHITECTURES = (
    _efficientnet("efficientnet_b0", 1.0, 1.0, "ra_in1k", Preprocessing((224, 224))),
    _efficientnet("efficientnet_b1", 1.0, 1.1, "ra4_e3600_r240_in1k", _B1_INPUTS),
    _efficientnet("efficientnet_b2", 1.1, 1.2, "ra_in1k", Preprocessing((256, 256))),
    _efficientnet("efficientnet_b3", 1.2, 1.4, "ra2_in1k", Preprocessing((288, 288))),
    _efficientnet("efficientnet_b4", 1.4, 1.8, "ra2_in1k", Preprocessing((320, 320))),
    Architecture("mobilenetv2_100", mobilenetv2, "classifier", "ra_in1k", Preprocessing((224, 224))),
    Architecture("resnet18", resnet18, "fc", "a1_in1k", _RESNET_INPUTS),
    Architecture("resnet50", resnet50, "fc", "a1_in1k", _RESNET_INPUTS),
    Architecture("resnext50_32x4d", resnext50_32x4d, "fc", "a1h_in1k", _RESNET_INPUTS),
)


def names() -> list[str]:
    """The names that `load` takes."""
    return [architecture.name for architecture in ARCHITECTURES]


def find(name: str) -> Architecture:
    """The architecture called `name`, or an error that suggests the closest."""
    for architecture in ARCHITECTURES:
        if architecture.name == name:
            return architecture

    from difflib import get_close_matches

    closest = get_close_matches(str(name).lower(), names(), n=1)
    guess = f" Did you mean {closest[0]!r}?" if closest else ""
    raise ValueError(f"unknown model {name!r}.{guess} The models are {', '.join(names())}")
