"""Image classifiers under timm's names, written over the public operations.

model = stridewise.models.load("resnet18")
logits = model(model.preprocess("cat.jpg"))
print(model.labels[logits[0].argmax()])
"""

from stridewise.models._catalog import names
from stridewise.models._errors import ImageError, WeightsError
from stridewise.models._files import save
from stridewise.models._load import load
from stridewise.models._model import Model

__all__ = ["ImageError", "Model", "WeightsError", "load", "names", "save"]
