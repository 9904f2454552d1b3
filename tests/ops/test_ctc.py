import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_matches_reference, laid_out, normal, pick, tensor

import stridewise as sw

pytestmark = pytest.mark.kernels


def their_loss_and_gradient(logits, *others, dy=None, **options):
    x = tensor(logits).requires_grad_()
    loss = F.ctc_loss(x.log_softmax(-1), *(torch.tensor(np.array(a)) for a in others), **options)
    return loss.detach().numpy(), torch.autograd.grad(loss, x, tensor(dy))[0].numpy()


def loss_and_gradient(logits, *others, dy=None, **options):
    loss, pullback = sw.vjp(lambda x: sw.ctc_loss(sw.log_softmax(x), *others, **options), logits)
    return loss, *pullback(np.ones((), logits.dtype) if dy is None else dy)


@pytest.mark.draws(1)
@pytest.mark.parametrize("labels", [0, 1, 7, 8, 17, 130])  # Around the ends of vectors and work-groups.
def test_follows_pytorch_and_the_reference(rng, labels):
    """With few classes, so that labels repeat. Some targets are empty, and some have no alignment."""
    steps, batch, classes, dtype = 2 * labels + 3, 5, 4, pick(rng, np.float32, np.float64)
    options = {"blank": pick(rng, 0, 2), "reduction": pick(rng, "none", "mean", "sum"), "zero_infinity": True}
    logits = normal(rng, (steps, batch, classes), dtype, None)
    targets = (options["blank"] + rng.integers(1, classes, (batch, labels))) % classes
    input_lengths, target_lengths = rng.integers(steps + 1, size=batch), rng.integers(labels + 1, size=batch)
    input_lengths[:2], target_lengths[:2] = steps, (labels, 0)
    is_label = np.arange(labels) < target_lengths[:, None]
    targets = targets[is_label] if labels % 2 else np.where(is_label, targets, -1)
    arrays = logits, laid_out(rng, targets.astype(np.int32)), input_lengths, target_lengths
    dy = normal(rng, batch if options["reduction"] == "none" else (), dtype)
    want = their_loss_and_gradient(*arrays, dy=dy, **options)
    assert_matches_reference(partial(loss_and_gradient, dy=dy, **options), *arrays, want=want)


def test_the_loss_sums_every_alignment_and_the_gradient_is_its_own(rng):
    """The log probabilities are not normalised here, so PyTorch's gradient would be another."""
    x, target = normal(rng, (5, 3), np.float64), [1, 1, 2]
    total, visits = 0, np.zeros_like(x)
    for path in itertools.product(range(3), repeat=5):
        if [label for label, _ in itertools.groupby(path) if label] == target:
            total += (probability := np.exp(x[range(5), path].sum()))
            visits[range(5), path] += probability
    loss, gradient = sw.value_and_grad(sw.ctc_loss)(x, target, 5, 3, reduction="sum")
    assert_close(loss, -np.log(total), 5)
    assert_close(gradient, -visits / total, 5)


def test_impossible_and_empty_alignments_are_as_in_pytorch(rng):
    others = [[1, 1, 0], [1, 1, 0], [1, 2, 3], [1, 0, 0], [1, 0, 0]], [2, 3, 2, 0, 0], [2, 2, 3, 0, 1]
    logits, options = normal(rng, (4, 5, 4)), {"reduction": "none", "dy": np.ones(5, np.float32)}
    got, want = (f(logits, *others, **options) for f in (loss_and_gradient, their_loss_and_gradient))
    assert np.isinf(got[0]).tolist() == [True, False, True, False, True]
    sw.tree_map(partial(assert_close, sizes=4), got, want)


def test_masked_classes_and_steps_past_the_end_spoil_nothing(rng):
    x = sw.log_softmax(normal(rng, (6, 2, 4)))
    function = partial(
        sw.value_and_grad(sw.ctc_loss), targets=[1, 2, 2], input_lengths=[6, 4], target_lengths=[2, 1]
    )
    x[2, :, 2] = -1e4
    want = function(x)
    x[2, :, 2], x[4:, 1], x[:, :, 3] = -np.inf, np.nan, np.nan
    sw.tree_map(assert_close, function(x), want)
    x[0, 1, 0] = np.nan
    assert np.isnan(function(x)[0])


def test_a_long_sequence_keeps_its_gradients_digits(rng):
    """Its forward variables reach -3,000, where float32 has steps of 2e-4."""
    logits, others = normal(rng, (1000, 1, 29)), (rng.integers(1, 29, (1, 60)), [1000], [60])
    got, want = (f(logits, *others, reduction="sum") for f in (loss_and_gradient, their_loss_and_gradient))
    assert abs(got[1] - want[1]).max() < 2e-5


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"targets": [[1, 4], [1, 1]]}, IndexError, "`targets` holds 4, which is out of range: use 0 to 3"),
        ({"targets": [[1, -1], [1, 1]]}, IndexError, "`targets` holds -1"),
        ({"input_lengths": [5, 6]}, IndexError, "`input_lengths` holds 6, which is out of range: use 0 to 5"),
        ({"target_lengths": [-1, 2]}, IndexError, "`target_lengths` holds -1"),
        ({"target_lengths": [3, 2]}, IndexError, "`target_lengths` holds 3"),
        ({"targets": [1, 2, 3]}, ValueError, "must be the sum of target_lengths"),
        ({"targets": [[1, 2]]}, sw.ShapeError, r"needs \(2, labels\)"),
        ({"input_lengths": [5]}, sw.ShapeError, "each of 2 sequences"),
        ({"input_lengths": [5.0, 5.0]}, sw.DTypeError, "must hold integers"),
        ({"blank": 4}, ValueError, "not among the 4 classes"),
        ({"reduction": "max"}, ValueError, "is unknown"),
    ],
)
def test_errors_name_their_cause(changes, error, message):
    given = {"targets": [[1, 2], [1, 1]], "input_lengths": [5, 5], "target_lengths": [2, 2]}
    with pytest.raises(error, match=message):
        sw.ctc_loss(np.zeros((5, 2, 4), np.float32), **given | changes)


def test_a_second_derivative_is_refused(rng):
    slope = sw.grad(lambda x: sw.ctc_loss(x, [1], 3, 1))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        sw.grad(lambda x: (slope(x) ** 2).sum())(normal(rng, (3, 2)))


@pytest.mark.cpu
def test_targets_that_lie_end_to_end_take_work_in_proportion_to_the_batch(rng):
    def flops(batch):
        with sw.profile() as profile:
            sw.ctc_loss(normal(rng, (2, batch, 3)), *np.ones((3, batch), int))
        return sum(step.flops for step in profile.steps)

    assert flops(8000) < 2.1 * flops(4000)


def test_new_lengths_plan_and_compile_nothing(rng, on_cpu):
    def calls(steps, labels):
        targets, lengths = rng.integers(1, 6, (3, labels)), np.array([[steps], [labels]]) - np.arange(3)
        arrays = normal(rng, (steps, 3, 6)), targets, *lengths
        sw.ctc_loss(*arrays)
        return arrays, compiled(*arrays), loss_and_gradient(*arrays)

    compiled = sw.compile(loss_and_gradient)
    for sizes in ((70, 17), (81, 25)):
        calls(*sizes)
    with sw.profile() as profile:
        results = [calls(*sizes) for sizes in ((75, 23), (96, 30), (120, 41))]
    assert (profile.plans, profile.kernels_compiled, profile.kernels_loaded) == (0, 0, 0) or not on_cpu
    for arrays, *outcomes in results:
        for got in outcomes:
            sw.tree_map(partial(assert_close, sizes=0.1), got, their_loss_and_gradient(*arrays))
