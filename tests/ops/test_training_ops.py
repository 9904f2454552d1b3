"""`batch_norm_train` and `cross_entropy`, alone and in a network that trains."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_gives, normal, pick, tensor
from oracle import pulled_back

import stridewise as sw

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_small_network_has_pytorchs_gradients(rng, layout):
    shapes = {"conv": (12, 3, 3, 3), "gain": (12,), "shift": (12,), "depth": (12, 1, 3, 3), "head": (5, 12)}
    params = {name: normal(rng, shape) / 2 for name, shape in shapes.items()}
    images, labels = normal(rng, (6, 3, 10, 10), layout=layout), rng.integers(5, size=6)
    state = np.zeros(12, np.float32), np.ones(12, np.float32)

    def loss(p, state, images, labels):
        h, *state = sw.batch_norm_train(sw.conv(images, p["conv"], padding=1), *state, p["gain"], p["shift"])
        h = sw.conv(sw.max_pool(sw.relu(h), 2), p["depth"], groups=12, activation="silu")
        return sw.cross_entropy(sw.linear(h.mean((2, 3)), p["head"]), labels), state

    p, running = {name: tensor(w).requires_grad_() for name, w in params.items()}, [*map(tensor, state)]
    h = F.batch_norm(F.conv2d(tensor(images), p["conv"], padding=1), *running, p["gain"], p["shift"], True)
    h = F.silu(F.conv2d(F.max_pool2d(h.relu(), 2), p["depth"], groups=12))
    value = F.cross_entropy(F.linear(h.mean((2, 3)), p["head"]), torch.from_numpy(labels))
    value.backward()
    want = (value.detach(), running), {name: w.grad for name, w in p.items()}

    step = sw.value_and_grad(loss, has_aux=True)
    for run in (step, sw.compile(step), sw.compile(step, reference=True)):
        assert_gives(want, run, params, state, images, labels)


@pytest.mark.draws(8)
def test_batch_norm_train_matches_pytorch(rng):
    channels, dtype = pick(rng, 1, 3, 16, 21), pick(rng, "f4", "f8")
    x = normal(rng, (pick(rng, 3, 9), channels, *(7, 2, 5)[: rng.integers(4)]), dtype, layout=None)
    mean, variance, weight, bias = rng.uniform(0.5, 2, (4, channels)).astype(dtype)
    affine, options = (pick(rng, weight, None), pick(rng, bias, None)), {"momentum": 0.3, "eps": 1e-3}
    running = tensor(mean), tensor(variance)
    y = F.batch_norm(tensor(x), *running, *map(tensor, affine), training=True, **options)
    assert {got.dtype for got in sw.batch_norm_train(x, mean, variance, *affine, **options)} == {x.dtype}
    assert_gives((y, *running), sw.batch_norm_train, x, mean, variance, *affine, **options)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_constant_channels_normalise_to_zeros(rng, layout):
    x, levels = normal(rng, (7, 6, 9, 11), layout=layout), np.geomspace(0.1, 1e10, 6, dtype=np.float32)
    x[...] = levels[:, None, None]
    y, mean, variance = sw.batch_norm_train(x, np.zeros(6), np.ones(6), momentum=1.0)
    assert not y.any()
    assert not variance.any()
    np.testing.assert_array_equal(mean, levels)


def test_batch_norm_train_needs_two_values_or_none():
    with pytest.raises(sw.ShapeError, match=r"more than one value.*\(1, 128\)"):
        sw.batch_norm_train(np.ones((1, 128)), np.zeros(128), np.ones(128))
    running = np.arange(5.0), np.arange(5.0) + 1
    y, *new = sw.batch_norm_train(np.ones((0, 5, 9)), *running)
    assert y.shape == (0, 5, 9)
    np.testing.assert_array_equal(new, running)
    assert not any(map(np.shares_memory, new, running))


@pytest.mark.draws(24)
def test_cross_entropy_and_its_gradient_match_pytorch(rng):
    classes, rest, dtype = pick(rng, 2, 10, 37), pick(rng, (), (9,), (9,), (3, 4, 5)), pick(rng, "f4", "f8")
    logits = normal(rng, (*rest[:1], classes, *rest[1:]), dtype, layout=None)
    weight = pick(rng, None, rng.uniform(0.5, 2, classes).astype(dtype))
    options = {"label_smoothing": pick(rng, 0.0, 0.3), "reduction": pick(rng, "mean", "mean", "sum", "none")}
    if rng.integers(3):
        labels = np.array(rng.integers(classes, size=rest), pick(rng, "i8", "i4", "i1"))
        options["ignore_index"] = pick(rng, -100, 1) if rest else -100
        labels.ravel()[1::3] = options["ignore_index"]
        labels.ravel()[0] = 0
        targets = torch.from_numpy(labels).long()
    else:
        labels = rng.uniform(size=logits.shape).astype(dtype)
        targets = tensor(labels)
    x = tensor(logits).requires_grad_()
    want = F.cross_entropy(x, targets, tensor(weight), **options)
    dy = normal(rng, tuple(want.shape), dtype)
    want.backward(tensor(dy))
    loss = partial(sw.cross_entropy, weight=weight, **options)
    assert_gives(want.detach(), loss, logits, labels)
    assert_gives((want.detach(), x.grad), pulled_back(lambda x: loss(x, labels)), dy, logits)


def test_a_class_that_is_ruled_out_costs_nothing():
    logits, labels = np.array([[0, -np.inf, 0], [1e4, 0, -np.inf]], np.float32), np.array([0, 0])

    def step(logits, smoothing):
        return sw.value_and_grad(sw.cross_entropy)(logits, labels, label_smoothing=smoothing)

    assert sw.cross_entropy(logits, labels, label_smoothing=0.0) == pytest.approx(np.log(2) / 2)
    for value, gradient in (step(logits, 0.0), sw.compile(step)(logits, 0.0)):
        assert value == pytest.approx(np.log(2) / 2)
        assert_close(gradient, [[-0.25, 0, 0.25], [0, 0, 0]])


@pytest.mark.parametrize("batch", [0, 2])
def test_the_mean_of_no_labels_is_nan_with_a_zero_gradient(batch):
    value, gradient = sw.value_and_grad(sw.cross_entropy)(np.ones((batch, 3)), np.full(batch, -100))
    assert np.isnan(value)
    np.testing.assert_array_equal(gradient, np.zeros((batch, 3)), strict=True)


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_bad_label_is_an_index_error(label):
    gradient = sw.grad(sw.cross_entropy)
    for run in (sw.cross_entropy, gradient, sw.compile(gradient), sw.compile(gradient, reference=True)):
        with pytest.raises(IndexError, match=f"`labels` holds {label}.*use 0 to 2"):
            run(np.ones((2, 3)), np.array([0, label]))


def test_bad_arguments_of_cross_entropy_name_their_cause():
    logits, labels = np.ones((2, 3)), np.array([0, 1])
    for wrong, message in (
        ({"labels": labels[:1]}, r"integers in shape \(2,\)"),
        ({"labels": labels * 1.0}, "holds float64"),
        ({"weight": np.ones(2)}, "each of 3"),
        ({"reduction": "avg"}, "mean, sum or none"),
        ({"label_smoothing": 1.5}, "from 0 to 1, not 1.5"),
    ):
        with pytest.raises(ValueError, match=message):
            sw.cross_entropy(logits, **{"labels": labels} | wrong)
    with pytest.raises(TypeError, match="ignore_index must be an integer, not None"):
        sw.cross_entropy(logits, labels, ignore_index=None)
