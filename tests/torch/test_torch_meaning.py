"""Aliases, edits, storage and autograd's features mean under Stridewise what they mean in eager PyTorch."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_support import assert_same_story, compiled, fresh  # noqa: F401

import stridewise as sw
from stridewise.runtime import tuning
from stridewise.runtime.checksum import checksum
from stridewise.torch import explain

pytestmark = pytest.mark.cpu


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


# Checkpoints


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: checkpoint(F.dropout, x, use_reentrant=False),
        lambda x: checkpoint(F.dropout, x, use_reentrant=True),
        lambda x: checkpoint(
            lambda h: checkpoint(F.dropout, h, use_reentrant=False) * torch.rand(32), x, use_reentrant=False
        ),
    ],
)
def test_a_checkpoint_draws_the_same_numbers_again(fn):
    def story(run):
        y = run(x := ones(32))
        y.sum().backward()
        assert_close(x.grad, y.detach())
        return y, torch.rand(3)

    assert_same_story(story, fn)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_batch_norm_trains_inside_a_checkpoint(depth):
    def fn(norm, x, depth=depth):
        return checkpoint(fn, norm, x, depth - 1, use_reentrant=False).tanh() if depth else norm(x)

    def story(run):
        norm, x = nn.BatchNorm1d(3), randn(5, 3)
        run(norm, x).square().sum().backward()
        return x.grad, norm.weight.grad, norm.state_dict()

    assert_same_story(story, fn)


def test_a_compiled_module_inside_a_checkpoint_keeps_eager_statistics():
    outcomes = []
    for wrap in (compiled, lambda module: module):
        torch.manual_seed(1)
        model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh()), randn(4, 3)
        checkpoint(wrap(model), x, use_reentrant=False).sum().backward()
        outcomes.append((x.grad, model.state_dict()))
    assert_close(*outcomes)


# Aliases


def adds_after_reading(a, b):
    h = b * 3
    a.add_(10)
    return h


def test_inputs_may_come_to_share_memory():
    run = compiled(adds_after_reading)
    run(torch.ones(4), torch.ones(4))
    p, array = torch.arange(6.0), np.arange(6, dtype=np.float32)
    assert run(p[:4], p[2:]).tolist() == [6, 9, 12, 15]
    assert run(torch.from_numpy(array[:4]), torch.from_numpy(array[2:])).tolist() == [6, 9, 12, 15]
    assert p.tolist() == array.tolist() == [10, 11, 12, 13, 4, 5]

    assert explain(adds_after_reading, torch.ones(4), torch.ones(4)).regions == 1
    assert "share memory" in explain(adds_after_reading, p[:4], p[2:]).pytorch[0].reason


def test_running_statistics_may_come_to_share_memory():
    def story(run):
        x, mean = torch.randn(4, 3), torch.zeros(3)
        return run(x, mean, torch.ones(3), torch.ones(3)), run(x, mean, torch.ones(3), mean[:]), mean

    assert_same_story(story, lambda x, mean, var, shift: F.batch_norm(x, mean, var, training=True) + shift)


@pytest.mark.parametrize(
    "idle",
    [
        nn.Dropout().eval(),
        nn.Dropout(0.0),
        nn.AlphaDropout().eval(),
        lambda h: torch.dropout(h, 0.5, False),
        lambda h: F.dropout1d(h[None], training=False).view(2),
        lambda h: h.contiguous().float(),
        lambda h: checkpoint(F.dropout, h, training=False, use_reentrant=False),
    ],
)
def test_an_operation_may_return_its_own_input(idle):
    def fn(x):
        h = x * 2
        return h + nn.ReLU(inplace=True)(idle(h))

    assert compiled(fn)(torch.tensor([-1.0, 2.0])).tolist() == [0, 8]


def test_an_idle_dropout_returns_the_callers_tensor():
    x = torch.tensor([-2.0, 4.0])
    assert compiled(lambda x: F.dropout(x, training=False).relu_())(x) is x
    assert x.tolist() == [0, 4]


# Edits between the forward and the backward pass


@pytest.mark.parametrize("reach", [lambda mean: mean.data, lambda mean: mean])
def test_a_buffer_may_decay_between_two_calls(reach):
    def fn(x, w, mean):
        reach(mean).mul_(0.5)
        return (x * w - mean).tanh().sum()

    run, x, w, mean = compiled(fn), torch.ones(1), ones(1), torch.ones(1)
    (run(x, w, mean) + run(x, w, mean)).backward()
    assert w.grad.item() == pytest.approx(1.383, abs=5e-4)


def test_an_edit_through_data_reaches_what_pytorch_saves():
    def fn(w, scale):
        scale.data.mul_(0.5)
        return (w * scale).sum()

    def story(run):
        w, scale = ones(2), torch.ones(2)
        (run(w, scale) + run(w, scale)).backward()
        return w.grad

    assert_same_story(story, fn)


@pytest.mark.parametrize("size", [3, 50_000])
@pytest.mark.parametrize("wrap", [compiled, sw.compile])
def test_an_edit_that_pytorch_cannot_see_raises(wrap, size):
    tanh = torch.tanh if wrap is compiled else sw.tanh
    run = wrap(lambda w, mean: tanh(w - mean).sum())
    for edit in (lambda t: t.data.neg_(), lambda t: t.numpy().fill(2), lambda t: setattr(t, "data", t + 1)):
        loss = run(ones(size), mean := torch.ones(size))
        edit(mean)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("size", [6, 40_002])
def test_a_checksum_sees_every_kind_of_edit(size, rng):
    x = rng.standard_normal((2, size // 2))
    nudged = x.copy()
    nudged[-1, -1] = np.nextafter(x[-1, -1], 9)
    arrays = x, -x, x[::-1].copy(), np.roll(x, 1), nudged, x[:, ::2], np.broadcast_to(x[0], (9, size // 2))
    assert len(set(map(checksum, arrays))) == len(arrays)
    assert checksum(x.copy()) == checksum(x)


def test_a_weight_that_is_edited_through_data_is_read_as_eager_mode_reads_it():
    def story(run):
        x, w = randn(2, 3), randn(4, 3)
        loss = run(x, w).sum()
        w.data.mul_(2)
        return torch.autograd.grad(loss, (x, w))

    assert_same_story(story, lambda x, w: F.linear(x, w).tanh())


def test_a_weight_that_changes_shape_between_the_passes_raises():
    x, w = randn(2, 3), randn(4, 3)
    sw.linear(x, w).sum().backward()
    loss = sw.linear(x, w).sum()
    w.data = torch.ones(1, 3)
    with pytest.raises(RuntimeError, match=r"has become float32 of shape \(1, 3\)"):
        loss.backward()


@pytest.mark.parametrize("reach", [lambda x: x.data, lambda x: x])
def test_an_input_that_the_function_clones_may_be_edited(reach):
    def story(run):
        x, w = torch.randn(2, 3), randn(4, 3)
        loss = run(x, w).sum()
        reach(x).zero_()
        return torch.autograd.grad(loss, w)

    assert_same_story(story, lambda x, w: F.linear(x.clone(), w))


def test_running_statistics_may_be_read_before_they_are_updated():
    def fn(x, mean, var):
        return (x - mean).tanh() + F.batch_norm(x, mean, var, training=True)

    def story(run):
        x = randn(4, 3)
        return torch.autograd.grad(run(x, torch.ones(3), torch.ones(3)).square().sum(), x)

    assert_same_story(story, fn)


# Gradients of results


def features(x):
    h = x * x
    return h, h * 3


def viewed_features(x):
    h = (x * x).relu_().view(-1)
    return h, h[:].contiguous() * 3


@pytest.mark.parametrize(
    ("wrap", "fn"), [(compiled, features), (compiled, viewed_features), (sw.compile, features)]
)
def test_a_returned_feature_has_its_whole_gradient(wrap, fn):
    h, y = wrap(fn)(x := ones(2))
    assert torch.autograd.grad(y.sum(), h, retain_graph=True)[0].tolist() == [3, 3]
    h.retain_grad()
    h.register_hook(lambda dh: dh * 2)
    (y + h).sum().backward()
    assert (h.grad.tolist(), x.grad.tolist()) == ([8, 8], [16, 16])


def _padded(x, w):
    h = sw.pad(x, ((0, 0), (0, 0), (1, 1)))
    return h, sw.conv(h, w).clip(-0.5, 0.5), sw.avg_pool(h, 2)


def _reshaped(x, w):
    h = (x * x).reshape(-1)
    return h, h.reshape(4, 2) * 3


def _computed_twice(x, w):
    return x * x, (x * x) * 3


def _updated(x, w):
    h = x * x
    before = h * 3
    h += x
    return h, before + h.reshape(2, 4) * 5


@pytest.mark.parametrize("fn", [_padded, _reshaped, _computed_twice, _updated])
def test_a_result_has_the_gradient_of_its_own_readers_however_the_graph_is_simplified(fn):
    x, w, outcomes = randn(1, 2, 4), randn(2, 2, 3), []
    for run in (sw.compile(fn), fn):
        results = run(x, w)
        outcomes.append((results, torch.autograd.grad(sum(y.sum() for y in results), (results[0], x))))
    assert_close(*outcomes)


def test_a_compiled_function_may_return_a_chain_of_features():
    def fn(x, w):
        inner = sw.linear(x, w)
        first = sw.tanh(inner).T
        second = sw.linear(first.T + inner, w)
        return (second * first.T).sum(), first, x > 0, second, first.reshape(-1)[:2], w

    x, w, outcomes = randn(2, 3), randn(3, 3), []
    for run in (sw.compile(fn), fn):
        loss, first, _, second, part, _ = results = run(x, w)
        outcomes.append((results, torch.autograd.grad(loss + part.sum(), (first, second, x, w))))
    assert_close(*outcomes)


def test_a_hook_in_the_function_sees_the_whole_gradient():
    def fn(x):
        h = x * x
        early = h + 1
        h.register_hook(lambda dh: dh * 2)
        return early + h * 3

    assert_same_story(lambda run: torch.autograd.grad(run(x := ones(2)).sum(), x), fn)


def test_features_that_a_module_hook_keeps_have_gradients():
    def story(run):
        model, kept = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 1)), []
        model[1].register_forward_hook(lambda module, args, y: kept.append(y))
        return torch.autograd.grad(run(model, torch.randn(2, 3)).sum(), kept)

    assert_same_story(story, lambda model, x: model(x))


def test_features_split_no_region_when_nothing_trains():
    assert explain(features, torch.ones(2)).regions == 1


@pytest.mark.parametrize("loss", [torch.sgn, lambda y: F.embedding(torch.tensor([1]), y, sparse=True)])
def test_a_gradient_from_pytorch_need_not_be_dense(loss):
    assert_same_story(
        lambda run: torch.autograd.grad(loss(run(x := ones(3, 2))).sum(), x)[0].to_dense(), lambda x: x * 2
    )


# Custom functions


def cube():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, dy):
            return 3 * context.saved_tensors[0] ** 2 * dy

    return Cube


def test_a_second_derivative_through_a_custom_function_is_right_or_refused():
    def first_plus_second(function):
        x = ones()
        (dx,) = torch.autograd.grad(y := compiled(lambda x: function.apply(x))(x), x, create_graph=True)
        assert dx == 3
        return torch.autograd.grad(y + dx, x)[0]

    with pytest.raises(RuntimeError, match="allow_in_graph"):
        first_plus_second(cube())
    torch.compiler.reset()
    assert first_plus_second(torch.compiler.allow_in_graph(cube())) == 9


def test_a_custom_function_notices_an_edit_to_what_it_saved():
    function, h = cube(), ones(2) * 1
    y = compiled(lambda h: function.apply(h))(h)
    h.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


# Storage and modes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("wrap", [lambda: sw.relu, lambda: sw.compile(sw.relu), lambda: compiled(F.relu)])
def test_inputs_results_and_gradients_may_be_resized(wrap, dtype):
    run, x, w = wrap(), torch.ones(3, dtype=dtype), torch.ones(3, dtype=dtype, requires_grad=True)
    plain, tracked, dy = run(x), run(w), torch.ones(3, dtype=dtype)
    (dw,) = torch.autograd.grad(tracked, w, dy)
    for tensor in (x, w, plain, tracked, dy, dw, sw.relu(x, out=torch.empty_like(x))):
        assert tensor.detach().resize_(1000)[:3].tolist() == [1, 1, 1]


def test_a_pullback_survives_a_resize_and_gives_tensors_that_may_be_resized():
    y, pullback = sw.vjp(lambda x: x * x, x := torch.full((3,), 2.0))
    for tensor in (x, y):
        tensor.resize_(100_000).zero_()
    (dx,) = pullback(torch.ones(3))
    assert dx.resize_(1000)[:3].tolist() == [4, 4, 4]


@pytest.mark.parametrize("wrap", [compiled, sw.compile])
def test_storage_may_be_freed_and_filled_again_between_the_passes(wrap):
    x, w, b = randn(2, 3), randn(4, 3), randn(4)
    want = torch.autograd.grad(F.linear(x, w, b).tanh().sum(), (x, w, b))
    library = F if wrap is compiled else sw
    loss = wrap(lambda x, w, b: library.tanh(library.linear(x, w, b)).sum())(x, w, b)
    values = [p.detach().clone() for p in (w, b)]
    for p in (w, b):
        p.untyped_storage().resize_(0)
    with pytest.raises(sw.DTypeError, match="freed"):
        loss.backward(retain_graph=True)
    for p, value in zip((w, b), values):
        p.untyped_storage().resize_(p.nbytes)
        p.data.copy_(value)
    assert_close(torch.autograd.grad(loss, (x, w, b)), want)


@pytest.mark.parametrize("wrap", [compiled, sw.compile])
def test_features_from_inference_mode_may_train_a_head(wrap):
    with torch.inference_mode():
        x = torch.randn(2, 3)
    w, linear = randn(4, 3), F.linear if wrap is compiled else sw.linear
    got, want = wrap(lambda x, w: linear(x * 2, w))(x, w), F.linear(x * 2, w)
    assert_close(*(torch.autograd.grad(y.square().sum(), w) for y in (got, want)))


def test_inference_mode_records_nothing_even_with_gradients_enabled():
    x = ones(2)
    with torch.inference_mode(), torch.enable_grad():
        assert not any(run(x).requires_grad for run in (F.relu, sw.relu, compiled(F.relu)))


def test_max_autotune_tunes(monkeypatch):
    asked, choose = [], tuning.choose
    monkeypatch.setattr(tuning, "choose", lambda *args: asked.append(args[1]) or choose(*args))
    conv, x = nn.Conv2d(2, 2, 3).requires_grad_(False), torch.randn(1, 2, 5, 5)
    for mode in ("reduce-overhead", "max-autotune"):
        asked.clear()
        assert_close(compiled(copy.deepcopy(conv), mode=mode)(x), conv(x))
        assert any(asked) == (mode == "max-autotune")


def test_a_missing_private_name_is_named(monkeypatch):
    run = compiled(nn.ReLU())
    run(torch.ones(1))
    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    with pytest.raises(RuntimeError, match=r"private name .*_are_functorch_transforms_active"):
        run(torch.ones(1))


# Arguments


def test_where_takes_its_operands_in_pytorchs_order():
    bools, mask = torch.tensor([True, False, True, False]), torch.tensor([True, True, False, False])
    fn = compiled(lambda a, mask, b: (a.where(mask, b), torch.where(a, mask, b)))
    assert [y.tolist() for y in fn(bools, mask, torch.full((4,), 5.0))] == [[1, 0, 5, 5], [1, 5, 0, 5]]


@pytest.mark.parametrize(
    ("side", "factor", "mode"),
    [(4, 2.2, "nearest"), (40, 2.02, "nearest"), (4, 2.2, "nearest-exact"), (4, 1.2, "bicubic")],
)
def test_interpolate_has_pytorchs_quirks(side, factor, mode):
    def story(run):
        y = run(x := randn(1, 1, side, side))
        return y, torch.autograd.grad(y, x, torch.randn_like(y))

    assert_same_story(story, functools.partial(F.interpolate, scale_factor=factor, mode=mode))


@pytest.mark.parametrize(
    "edit",
    [lambda h: F.elu_(h, 1.0, 2.0), lambda h: F.relu(h, 1), lambda h: F.threshold(h, 0.0, 7.0, True)],
)
def test_arguments_by_position_keep_their_meaning(edit):
    def fn(x):
        h = x * 2
        return edit(h) + h

    assert_same_story(lambda run: run(torch.randn(8)), fn)


def test_a_dtype_rounds_the_terms_first():
    assert compiled(lambda x: x.sum(dtype=torch.half))(torch.tensor([2049.0, -2048])) == 0


def test_bounds_that_meet_or_cross_get_pytorchs_gradients():
    def story(run):
        args = [torch.tensor(row, requires_grad=True) for row in ([0.0, 0, 2], [1.0, 2, 1], [1.0, 1, 1])]
        return torch.autograd.grad(run(*args).sum(), args)

    assert_same_story(story, lambda x, low, high: x.clamp(low, high))
