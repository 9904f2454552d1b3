"""`torch.compile(..., backend="stridewise")` against eager PyTorch."""

import copy
import os
import time

import pytest
import torch
import torch.nn.functional as F
from timm_oracle import seeded, timm
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import compiled, fresh  # noqa: F401

import stridewise as sw
from stridewise.torch import explain

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error:Stridewise leaves")]


def assert_close(got, want, **tolerances):
    """Element by element, in a tensor or a nest of them."""

    def check(a, b):
        assert a.requires_grad == b.requires_grad
        torch.testing.assert_close(a, b, **tolerances)

    sw.tree_map(check, got, want)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_follows_eager(fn, *args, **options):
    """Compares results, their strides, gradients and edits to the arguments. Returns what ran where."""
    outcomes = []
    for run in (compiled(fn, **options), fn):
        leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
        torch.manual_seed(1)
        results = run(*leaves)
        results = list(results) if isinstance(results, (tuple, list)) else [results]
        if tracked := [y for y in results if y.requires_grad]:
            sum((y * torch.randn(y.shape)).sum() for y in tracked).backward()
        strides = [[s for s, n in zip(y.stride(), y.shape) if n > 1] for y in results]
        outcomes.append(
            ((results, leaves, [x.grad for x in leaves]), strides, [x.grad is None for x in leaves])
        )
    (got, *ours), (want, *theirs) = outcomes
    assert ours == theirs
    assert_close(got, want)
    return explain(fn, *(x.detach().clone().requires_grad_(x.requires_grad) for x in args))


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def left(report):
    return [operation.name for operation in report.pytorch]


class Block(nn.Module):
    """An inverted residual block with most of what the real networks have."""

    def __init__(self, drop=0.0):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6(inplace=True))
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU(inplace=True))
        self.drop_path = timm.layers.DropPath(drop)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(drop), nn.Linear(8, 5))

    def forward(self, x):
        x = self.stem(x)
        h = self.drop_path(self.branch(x))
        h += x
        return self.head(h)


def train(model, run, batches, rate):
    """The losses, the last gradients and the state after a step on each batch."""
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), rate, momentum=0.9), []
    for images, labels in batches:
        optimizer.zero_grad()
        losses.append(loss := F.cross_entropy(run(images), labels))
        loss.backward()
        optimizer.step()
    state = {key: value for key, value in model.state_dict().items() if "running" in key or "num_" in key}
    return losses, flat(p.grad for p in model.parameters()), flat(model.parameters()), state


def assert_trains_like_eager(model, sizes, side, rate=0.05, **tolerances):
    twin, dtype = copy.deepcopy(model), next(model.parameters()).dtype
    batches = [(torch.randn(n, 3, side, side, dtype=dtype), torch.randint(5, (n,))) for n in sizes]
    assert_close(train(model, compiled(model), batches, rate), train(twin, twin, batches, rate), **tolerances)


# Training and inference


def test_training_follows_eager_with_dropout_and_smaller_last_batches():
    model = Block(drop=0.3)
    assert_trains_like_eager(model, [6, 6, 6, 4, 3], side=8)
    report = explain(model, torch.randn(5, 3, 8, 8))
    assert (report.regions, left(report)) == (1, ["new_empty", "bernoulli_", "dropout_mask"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv2_100", "efficientnet_b0", "resnext50_32x4d"])
def test_whole_networks_train_like_eager_and_leave_nothing(name):
    # In float32 a rounding error flips a rectifier here and there, and steps on tiny batches amplify that.
    model = seeded(name, num_classes=5).train().double()
    assert_trains_like_eager(model, [4, 4, 4, 3], side=64, rate=0.002, rtol=1e-6, atol=1e-6)
    x = torch.randn(4, 3, 64, 64)
    for mode in (True, False):
        with torch.set_grad_enabled(mode):
            report = explain(model.float().train(mode), x)
            assert (report.regions, report.pytorch, report.graph_breaks) == (1, [], [])
            # Each of about 50 layers adds a few roundings to the terms of a logit.
            head, features = (
                model.get_classifier(),
                model.forward_head(model.forward_features(x), pre_logits=True),
            )
            bound = (
                200 * torch.finfo(x.dtype).eps * F.linear(features.abs(), head.weight.abs(), head.bias.abs())
            )
            assert ((compiled(model)(x) - model(x)).abs() <= bound).all()


def test_every_change_to_the_model_takes_effect():
    model, x = Block().eval(), torch.randn(2, 3, 8, 8)
    run, conv = compiled(model), model.stem[0]
    changes = [
        lambda: conv.weight.mul_(2),
        lambda: conv.weight.data.add_(0.1),
        lambda: setattr(conv, "weight", nn.Parameter(torch.randn_like(conv.weight))),
        lambda: model.load_state_dict(Block().state_dict()),
        lambda: model.stem[1].running_var.fill_(3),
        model.train,
        model.eval,
    ]
    with torch.no_grad():
        last = run(x)
        for change in changes:
            change()
            twin = copy.deepcopy(model)
            assert_close(now := run(x), twin(x))
            assert_close(model.state_dict(), twin.state_dict())
            assert not torch.allclose(now, last)
            last = now


def test_frozen_weights_get_no_gradient_and_two_passes_may_share_one_backward():
    model, x = Block(), torch.randn(6, 3, 8, 8)
    model.stem[0].requires_grad_(False)
    twin = copy.deepcopy(model)
    for run in (compiled(model), twin):
        (run(x) * run(x + 1)).sum().backward()
    assert model.stem[0].weight.grad is None
    assert_close(*([p.grad for p in m.parameters() if p.requires_grad] for m in (model, twin)))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_whole_training_step_may_be_compiled():
    def step(x, w):
        F.linear(x, w).tanh().sum().backward()
        return w.grad * 2

    x, w = torch.randn(3, 4), randn(2, 4)
    assert_close(compiled(step)(x, w), step(x, w.detach().requires_grad_()))


@pytest.mark.filterwarnings("error:Dynamo")  # It warns when it traces into Stridewise.
def test_our_own_operations_may_be_called_between_graphs():
    for softmax in (sw.softmax, sw.compile(sw.softmax)):
        report = assert_follows_eager(lambda x, f=softmax: f(x.tanh()) * 2, randn(3, 4))
        assert ([operation.name for operation in report.stridewise], left(report)) == (["tanh", "mul"], [])


def test_second_derivatives():
    def penalty_gradient(run):
        (dx,) = torch.autograd.grad(run(x, w).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)

    x, w, fn = randn(3, 4), randn(2, 4), lambda x, w: F.linear(x, w).tanh()
    assert_close(penalty_gradient(compiled(fn)), penalty_gradient(fn))


def test_sizes_and_floats_may_be_dynamic():
    def fn(x, slope):
        h = F.interpolate(F.leaky_relu(x, slope), scale_factor=slope * 20).view(x.size(0), x.shape[1] * 2, -1)
        return F.dropout(h / x.numel(), 0.5).flatten(1)

    run = compiled(fn, dynamic=True, fullgraph=True)
    for shape, slope in [((3, 4, 6), 0.1), ((5, 2, 8), 0.3)]:
        x, results = randn(*shape), []
        for f in (run, fn):
            torch.manual_seed(1)
            with sw.profile() as profile:
                results.append(f(x, slope))
            assert {s.name for s in profile.steps if s.algorithm == "pytorch"} <= {"dropout_mask"}
        assert_close(*results)


@pytest.mark.parametrize("dynamic", [True, None])
def test_training_at_a_new_size_plans_neither_pass_again(dynamic):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(8, 4),
    ).double()
    run = compiled(model, dynamic=dynamic)

    def plans(batch, height, width):
        x, gradients = torch.randn(batch, 3, height, width, dtype=torch.float64), []
        with sw.profile() as profile:
            for f in (run, model):
                gradients.append(torch.autograd.grad(f(x).square().sum(), list(model.parameters())))
        assert_close(*gradients)
        return profile.plans

    if not dynamic:  # Dynamo makes a size dynamic once it has seen it change.
        plans(2, 20, 24)
    assert plans(5, 40, 48) >= 2
    assert [plans(*sizes) for sizes in [(6, 40, 48), (5, 44, 48), (6, 42, 46)]] == [0, 0, 0]


SHAPE_TAKERS = {
    "interpolate": lambda x: F.interpolate(F.avg_pool2d(x, 2), size=x.shape[2:], mode="bilinear"),
    "unflatten": lambda x: (x * 2).flatten(2).unflatten(2, x.shape[2:]) + 1,
    "view": lambda x: (x * 2).flatten(1).view(x.shape) + 1,
}


@pytest.mark.parametrize("name", SHAPE_TAKERS)
def test_a_whole_shape_as_an_argument_is_planned_as_sizes(name):
    fn, plans = SHAPE_TAKERS[name], []
    run = compiled(fn, dynamic=True)
    for height, width in [(40, 51), (43, 46), (49, 54), (46, 47)]:
        x = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
        with sw.profile() as profile:
            assert_close(*((y := f(x), torch.autograd.grad(y.square().sum(), x)) for f in (run, fn)))
        plans.append(profile.plans)
    assert plans[0] >= 2
    assert plans[2:] == [0, 0]


def test_a_later_size_that_a_rule_declines_runs_in_pytorch():
    def fitted(x):
        return F.pad(x.tanh(), (0, 6 - x.shape[-1]), "replicate")

    run, short, long = compiled(fitted, dynamic=True), randn(2, 3, 4), randn(2, 3, 9)
    assert_close(run(short), fitted(short))
    with pytest.warns(RuntimeWarning, match="leaves these sizes to PyTorch"):
        assert_close(run(long), fitted(long))


def test_autocast_and_inference_mode():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), torch.randn(3, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        got, want = compiled(model)(x), model(x)
    assert got.dtype is want.dtype is torch.bfloat16
    # Eager mode rounds both factors, and each side rounds its result: four times half an epsilon.
    terms = F.linear(x.abs(), model[0].weight.abs(), model[0].bias.abs())
    assert ((got.float() - want.float()).abs() <= 2 * torch.finfo(torch.bfloat16).eps * terms).all()


# What stays in PyTorch


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort().values


def test_explain_and_the_profile_name_the_module_of_what_stays_in_pytorch(capsys):
    inner = nn.ModuleDict({"rank": Sorted()})
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Sequential(nn.ReLU(), inner["rank"]), nn.Tanh())
    x, state = randn(3, 4), copy.deepcopy(model.state_dict())
    report = explain(model, x)
    assert report.pytorch == [("1.1", "sort", "Stridewise has no such operation")]
    assert [operation.module for operation in report.stridewise] == ["0", "0", "1.0", "2"]
    assert report.regions == 2
    assert "1.1     sort" in report
    assert capsys.readouterr().out == report + "\n"
    assert_close(model.state_dict(), state, rtol=0, atol=0)

    with sw.profile() as profile:
        assert_close(compiled(model)(x), model(x))
    assert [(s.name, s.shape) for s in profile.steps if s.algorithm == "pytorch"] == [("1.1: sort", (3, 4))]
    assert profile.steps[-1].name == "tanh"


def test_explain_counts_graph_breaks():
    def fn(x):
        h = x.relu()
        torch._dynamo.graph_break()
        return h.tanh()

    report = explain(fn, randn(3))
    assert (report.regions, len(report.graph_breaks)) == (2, 1)


def test_numpys_kin_stay_in_one_region():
    def fn(x, labels):
        h = torch.einsum("bij,bkj->bik", F.normalize(x.sin(), dim=-1), x.roll(1, 1)).tril().cumsum(1)
        picked = h.gather(2, h.argsort(dim=2, descending=True, stable=True)[..., :1]).repeat(1, 1, 2)
        # NumPy would put the axis of `labels` first.
        return h[0, :, labels].logsumexp(1) % 2 + torch.linalg.vector_norm(picked, dim=(0, 2))

    report = assert_follows_eager(fn, randn(2, 4, 3), torch.tensor([3, 0, -1]))
    assert (report.regions, left(report)) == (1, [])


def test_an_index_that_is_a_mask_stays_in_pytorch():
    def fn(x, mask):
        return x.tanh()[mask] * 2

    report = assert_follows_eager(fn, randn(3), torch.tensor([True, False, True]))
    assert [operation.name for operation in report.stridewise] == ["tanh", "mul"]


def test_forms_and_types_that_stridewise_lacks_say_why():
    def fn(x, n, z):
        return F.avg_pool2d(x, 2, divisor_override=3), torch.div(x, 2, rounding_mode="floor"), n + 1, z.abs()

    report = assert_follows_eager(
        fn, randn(1, 2, 4, 4), torch.arange(3), torch.ones(2, dtype=torch.complex64)
    )
    words = ["divisor_override", "rounding_mode", "int64", "complex64"]
    assert all(word in operation.reason for word, operation in zip(words, report.pytorch, strict=True))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, dy):
        return -dy


def without_gradient(x):
    h = x.tanh()
    with torch.no_grad():
        scale = h.abs().amax()
    return h / scale


def edited_without_gradient(x):
    h = x + x
    with torch.no_grad():
        h.mul_(3)
    return h.tanh()


def edited_through_a_view(x):
    h = x + x
    row = h[0]
    h[1:].mul_(3)
    h.relu_()
    return row + 1, h


def assigned(x):
    h = x + x
    before = h.tanh()
    h[0] = 0
    return before + h


def edits_an_input(x, total):
    h = total.tanh() * x
    total += 1
    return h + total


def transposed_in_place(x):
    h = x + x
    before = h.tanh()
    return before * 2, h.t_() + 1


@pytest.mark.parametrize(
    "fn",
    [
        without_gradient,
        edited_without_gradient,
        edited_through_a_view,
        assigned,
        transposed_in_place,
        lambda x: Reversed.apply(x.tanh()) + x,
        lambda x: checkpoint(torch.sin, x.tanh(), use_reentrant=False).tanh(),
        lambda x: x.tanh() + torch.rand_like(x.tanh()) * F.dropout(x, 0.5),
        lambda x: torch.vmap(torch.tanh)(x + x),
        lambda x: (x.t() + 1).contiguous().view(-1).logcumsumexp(0),
        lambda x: (x.detach() * 2, x * x.detach()),
    ],
)
def test_state_aliases_and_custom_gradients_keep_their_meaning(fn):
    assert assert_follows_eager(fn, randn(3, 4)).stridewise


def test_an_input_may_be_edited_after_it_is_used():
    assert left(assert_follows_eager(edits_an_input, randn(3), torch.randn(3))) == ["iadd"]


def test_results_share_memory_as_in_eager_mode():
    def fn(x):
        h = x + x
        return h, h.view(-1)[1:], x.t(), x.clone()

    h, view, turned, clone = compiled(fn)(x := torch.ones(2, 2))
    h.zero_()
    x.fill_(5)
    assert (view.tolist(), turned.sum(), clone.sum()) == ([0, 0, 0], 20, 4)


def test_bad_input_raises():
    with pytest.raises(IndexError, match="7"):
        compiled(lambda x, y: F.cross_entropy(x, y))(torch.randn(2, 3), torch.tensor([0, 7]))
    with pytest.raises(Exception, match="mode='fast' is unknown"):
        compiled(nn.ReLU(), mode="fast")(torch.ones(1))
    with pytest.raises(TypeError, match="takes a module or a function"):
        explain("resnet18")


# The rules. Each case is one graph, which must leave nothing to PyTorch.

IMAGE = (2, 4, 6, 6)
RULES = {
    "views": (
        lambda x: (
            x.permute(0, 2, 3, 1).reshape(2, 36, 4).transpose(1, 2).unflatten(2, (6, 6)) + x.flip(2, 3),
            torch.cat(x.chunk(3, 1)[::-1], 1) + x[:, :1, ..., 0, None].expand_as(x),
            torch.stack([part.squeeze() for part in x.split([1, 3], 1)[0].unbind(0)], 1).contiguous(),
            x.flatten(1).t().unsqueeze(0).expand(2, -1, -1).clone().double(),
        ),
        [IMAGE],
    ),
    "arithmetic": (
        lambda x, y: (
            torch.add(x, y, alpha=2).sub(1, alpha=3) / (2 - y.sigmoid()) * (x**2 + 1).rsqrt(),
            torch.where(x > y, -x, y.exp()).masked_fill(x < 0, 2.0).clamp(-0.5, 1) + x.where(y >= 0, y),
            torch.addcmul(x, x, y, value=0.5).maximum(y).clamp_max(1).erf() + (x > 0).float(),
        ),
        [(3, 4), (4,)],
    ),
    "activations": (
        lambda x, w: tuple(
            f(x * 3)
            for f in (
                *(
                    F.relu6,
                    F.selu,
                    F.mish,
                    F.hardsigmoid,
                    F.hardswish,
                    F.softsign,
                    F.logsigmoid,
                    F.glu,
                    F.gelu,
                ),
                lambda x: F.elu(F.leaky_relu_(F.celu(x, 2.0), 0.2) - 1, 0.5, True),
                lambda x: F.prelu(F.softplus(F.hardtanh(x, -2.0, 1.0), 2.0, 1.0) - 1, w),
            )
        ),
        [(3, 4), (4,)],
    ),
    "reductions": (
        lambda x: (
            x.sum(),
            x.mean((0, 2), True),
            x.amax(1),
            x.var(1),
            x.std((1, 2), correction=0),
            x.softmax(1),
        ),
        [(3, 4, 5)],
    ),
    "products and losses": (
        lambda x, w, b: (
            F.cross_entropy(F.linear(x, w, b), torch.softmax(x @ w.t(), 1), label_smoothing=0.1),
            torch.bmm(x[None], x.t()[None]).log_softmax(-1),
        ),
        [(3, 4), (5, 4), (5,)],
    ),
    "convolutions": (
        lambda x, w, b: (
            F.conv2d(F.pad(x, (1, 1, 2, 0), "reflect"), w, b, [2], dilation=(1, 2), groups=2),
            F.conv2d(x[0], w, padding="same", groups=2),
            F.conv_transpose2d(x, w, None, 2, 1, 1, 2),
            F.conv1d(F.pad(x[..., 0], (-1, 2), value=1.0), w[..., 0], groups=2),
        ),
        [IMAGE, (4, 2, 3, 3), (4,)],
    ),
    "pooling": (
        lambda x: (
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool2d(x[0], 2),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool3d(x, 2),
            F.lp_pool2d(x, 2.0, 2),
            F.adaptive_avg_pool2d(x, (4, None)),
            F.adaptive_max_pool2d(x, 4),
        ),
        [IMAGE],
    ),
    "resampling": (
        lambda x, grid: (
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, (7, 5), mode="bicubic", align_corners=True),
            F.interpolate(x, scale_factor=1.3, mode="bilinear", recompute_scale_factor=True),
            F.grid_sample(x, grid, align_corners=False),
            F.pixel_unshuffle(F.pixel_shuffle(x, 2), 3),
            F.fold(F.unfold(x, 2, padding=1), (6, 6), 2, padding=1),
        ),
        [IMAGE, (2, 3, 3, 2)],
    ),
    "norms": (
        lambda x, w, b: (
            F.group_norm(x, 2, w, b),
            F.instance_norm(x, weight=w, bias=b),
            F.layer_norm(x.permute(0, 2, 3, 1), (4,), w, b),
            F.batch_norm(x, None, None, w, b, training=True),
        ),
        [IMAGE, (4,), (4,)],
    ),
}
QUICK = ("views", "arithmetic")


@pytest.mark.parametrize(
    "case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.slow) for c in RULES]
)
def test_rules_follow_eager(case):
    fn, shapes = RULES[case]
    report = assert_follows_eager(fn, *(randn(*shape) for shape in shapes))
    assert (report.regions, report.pytorch) == (1, [])


def test_channel_dropout_draws_eager_masks():
    report = assert_follows_eager(lambda x: F.dropout2d(x + x, 0.5, inplace=True).tanh(), randn(*IMAGE))
    assert (report.regions, left(report)) == (1, ["dropout_mask"])


# Threads


def test_the_smaller_number_of_threads_is_used():
    run, seen = compiled(nn.Tanh()), []
    sw.set_num_threads(3)
    for threads in (1, 2, 4):
        torch.set_num_threads(threads)
        run(torch.ones(3))
        seen.append((sw.get_num_threads(), torch.get_num_threads()))
    assert seen == [(1, 1), (2, 2), (3, 4)]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them")
def test_openmp_lets_go_of_its_threads_before_a_long_plan_and_finds_them_again():
    def threads():
        return set(os.listdir("/proc/self/task"))

    sw.set_num_threads(2)
    torch.set_num_threads(2)
    x = torch.ones(1 << 20)
    compiled(nn.ReLU())(x)  # A plan that has not been timed yet counts as long.
    without = threads()
    assert x.neg().sum() == -len(x)
    started = threads() - without
    assert started
    compiled(nn.Tanh())(x)
    deadline = time.monotonic() + 120  # A thread is listed for a moment after it has been joined.
    while started <= threads():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_input_that_out_overwrites_later_still_gives_its_gradient():
    def fn(x, w):
        z = (x + w).tanh()
        torch.mul(z.detach(), 2, out=w)
        return z

    x, w = torch.randn(4, 5, requires_grad=True), torch.randn(4, 5)
    assert_close(*(torch.autograd.grad(f(x, w.clone()).sum(), x) for f in (compiled(fn), fn)))
