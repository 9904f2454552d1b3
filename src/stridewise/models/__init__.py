"""Image classifiers under timm's names, written over the public operations.

`load` gives a `Model`, which preprocesses images and computes their logits; `save` writes weights.
"""

from stridewise.models._catalog import names
from stridewise.models._errors import ImageError, WeightsError
from stridewise.models._files import save
from stridewise.models._load import load
from stridewise.models._model import Model

__all__ = ["ImageError", "Model", "WeightsError", "load", "names", "save"]
