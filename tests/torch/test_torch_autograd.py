"""Operations and compiled functions on torch tensors, inside PyTorch's autograd."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import stridewise as sw

pytestmark = pytest.mark.cpu


def leaf(rng, *shape, dtype=torch.float64):
    return torch.from_numpy(rng.standard_normal(shape)).to(dtype).requires_grad_()


def block(x, w, b):
    return sw.max_pool(sw.conv(x, w, b, padding=1, activation="silu"), 2).mean(axis=(2, 3))


def their_block(x, w, b):
    return F.max_pool2d(F.silu(F.conv2d(x, w, b, padding=1)), 2).mean((2, 3))


def eager_block(x, w, b):
    return sw.max_pool(sw.conv(x, w, b, padding=1, activation="silu"), 2).mean((2, 3))


@pytest.mark.parametrize("fn", [eager_block, sw.compile(block), sw.compile(block, reference=True)])
def test_gradients_follow_pytorch(fn, rng):
    args = leaf(rng, 2, 3, 6, 6), leaf(rng, 4, 3, 3, 3), leaf(rng, 4)
    dy = leaf(rng, 2, 4).detach()
    got, want = fn(*args), their_block(*args)
    assert_close(got, want)
    assert_close(torch.autograd.grad(got, args, dy), torch.autograd.grad(want, args, dy))


@pytest.mark.parametrize("run", [sw.compile, lambda fn: fn])
def test_second_derivatives_follow_pytorch(run, rng):
    x, w = leaf(rng, 3, 4), leaf(rng, 5, 4)

    def penalty_gradients(fn):
        (dx,) = torch.autograd.grad(fn(x, w).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, w))

    got = penalty_gradients(run(lambda x, w: sw.softmax(sw.linear(x, w))))
    assert_close(got, penalty_gradients(lambda x, w: F.linear(x, w).softmax(-1)))


def test_a_compiled_gradient_has_a_gradient():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    sw.compile(sw.grad(lambda x: (x**3).sum()))(x).sum().backward()
    assert x.grad.tolist() == [6, 12]


def test_only_results_that_depend_on_a_tracked_tensor_are_tracked(rng):
    a, b, c = leaf(rng, 3), leaf(rng, 3), torch.ones(3)
    first, second, plain, mask = sw.compile(lambda a, b, c: (a * 2, b * 3, c + 1, a > 0))(a, b, c)
    assert [y.requires_grad for y in (first, second, plain, mask)] == [True, True, False, False]
    first.sum().backward()
    assert (a.grad.tolist(), b.grad) == ([2, 2, 2], None)


def test_one_function_serves_every_choice_of_tracked_arguments(rng):
    product, a, b = sw.compile(lambda a, b: a * b), leaf(rng, 3), leaf(rng, 3)
    assert_close(torch.autograd.grad(product(a, b.detach()).sum(), a)[0], b)
    assert_close(torch.autograd.grad(product(a.detach(), b).sum(), b)[0], a)
    assert_close(torch.autograd.grad(product(a, a).sum(), a)[0], 2 * a)
    with torch.no_grad():
        assert not product(a, b).requires_grad


def test_a_gradient_has_its_arguments_strides(rng):
    x = leaf(rng, 2, 3, 4, 5).detach().to(memory_format=torch.channels_last).requires_grad_()
    for dy in (torch.ones_like(x), torch.ones(x.shape, dtype=x.dtype), x.new_ones(()).expand(x.shape)):
        (dx,) = torch.autograd.grad(sw.relu(x), x, dy)
        assert dx.stride() == x.stride()
        assert_close(dx, (x > 0).double())


def test_an_edit_between_the_passes_is_noticed_or_harmless(rng):
    w, x = leaf(rng, 2, 3), torch.ones(1, 3, dtype=torch.float64)
    y = sw.linear(x, w)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

    x = np.ones((1, 3))
    y = sw.linear(x, w)
    x += 1
    y.mul_(2).sum().backward()
    assert (w.grad == 2).all()


def test_residuals_are_freed_by_the_backward_pass(rng):
    x, w, saved = leaf(rng, 3, 4), leaf(rng, 5, 4), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t):
        y = sw.compile(lambda x, w: sw.tanh(sw.linear(x, w)))(x, w).sum()
    assert [tuple(t().shape) for t in saved] == [(3, 4), (5, 4), (3, 5)]
    y.backward()
    gc.collect()
    assert saved[2]() is None


def test_a_gradient_that_cannot_be_given_raises():
    w = torch.ones(3, requires_grad=True)
    for call in (
        lambda: sw.relu(w, out=torch.ones(3)),
        lambda: sw.relu(torch.ones(3), out=w),
        lambda: sw.leaky_relu(w, w[0]),
        lambda: sw.compile(lambda x: x * w)(w),
        lambda: sw.vjp(sw.relu, w),
    ):
        with pytest.raises(sw.DTypeError, match="requires a gradient"):
            call()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(sw.DTypeError, match="forward-mode"):
        sw.relu(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_bfloat16_tensors_are_used_in_place(rng):
    x, w = leaf(rng, 4, 8, dtype=torch.bfloat16), leaf(rng, 8, 3, dtype=torch.bfloat16)
    got, want = sw.linear(x, w.T).relu_(), (x @ w).relu()
    assert_close(got, want)
    assert_close(torch.autograd.grad(got.sum(), (x, w)), torch.autograd.grad(want.sum(), (x, w)))

    out = torch.zeros(8, 4, dtype=torch.bfloat16)
    sw.relu(x.detach(), out=out.T)
    assert torch.equal(out.T, x.relu())


def deep(x, w, conv=sw.conv, silu=sw.silu):
    for _ in range(6):
        x = silu(conv(x, w, padding=1)) + x
    return (x * x).mean()


def deep_case(rng):
    args = leaf(rng, 2, 8, 20, 20), (leaf(rng, 8, 8, 3, 3).detach() / 20).requires_grad_()
    return args, torch.autograd.grad(deep(*args, F.conv2d, F.silu), args)


def test_only_the_last_backward_pass_overwrites_what_was_saved(rng, pytestconfig):
    has_own_workspace = pytestconfig.getoption("--symbolic")  # No gap between residuals fits at every size.
    args, want = deep_case(rng)
    loss = sw.compile(deep)(*args)
    saved = [(x, x.clone()) for x in loss.grad_fn.saved_tensors]
    for keeps in (True, True, False):
        assert_close(torch.autograd.grad(loss, args, retain_graph=keeps), want)
        assert all(torch.equal(*pair) for pair in saved) == (keeps or has_own_workspace)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_block_is_recycled_only_when_its_saved_arrays_are_gone(rng, monkeypatch):
    monkeypatch.setattr("stridewise.runtime.recycling.LEAST_BYTES", 1)
    step, cases = sw.compile(deep), [deep_case(rng) for _ in range(3)]
    loss = step(*cases[0][0])
    saved = [(x, x.clone()) for x in loss.grad_fn.saved_tensors]
    del loss
    for _ in range(2):
        losses = [step(*args) for args, _ in cases]
        for loss, (args, want) in zip(losses, cases):
            assert_close(torch.autograd.grad(loss, args), want)
            step(*args)
    assert all(torch.equal(*pair) for pair in saved)


@pytest.mark.parametrize("least", [0, 1000])
def test_hooks_may_store_saved_arrays_elsewhere(rng, least):
    args, want = deep_case(rng)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.clone() if x.numel() > least else x, lambda x: x
    ):
        loss = sw.compile(deep)(*args)
    assert_close(torch.autograd.grad(loss, args), want)


def test_a_backward_pass_that_was_cut_short_is_not_resumed_on_spoiled_arrays(rng, monkeypatch):
    loss = sw.compile(deep)(*deep_case(rng)[0])
    with monkeypatch.context() as patch:
        patch.setattr("stridewise.runtime.program.NativeProgram.run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
    with pytest.raises(RuntimeError, match="run the forward pass again"):
        loss.backward()


def test_a_result_that_was_changed_through_a_view_gets_the_views_gradient():
    @sw.compile
    def fn(x):
        h = x * 2
        row = h[1]
        row *= 3
        return h, row.sum()

    h, total = fn(x := torch.ones(2, 2, requires_grad=True))
    assert [g.tolist() for g in torch.autograd.grad(total, [x, h])] == [[[0, 0], [6, 6]], [[0, 0], [1, 1]]]
