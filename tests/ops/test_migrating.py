"""The tables in docs/migrating.md are true."""

import re

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import torch
import torch.nn.functional as F
from common import ROOT, assert_close, tensor
from numpy.lib.stride_tricks import sliding_window_view

import stridewise as sw

PAGE = (ROOT / "docs/migrating.md").read_text("utf-8")
ROWS = [line.strip("|").split("|") for line in PAGE.splitlines() if line.startswith("| ")]


def code_in(cell):
    return re.findall("`(.*?)`", cell)


def from_keras(row, array):
    """Runs the recipe in that row of the first table."""
    (recipe,) = next(code_in(cells[2]) for cells in ROWS if cells[0].strip() == row)
    return eval(recipe, {"x": array, "w": array})


@pytest.mark.parametrize("row", range(5))
def test_each_name_of_a_border_gives_the_values_shown(row):
    (shown,), ours, pytorchs, (scipys,), *_ = map(code_in, [r for r in ROWS if "1 2 3" in r[0]][1 + row])
    x, want = np.array([1.0, 2, 3]), list(map(float, shown.split()))
    for mode in ours:
        assert sw.pad(x, [(2, 2)], mode).tolist() == want
    for mode in pytorchs:
        assert F.pad(tensor(x[None]), (2, 2), mode)[0].tolist() == want
    before, after = (scipy.ndimage.correlate(x, np.eye(5)[tap], mode=scipys) for tap in (0, 4))
    assert [*before, 2, *after] == want


def test_keras_weights_follow_its_formulas(rng):
    images, w = rng.random((2, 4, 6, 3)), rng.random((2, 3, 3, 5))
    x, windows = from_keras("Images", images), sliding_window_view(images, (2, 3), (1, 2))
    assert_close(sw.conv(x, from_keras("`conv` weight", w)), np.einsum("nyxcij,ijco->noyx", windows, w))

    want = np.einsum("nyxcij,ijcm->ncmyx", windows, w).reshape(2, 15, 3, 4)
    assert_close(sw.conv(x, from_keras("Depthwise weight", w), groups=3), want)

    w = rng.random((2, 2, 5, 3))
    want = np.einsum("nyxc,ijoc->noyixj", images, w).reshape(2, 5, 8, 12)
    assert_close(sw.conv_transpose(x, from_keras("`conv_transpose` weight", w), stride=2), want)


def test_the_recipes_for_scipy(rng):
    image, w = rng.random((6, 7)), rng.random((3, 5))
    y = sw.conv(image[None, None], w[None, None], padding="same", padding_mode="symmetric")
    assert_close(y[0, 0], scipy.ndimage.correlate(image, w))
    y = sw.upsample(image[None, None], scale_factor=2, mode="linear", align_corners=True)
    assert_close(y[0, 0], scipy.ndimage.zoom(image, 2, order=1))
    assert_close(sw.softmax(image.ravel()), scipy.special.softmax(image).ravel())


def test_the_recipes_for_pytorch(rng):
    x, indices = rng.random((2, 3, 4, 5)), torch.tensor([1, 0, 1])
    assert_close(sw.pad(x, [(0, 0), (0, 0), (3, 4), (1, 2)]), F.pad(tensor(x), (1, 2, 3, 4)))
    assert_close(sw.take(x, indices.numpy(), 1), tensor(x).index_select(1, indices))
    sums = tensor(np.zeros((2, 2, 4, 5))).index_add(1, indices, tensor(x))
    assert_close(sw.scatter(x, indices.numpy(), 2, axis=1), sums)


def test_the_recipes_for_nnlib(rng):
    """The rotation is an example from NNlib's manual, whose arrays are the transposes of ours."""
    before, after = np.zeros((2, 4, 4, 1, 1))
    before[1, 1], after[1, 3] = 1, 1
    (recipe,) = next(code_in(cells[1]) for cells in ROWS if "imrotate" in cells[0])
    names = {"rotate": sw.rotate, "np": np, "x": before.T, "θ": np.pi / 2, "width": 4, "height": 4}
    assert np.allclose(eval(recipe, names), after.T)
    x = rng.standard_normal(9)
    assert np.allclose(x + sw.softplus(-2 * x) - np.log(2), np.log(np.cosh(x)))
    assert np.allclose(np.hamming(10)[:-1], torch.hamming_window(9))
