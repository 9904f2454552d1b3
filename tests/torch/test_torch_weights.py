"""Inference keeps its packed weights, and never uses a stale one."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_support import compiled, fresh  # noqa: F401

import stridewise as sw
from stridewise.runtime import parameters
from stridewise.runtime.checksum import checksums

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error:Stridewise leaves")]


class Network(nn.Module):
    """Its weights are packed, transformed for Winograd, folded, tied, and read in place."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.mix, self.tied = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1)
        self.tied.weight = self.mix.weight
        self.gain, self.head = nn.Parameter(torch.tensor(0.5)), nn.Linear(32, 5)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x):
        x = self.mix(self.norm(self.conv(x)).relu()).relu()
        return self.head((self.tied(x) * self.gain).mean((2, 3)))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(1, 32, 16, 16)


@pytest.fixture
def preparations(monkeypatch):
    """Grows by one whenever anything is computed from weights."""
    made, prepare = [], parameters._prepare
    monkeypatch.setattr(parameters, "_prepare", lambda *args: (made.append(1), prepare(*args)))
    return made


def settled(model, x, **options):
    """The compiled model, once it keeps its weights."""
    run = compiled(model, **options)
    run(x)
    run(x)
    return run


def step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.SGD(model.parameters(), 0.01).step()


def cancelling(model):
    bits = model.mix.weight.detach().numpy().view(np.int32).ravel()
    bits[:512:2] += 1 << 22
    bits[1:512:2] -= 1 << 22


def swap_filters(model):
    w = model.conv.weight.detach().numpy()
    w[[0, 1]] = w[[1, 0]]


def refill(model):
    values, storage = model.conv.weight * 2, model.conv.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    model.conv.weight.data.copy_(values)


def rebind(module, name, change):
    getattr(module, name).data = change(getattr(module, name).data)


EDITS = {
    "optimiser": step,
    "load_state_dict": lambda m: m.load_state_dict(Network().state_dict()),
    "assign": lambda m: m.load_state_dict(Network().state_dict(), assign=True),
    "in place": lambda m: m.conv.weight.mul_(2),
    "data": lambda m: m.conv.weight.data[3].neg_(),
    "swap": swap_filters,
    "cancelling": cancelling,
    "rebind the largest": lambda m: rebind(m.conv, "weight", lambda w: w * 2),
    "rebind a bias": lambda m: rebind(m.head, "bias", lambda b: b + 1),
    "refill": refill,
    "new parameter": lambda m: setattr(m.norm, "weight", nn.Parameter(torch.rand(32))),
    "statistics": lambda m: (m.norm.train()(torch.randn(4, 32, 2, 2) * 3), m.eval()),
    "tied": lambda m: m.tied.weight.data.add_(0.1),
    "scalar": lambda m: m.gain.data.fill_(2),
    "read in place": lambda m: m.head.weight.data.neg_(),
}


def test_every_kind_of_edit_is_seen_by_the_next_call_and_plans_nothing(x, preparations):
    model = Network()
    run = settled(model, x)
    for name, edit in EDITS.items():
        before = run(x)
        edit(model)
        with sw.profile() as profile:
            first, second = run(x), run(x)
        preparations.clear()
        assert_close(first, model(x), msg=name)
        assert not torch.allclose(first, before), name
        assert all(torch.equal(first, later) for later in (second, run(x))), name
        assert not preparations, name
        if name != "assign":  # That unties the weights, so Dynamo compiles again.
            assert not profile.plans, name
        model.tied.weight = model.mix.weight
        run(x), run(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.transpose(0, 1),
        lambda w: w.contiguous(memory_format=torch.channels_last),
        lambda w: w.repeat(1, 2, 1, 1)[:, ::2],
        lambda w: w[:1].expand_as(w),
        lambda w: w[:, :, 1:],
    ],
)
def test_a_weight_may_be_rebound_to_another_layout(change, x):
    model = Network()
    run = settled(model, x)
    rebind(model.conv, "weight", change)
    for _ in range(3):
        assert_close(run(x), model(x))
        model.conv.weight.data[0].mul_(1.5)


@pytest.mark.parametrize("setting", ["float16", "float64", "autocast", "max-autotune"])
def test_edits_are_seen_in_other_types_and_modes(setting, x):
    dtype = getattr(torch, setting) if setting.startswith("float") else torch.float32
    model, x = Network().to(dtype), x.to(dtype)
    tolerance = {"float16": 2e-3, "autocast": 2e-2}.get(setting, 1e-5)
    with torch.autocast("cpu", enabled=setting == "autocast", cache_enabled=False):
        run = settled(model, x, mode=setting if setting == "max-autotune" else "default")
        before = run(x)
        model.mix.weight.data.mul_(-3)
        assert_close(run(x), model(x), rtol=0, atol=tolerance)
        assert (run(x) - before).abs().max() > 2 * tolerance


def test_a_buffer_that_the_model_updates_does_not_make_it_pack_again(x, preparations):
    class Smoothed(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x) * self.level.exp()
            self.level.add_(0.1)
            return y

    model = Smoothed(32, 8, 1)
    model.register_buffer("level", torch.zeros(8, 1, 1))
    twin = copy.deepcopy(model)
    run = settled(model, x)
    twin(x), twin(x)
    preparations.clear()
    assert_close([run(x), run(x)], [twin(x), twin(x)])
    assert not preparations


def test_a_freed_weight_raises(x):
    model = Network()
    run = settled(model, x)
    model.mix.weight.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory"):
        run(x)


def test_an_extreme_scale_is_not_folded_and_leaves_no_trace(x, preparations):
    model = nn.Sequential(nn.Conv2d(32, 8, 1, bias=False), nn.BatchNorm2d(8)).eval()
    run = settled(model, x)
    usual, weights = run(x), copy.deepcopy(model.state_dict())
    model[0].weight.mul_(1e-15)
    model[1].weight.fill_(1e-30)  # Their product would be flushed to zero.
    for _ in range(3):
        preparations.clear()
        assert_close(run(x * 1e30) * 1e15, model(x * 1e30) * 1e15)
    assert not preparations
    model.load_state_dict(weights)
    assert torch.equal(run(x), usual)


def test_models_of_one_class_each_keep_their_own_until_they_go(x, preparations):
    def kept():
        gc.collect()
        return [weakref.ref(found) for found in gc.get_objects() if type(found) is parameters._Prepared]

    earlier = kept()
    models = [Network(), Network()]
    runs = [settled(model, x) for model in models]
    preparations.clear()
    assert_close([run(x) for run in runs], [model(x) for model in models])
    assert not preparations
    for _ in range(3):
        rebind(models[0].conv, "weight", torch.clone)
        runs[0](x)
    ours = [found for found in kept() if found not in earlier]
    assert len(ours) == 4  # For each, its constants and the test of its scales.
    del models, runs
    gc.collect()
    assert not any(found() for found in ours)


def test_sizes_share_what_is_kept(preparations):
    model = nn.Sequential(nn.Conv2d(32, 8, 1), nn.BatchNorm2d(8)).eval()
    run = settled(model, torch.randn(2, 32, 5, 7), dynamic=True)
    preparations.clear()
    for side in (6, 9, 40):
        assert_close(run(x := torch.randn(3, 32, side, 8)), model(x))
    assert not preparations
    model[0].weight.data.neg_()
    assert_close(run(x), model(x))


def test_threads_with_models_that_share_their_largest_weight_get_their_own_results(x):
    models = [Network() for _ in range(3)]
    for model in models:
        model.conv = models[0].conv
    runs = [compiled(model) for model in models]
    expected = [run(x) for run in runs]

    @torch.no_grad()
    def agrees(number):
        return all(torch.equal(runs[number](x), expected[number]) for _ in range(40))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(agrees, [0, 1, 2, 0]))


def test_values_that_another_thread_is_reading_are_not_overwritten(x, monkeypatch):
    model = Network()
    run = settled(model, x)
    expected, bound = run(x), parameters._bound

    @torch.no_grad()
    def edit_and_call():
        model.conv.weight.data.neg_()
        seen.append((run(x), model(x)))

    def interrupted(*args):
        monkeypatch.undo()
        (thread := threading.Thread(target=edit_and_call)).start()
        thread.join()
        model.conv.weight.data.neg_()
        return bound(*args)

    seen = []
    monkeypatch.setattr(parameters, "_bound", interrupted)
    assert torch.equal(run(x), expected)
    assert_close(*seen[0])


@pytest.mark.parametrize("calls_before", [0, 1])
def test_an_edit_that_is_undone_while_weights_are_packed_is_not_kept(calls_before, x, monkeypatch):
    model, prepare = Network(), parameters._prepare
    run = settled(model, x)
    model.conv.weight.mul_(2)
    for _ in range(calls_before):
        run(x)

    def with_an_edit(*args):
        model.conv.weight.data.neg_()
        prepare(*args)
        model.conv.weight.data.neg_()

    with monkeypatch.context() as patch:
        patch.setattr(parameters, "_prepare", with_an_edit)
        run(x)
    assert_close(run(x), model(x))


@pytest.mark.parametrize("size", [1, 7, 8, 255, 256, 777, 32768, 32769, 70_003])
def test_the_checksum_covers_just_the_arrays_bytes(size, rng):
    memory = rng.integers(0, 256, size + 2, np.uint8)
    checksum = checksums([memory[:0], memory[1:-1]])
    before, edges = checksum(), [size // 256 * 64 * n + d for n in range(5) for d in (0, 1, 8192, 8193)]
    places = {
        *range(min(size, 300)),
        *range(max(0, size - 300), size + 2),
        *edges,
        *rng.integers(0, size, 200),
    }
    for place in (place for place in places if place < size + 2):
        memory[place] ^= 0x80
        assert (checksum() != before) == (0 < place <= size), place
        memory[place] ^= 0x80
