"""Spectra, CTC, affine grids and the shrinks under `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from torch_support import assert_same_story, compiled, fresh  # noqa: F401

import stridewise as sw
from stridewise.torch._backend import watched
from stridewise.torch._examples import operation_name

pytestmark = pytest.mark.cpu

WINDOW = torch.hann_window(16, dtype=torch.float64)


def spectrum(x):
    return torch.stft(x, 16, window=WINDOW, return_complex=True)


def left_to_pytorch(function, *shape):
    def story(run):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        y = run(x)
        return y, torch.autograd.grad(y, x, torch.randn(y.shape, dtype=y.dtype))

    token = watched.set(graphs := [])
    try:
        assert_same_story(story, function, fullgraph=True)
    finally:
        watched.reset(token)
    (graph,) = graphs
    return [operation_name(node) for node in graph.left]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (
            lambda x: torch.istft(
                torch.view_as_complex(torch.view_as_real(spectrum(x)).tanh()), 16, 4, 16, WINDOW
            ),
            (2, 50),
        ),
        (lambda x: spectrum(F.pad(x, (30, 0))).abs().pow(2), (50,)),
        (lambda x: F.affine_grid(x, [2, 3, 4, 5], align_corners=False), (2, 2, 3)),
        (lambda x: F.rrelu(F.threshold(F.tanhshrink(F.softshrink(F.hardshrink(x), 0.2)), -0.1, -2.0)), (40,)),
    ],
)
def test_it_runs_in_stridewise_and_follows_eager(function, shape):
    assert left_to_pytorch(function, *shape) == []


def test_a_spectrum_that_is_also_used_as_complex_stays_in_pytorch():
    def function(x):
        y = spectrum(x)
        return y.abs() + y.angle().cos()

    assert "stft" in left_to_pytorch(function, 2, 50)


def test_our_ctc_loss_serves_in_a_compiled_function():
    """TorchDynamo ends its graph at PyTorch's own, so no rule can take that."""
    x = torch.randn(7, 2, 4, requires_grad=True)
    others = list(map(torch.tensor, ([1, 1, 2, 3, 2], [7, 5], [3, 2])))
    ours = compiled(lambda x: sw.ctc_loss(x.log_softmax(2), *others))
    losses = ours(x), F.ctc_loss(x.log_softmax(2), *others)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, x)) for loss in losses))
