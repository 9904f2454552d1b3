"""timm as the oracle for the models: seeded networks, their weight files and their preprocessing."""

import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import skimage
import torch

PHOTOS = Path(skimage.__file__).parent / "data"
CAT = PHOTOS / "chelsea.png"
COFFEE = PHOTOS / "coffee.png"


def _import_timm():
    """timm imports torchvision, whose native operators are missing beside a CPU build of torch.

    None of them is used here, but the import fails unless two are at least declared.
    """
    try:
        import torchvision
    except RuntimeError:
        for operator in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{operator}", schema)
        with warnings.catch_warnings(action="ignore"):
            import torchvision  # noqa: F401
    import timm

    return timm


timm = _import_timm()


def images(batch, height, width, seed=0):
    """Noise with a different colour and contrast in each image, so that pooling leaves them distinct."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((batch, 3, height, width))
    contrast, colour = rng.uniform(0.7, 1.3, (batch, 3, 1, 1)), rng.uniform(-0.5, 0.5, (batch, 3, 1, 1))
    return (noise * contrast + colour).astype(np.float32)


def seeded(name, **options):
    """A timm model in which every layer matters.

    As timm makes them, batch norms are the identity, or zero at the end of a ResNet block, and the signal
    dies out, so that almost any implementation passes. Here they get random weights and biases, and
    statistics from a forward pass.
    """
    torch.manual_seed(0)
    model = timm.create_model(name, **options)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.4, 0.9)
                module.momentum = 1.0
            if getattr(module, "bias", None) is not None:
                module.bias.normal_(0.1, 0.2)
        model.train()(torch.from_numpy(images(4, 160, 160, seed=1)))
    return model.eval()


def save(model, path, dtype=torch.float32):
    """Write a model's weights as timm publishes them, and return the path."""
    state = {key: t.to(dtype) if t.is_floating_point() else t for key, t in model.state_dict().items()}
    safetensors.torch.save_file(state, path)
    return path


def logits(model, x):
    with torch.no_grad():
        return model(torch.from_numpy(x)).numpy()


def preprocess(config, image):
    """timm's evaluation transform for a pretrained configuration, applied to one RGB image."""
    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))(image).numpy()


def assert_same_logits(actual, expected):
    """A logit's terms add up to about 10 in size, and dozens of layers have rounded them on the way."""
    assert actual.dtype == np.float32
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=5e-5, equal_nan=False)
