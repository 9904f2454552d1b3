"""The programs in examples/ run, and learn."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from stridewise import models

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)


def accuracy(done):
    assert done.returncode == 0, done.stderr
    return float(re.search(r"held-out accuracy: ([\d.]+)%", done.stdout)[1])


def test_the_depthwise_network_learns_the_digits():
    done = run("train_digits.py")
    assert accuracy(done) > 97
    assert "100%" in done.stderr  # The progress bar.


def test_a_model_tuned_on_a_folder_reloads_with_the_same_predictions(tmp_path):
    digits = load_digits(n_class=3)
    for index, (image, label) in enumerate(zip(digits.images[:160], digits.target)):
        folder = tmp_path / ("zero", "one", "two")[label]
        folder.mkdir(exist_ok=True)
        Image.fromarray(np.uint8(image * 15)).save(folder / f"{index}.png")
    (folder / "notes.txt").write_text("not an image")
    output = tmp_path / "tuned.safetensors"

    done = run("fine_tune.py", tmp_path, "--shrink=7", "--steps=40", "--output", output)
    assert accuracy(done) > 85
    assert "classes are one, two, zero" in done.stdout
    assert "the same prediction for 40 of 40 images" in done.stdout
    assert models.load("resnet18", output).num_classes == 3


def test_a_folder_with_no_images_is_refused(tmp_path):
    done = run("fine_tune.py", tmp_path)
    assert done.returncode == 1
    assert "found no images" in done.stderr
