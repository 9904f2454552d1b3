"""Seeded random programs of views and in-place edits, compiled and in eager PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch_support import compiled, fresh  # noqa: F401

pytestmark = pytest.mark.cpu

# Every tensor is 4 by 4, so any statement may follow any other.
FORMULAS = [
    *(
        "{a} * {b}",
        "{a} + {b}",
        "{a}.tanh()",
        "{a} - 1",
        "{a} @ {b} / 4",
        "{a}.logcumsumexp(0)",
        "{a}.clone()",
    ),
    *("{a}.flip(0)", "{a} + {b}[1]", "F.dropout({a}, 0.5)", "{a}.erfc()", "{a}.mean(0) * {b}"),
]
FORMULAS += "checkpoint(F.dropout, {a}, use_reentrant=False)", "Tripled.apply({a})"
VIEWS = [
    *("{a}.t()", "{a}[:]", "{a}.reshape(16).view(4, 4)", "{a}.contiguous()", "{a}.double()", "{a}.detach()"),
    *("F.dropout({a}, training=False)", "{a}[None].unbind()[0]", "{a}.data", "+{a}"),
]
VIEWS += ["checkpoint(F.dropout, {a}, 0.5, False, use_reentrant=False)"]
EDITS = [
    *("{a}.add_(1)", "{a}.mul_({b}.clone())", "F.relu({a}, inplace=True)", "{a}[1:].mul_(2)", "{a}[0] = 3"),
    *("{a} += {b} * 2", "{a}.copy_({b} + 1)", "{a}.data.mul_(0.5)", "{a}[:, 2].zero_()", "{a}.tanh_()"),
    "with torch.no_grad(): {a}.sub_(2)",
]


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 3

    @staticmethod
    def backward(context, dy):
        return dy * 3


def program(choices):
    names, lines = ["x", "y", "w"], ["def fn(x, y, w):"]
    for number in range(choices.randint(4, 9)):
        (forms,) = choices.choices([FORMULAS, VIEWS, EDITS], [4, 3, 3])
        line = choices.choice(forms).format(a=choices.choice(names[-4:]), b=choices.choice(names))
        if forms is not EDITS:
            names.append(f"v{number}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    return "\n    ".join([*lines, f"return {names[-1]}, {', '.join(choices.sample(names, 2))}"])


def observe(run, trains, overlaps):
    """All that a caller can see: values, edits to the inputs, shared memory, and every gradient."""
    torch.manual_seed(1)
    rows, w = (
        torch.randn(8, 4, dtype=torch.float64),
        torch.randn(4, 4, dtype=torch.float64, requires_grad=trains),
    )
    x, y = (rows[:4], rows[2:6]) if overlaps else (rows[:4].clone(), rows[4:].clone())
    results = run(x, y, w)
    tensors = [x, y, w, *results]
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    seen = {"values": [t.detach() for t in tensors], "sharing": [memory.index(m) for m in memory]}
    if tracked := [result for result in results if result.requires_grad]:
        loss = sum((result * torch.randn(4, 4)).sum() for result in tracked)
        seen["gradients"] = torch.autograd.grad(loss, [w, *tracked], materialize_grads=True)
    return seen


def valid_program(choices, trains):
    """Draws until eager mode accepts one, which it does not if it overwrites what a gradient needs."""
    while True:
        source, namespace = (
            program(choices),
            {"torch": torch, "F": F, "checkpoint": checkpoint, "Tripled": Tripled},
        )
        exec(source, namespace)
        try:
            return source, namespace["fn"], observe(namespace["fn"], trains, overlaps=False)
        except RuntimeError:
            continue


@pytest.mark.draws(16)
def test_a_random_program_follows_eager(draw):
    trains = draw % 4 > 0
    source, fn, want = valid_program(random.Random(draw), trains)
    print(source)
    run = compiled(fn)
    torch.testing.assert_close(observe(run, trains, overlaps=False), want)
    if not trains:
        torch.testing.assert_close(observe(run, trains, overlaps=True), observe(fn, trains, overlaps=True))
