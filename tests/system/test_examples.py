"""The programs in examples/ run, and learn."""

import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pillow_heif
import pytest
import torch
import torch.nn.functional as F
from common import ROOT, assert_close, tensor
from PIL import Image
from sklearn.datasets import load_digits
from terms import term_sizes
from timm_oracle import timm

import stridewise as sw
from stridewise import models

pytestmark = pytest.mark.large

EXAMPLES = ROOT / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)


def accuracy(done):
    assert done.returncode == 0, done.stderr
    return float(re.search(r"held-out accuracy: ([\d.]+)%", done.stdout)[1])


@pytest.mark.subprocess
def test_the_depthwise_network_learns_the_digits():
    done = run("train_digits.py")
    assert accuracy(done) > 97
    assert "100%" in done.stderr  # The progress bar.


@pytest.mark.subprocess
def test_the_recogniser_learns_to_hear_keys():
    done = run("train_recogniser.py", "--steps=150")
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"training: ([\d.]+)%", done.stdout))
    assert before > 80
    assert after < 10


@pytest.mark.slow
@pytest.mark.subprocess
def test_a_model_tuned_on_a_folder_reloads_with_the_same_predictions(tmp_path):
    digits = load_digits(n_class=3)
    for index, (image, label) in enumerate(zip(digits.images[:40], digits.target)):
        folder = tmp_path / ("zero", "one", "two")[label]
        folder.mkdir(exist_ok=True)
        Image.fromarray(np.uint8(image * 15)).save(folder / f"{index}.png")
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(folder / "phone.HEIC")
    (folder / "._phone.HEIC").write_text("what macOS leaves beside a file")
    (folder / "notes.txt").write_text("not an image")
    output = tmp_path / "tuned.safetensors"

    done = run("fine_tune.py", tmp_path, "--shrink=7", "--steps=3", "--rate=0.01", "--output", output)
    assert done.returncode == 0, done.stderr
    assert "classes are one, two, zero" in done.stdout
    assert "the same prediction for 11 of 11 images" in done.stdout  # A quarter of 41, rounded up.
    assert models.load("resnet18", output).num_classes == 3


def pytorch_losses(model, images, labels, options):
    """The example's recipe in float64 with PyTorch's optimiser, from the same weights and batches."""
    theirs = timm.create_model(model.name, num_classes=model.num_classes).double()
    theirs.load_state_dict(sw.tree_map(tensor, model.params | model.state))
    optimizer = torch.optim.SGD(theirs.parameters(), options.rate, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    rng, losses = np.random.default_rng(0), []
    for _ in range(options.steps):
        batch = rng.choice(len(images), options.batch)
        loss = F.cross_entropy(theirs(tensor(images[batch])), torch.from_numpy(labels[batch]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("name", "weights", "dtype", "epsilons"),
    [
        pytest.param("efficientnet_b0", "random", np.float32, 100, marks=pytest.mark.slow),
        ("resnet18", None, np.float64, 10_000),
    ],
)
def test_fine_tuning_follows_pytorchs_losses(name, weights, dtype, epsilons):
    """EfficientNet is smooth, so its 80 layers each add about one float32 rounding to the loss.

    The published ResNet-18 runs in float64, where it magnifies a rounding up to a thousandfold. In float32
    even PyTorch strays from its own float64 loss, by 0.1% after one step and 4% after three.
    """
    example = runpy.run_path(str(EXAMPLES / "fine_tune.py"))
    model = models.load(name, weights, num_classes=10)
    model.params, model.state = sw.tree_map(lambda array: array.astype(dtype), (model.params, model.state))
    pictures, labels = example["read_dataset"](None)
    images = np.stack([example["prepare"](model, picture, 4) for picture in pictures[:24]]).astype(dtype)
    options = SimpleNamespace(steps=6, batch=8, rate=0.01)

    *_, losses = example["train"](model, images, labels, options)
    expected = pytorch_losses(model, images, labels, options)
    np.testing.assert_allclose(losses, expected, rtol=epsilons * np.finfo(dtype).eps)


@pytest.mark.subprocess
def test_a_folder_with_no_images_is_refused(tmp_path):
    done = run("fine_tune.py", tmp_path)
    assert done.returncode == 1
    assert "found no images" in done.stderr


def unet_overlaps(*arguments):
    done = run("unet.py", *arguments)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    return {name: float(share) for name, share in re.findall(r"(\w+): ([\d.]+)% intersection", done.stdout)}


@pytest.mark.subprocess
def test_the_unet_soon_finds_the_shapes():
    """Calling every pixel background would score about 82."""
    assert unet_overlaps("--steps=40")["background"] > 95


@pytest.mark.slow
@pytest.mark.subprocess
def test_the_unet_learns_to_tell_discs_from_squares():
    overlaps = unet_overlaps()
    assert min(overlaps["disc"], overlaps["square"]) > 90


def pytorch_unet(params, images, groups):
    def block(layers, x):
        for weight, gain, bias in layers:
            x = F.silu(F.group_norm(F.conv2d(x, weight, padding=1), groups, gain, bias))
        return x

    def rise(x, skip):
        return torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skip], 1)

    fine = block(params["down"][0], images)
    middle = block(params["down"][1], F.max_pool2d(fine, 2))
    coarse = block(params["down"][2], F.max_pool2d(middle, 2))
    x = block(params["up"][0], rise(coarse, middle))
    return F.conv2d(block(params["up"][1], rise(x, fine)), *params["head"])


def test_the_unets_gradients_match_pytorchs(rng):
    """Through the example's own step: from rest, the new velocity is the gradient."""
    unet = runpy.run_path(str(EXAMPLES / "unet.py"))
    params = sw.tree_map(
        lambda p: p + rng.standard_normal(p.shape, np.float32) / 20, unet["initial_params"](rng)
    )
    images, labels = unet["draw_batch"](rng, unet["BATCH"])
    arguments = params, sw.tree_map(np.zeros_like, params), images, labels, 0.0
    got, sizes = unet["step"](*arguments)[1:], term_sizes(unet["step"], *arguments)[1:]

    theirs = sw.tree_map(lambda p: tensor(p).requires_grad_(), params)
    loss = F.cross_entropy(pytorch_unet(theirs, tensor(images), unet["GROUPS"]), torch.from_numpy(labels))
    loss.backward()
    sw.tree_map(assert_close, got, (sw.tree_map(lambda p: p.grad, theirs), loss.item()), sizes)
