"""Runs a function under `torch.compile` beside eager PyTorch."""

import pytest
import torch

import stridewise as sw


@pytest.fixture(autouse=True)
def fresh():
    """The back end follows PyTorch's number of threads, and Dynamo compiles one function only so often."""
    threads = sw.get_num_threads(), torch.get_num_threads()
    torch.manual_seed(0)
    yield
    sw.set_num_threads(threads[0])
    torch.set_num_threads(threads[1])
    torch.compiler.reset()


def compiled(module, **options):
    return torch.compile(module, backend="stridewise", **options)


def assert_same_story(story, fn, **options):
    """`story(run)` makes its own tensors, calls `run`, and returns what it saw."""
    outcomes = []
    for run in (fn, compiled(fn, **options)):
        torch.manual_seed(1)
        outcomes.append(story(run))
    torch.testing.assert_close(outcomes[1], outcomes[0])
    return outcomes[1]
