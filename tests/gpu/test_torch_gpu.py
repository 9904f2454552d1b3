"""`torch.compile` of models on a GPU.

Over the shim, torch itself computes on the CPU, so every tensor passes for one on the first GPU.
"""

import copy
from collections import Counter

import pytest

import stridewise as sw

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch(torch_gpu, shim, monkeypatch):
    torch = torch_gpu.module
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if shim:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Or Dynamo would start CUDA.
        shim.machine.wait_for_all(0)
        monkeypatch.setattr(shim.machine, "is_prompt", True)
    return torch


@pytest.fixture
def place(shim):
    return "cpu" if shim else "cuda"


@pytest.fixture
def network(torch, place):
    nn = torch.nn
    layers = [nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 4, 3, groups=4)]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.25), nn.Linear(4, 3)]
    return nn.Sequential(*layers).to(place)


def compiled(torch, function):
    from stridewise.torch import backend

    return torch.compile(function, backend=backend)


def test_inference_runs_on_the_gpu_and_its_current_stream(torch, torch_gpu, network, place, shim):
    fast = compiled(torch, network.eval())
    with torch.no_grad(), torch_gpu.stream():
        x = torch.randn(2, 3, 6, 6, device=place)
        before = shim and shim.machine.counts["launches"]
        with sw.profile() as profile:
            y = fast(x)
        torch.testing.assert_close(y, network(x))
    assert "pytorch" not in {step.algorithm for step in profile.steps}
    assert any("conv" in step.name for step in profile.steps)
    assert not shim or shim.machine.counts["launches"] >= before + len(profile.steps)


def test_training_follows_eager_mode_and_never_waits(torch, network, place, shim):
    twin = copy.deepcopy(network)
    runs = [(run, torch.optim.SGD(run.parameters(), 0.1)) for run in (compiled(torch, network), twin)]
    for step in range(4):
        x = torch.randn(4, 3, 6, 6, device=place)
        if shim:
            shim.machine.counts = Counter()
        for run, optimizer in runs:
            torch.manual_seed(step)
            optimizer.zero_grad()
            run(x).square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(network.state_dict(), twin.state_dict())
    if shim:
        assert shim.machine.counts["graph launches"] >= 1
        assert shim.machine.counts["waits"] == 0


def test_the_residuals_addresses_move_as_one(torch, place, monkeypatch):
    """So the addresses that choose a graph repeat as soon as that of their block does."""
    from stridewise.backends.gpu.drivers import replay

    nn, keys = torch.nn, []
    network = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Conv2d(4, 4, 1), nn.SiLU()))).to(place)
    fast, x = compiled(torch, network), torch.randn(2, 4, 6, 6, device=place)
    monkeypatch.setattr(replay.Replay, "graph_for", lambda self, addresses, _: keys.append(list(addresses)))
    losses = [fast(x).square().sum() for _ in range(2)]  # Both are alive, so they cannot share an address.
    keys.clear()
    want = torch.autograd.grad(network(x).square().sum(), list(network.parameters()))
    for loss in losses:
        torch.testing.assert_close(torch.autograd.grad(loss, list(network.parameters())), want)
    shifts = Counter(after - before for before, after in zip(*keys) if after != before)
    assert max(shifts.values()) >= 5


def test_hooks_get_each_residual_as_a_tensor_of_its_own(torch, network, place):
    x, seen = torch.randn(4, 3, 6, 6, device=place), []
    fast, parameters = compiled(torch, network.eval()), list(network.parameters())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.dtype) or t.clone(), lambda t: t):
        y = fast(x).sum()
    torch.testing.assert_close(
        torch.autograd.grad(y, parameters), torch.autograd.grad(network(x).sum(), parameters)
    )
    assert torch.uint8 not in seen


def test_an_edit_through_data_does_not_reach_the_backward_pass(torch, place):
    x = torch.randn(5, device=place, requires_grad=True)
    want, fast = torch.autograd.grad(x.tanh().exp().sum(), x), compiled(torch, lambda x: x.tanh().exp().sum())
    y, other = fast(x), fast(x)
    x.data.mul_(2)
    torch.testing.assert_close(torch.autograd.grad(y, x), want)
    with pytest.raises(RuntimeError, match=r"modified .* through \.data"):
        torch.autograd.grad(other, x, create_graph=True)


def test_a_second_derivative(torch, place):
    x = torch.randn(5, device=place, requires_grad=True)

    def curvature(function):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    torch.testing.assert_close(
        curvature(compiled(torch, lambda x: x.tanh() * x)), curvature(lambda x: x.tanh() * x)
    )


def test_a_region_stays_on_one_device():
    """On the fake tensors that TorchDynamo traces with, which need no GPU."""
    import torch
    from torch._subclasses import FakeTensorMode

    from stridewise.torch._partition import partition
    from stridewise.torch._region import Region
    from stridewise.torch._rewrite import dropout_mask, loosen
    from stridewise.torch._support import Support

    def function(here, there, scalar):
        dropped = torch.nn.functional.dropout(torch.relu(there), 0.5)
        return torch.relu(here), torch.tanh(torch.exp(dropped)), torch.mul(there, scalar)

    graph, mode = torch.fx.symbolic_trace(function).graph, FakeTensorMode()
    inputs = iter([((3,), "cpu"), ((3,), "cuda:0"), ((), "cpu")])
    for node in list(graph.nodes)[:-1]:
        shape, device = next(inputs, ((3,), "cpu" if node.name == "relu_1" else "cuda:0"))
        meta = torch.empty(shape, device="meta")
        node.meta["example_value"] = mode.fake_tensor_converter.from_meta_and_device(
            mode, meta, torch.device(device)
        )
    loosen(graph)
    support = Support(graph)
    calls = [node.target for node in partition(graph, support, tune=False).nodes]
    regions = [
        [x.name for x in call.module.graph.nodes if x.op.startswith("call")]
        for call in calls
        if type(call) is Region
    ]
    assert regions == [["relu", "dropout"], ["relu_1"], ["exp", "tanh"]]
    (mask, mixed), reasons = support.reasons, list(support.reasons.values())
    assert (mask.target, mask.args[3].type, mask.args[-1]) == (dropout_mask, "cuda", False)
    assert (mixed.name, reasons[1]) == ("mul", "its tensors are on different devices")
