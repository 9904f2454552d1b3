"""PyTorch's own samples of each operation, through the back end's rule for it."""

import functools
import random

import pytest
import torch
from torch.utils import _pytree as pytree
from torch_support import compiled, fresh  # noqa: F401

from stridewise.torch import _rules
from stridewise.torch._backend import watched

pytestmark = pytest.mark.cpu

# The rules that OpInfo knows by another name, or has no samples for.
RENAMED = {
    "truediv": "div",
    "getitem": "__getitem__",
    "concat": "cat",
    "clip": "clamp",
    "log_sigmoid": "logsigmoid",
    "mod": "remainder",
    "floordiv": "floor_divide",
    "moveaxis": "movedim",
    "linalg_vector_norm": "linalg.vector_norm",
    "_threshold": "threshold",
}
UNSAMPLED = {"detach", "fold", "dropout1d", "type_as", "lp_pool1d", "lp_pool2d", "lp_pool3d"}
UNSAMPLED |= {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
UNSAMPLED |= {"stft_parts", "stft_abs", "istft_parts", "affine_grid"}
NAMES = sorted(
    {
        RENAMED.get(name, name)
        for target in _rules._RULES
        if target not in _rules._IN_PLACE_OPERATORS and not isinstance(target, torch.dtype)
        for name in [getattr(target, "__name__", target).removesuffix("_").removesuffix("_with_indices")]
    }
    - UNSAMPLED
)


@functools.cache
def operations():
    """By name. Importing them takes seconds, and would forbid changes to `torch.backends` for good."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    table = {}
    for op in op_db:
        table.setdefault(op.name.removeprefix("nn.functional."), []).append(op)
    return table


def calls(name, dtype):
    """Each sample with each spelling: the function, the method, and their in-place form."""
    for op in operations()[name]:
        if dtype not in op.supported_dtypes("cpu"):
            continue
        # OpInfo wraps dropout in a function that seeds the generator.
        function = getattr(torch.nn.functional, name) if "dropout" in name else op.op
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for number, sample in enumerate(op.sample_inputs("cpu", dtype, requires_grad=has_gradient)):
            label = f"{op.full_name} {number}: {sample.summary()}"
            yield label, function, sample
            if name != "where" and op.method_variant and isinstance(sample.input, torch.Tensor):
                yield f"method {label}", as_method(name), sample
            if "dropout" not in name and op.inplace_variant and not sample.broadcasts_input:
                yield f"in-place {label}", on_a_clone(op.inplace_variant), sample


def as_method(name):
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def on_a_clone(function):
    return lambda x, *args, **kwargs: function(x.clone(), *args, **kwargs)


def outcome(run, leaves, nested):
    """The results, the gradients along a random direction, and the arguments afterwards."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in leaves]
    torch.manual_seed(1)
    results = run(*nested(leaves))
    tracked, wanted = [y for y in results if y.requires_grad], [x for x in leaves if x.requires_grad]
    gradients = ()
    if tracked:
        cotangents = [torch.randn(y.shape, dtype=y.dtype) for y in tracked]
        gradients = torch.autograd.grad(tracked, wanted, cotangents, materialize_grads=True)
    return results, [y.requires_grad for y in results], gradients, leaves


def check(label, function, sample):
    """Returns whether all of it ran in Stridewise."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def nested(tensors):
        """Outside `fn`, since Dynamo takes longer to trace this than the operation."""
        given = iter(tensors)
        return structure.unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves])

    def fn(x, args, kwargs):
        results = function(x, *args, **kwargs)
        # PyTorch takes a returned view itself, so a view's rule runs only if something reads it.
        results = results if isinstance(results, (tuple, list)) else [results]
        return [y * 2 if y.is_floating_point() else y for y in results]

    try:
        want = outcome(fn, tensors, nested)
    except (TypeError, RuntimeError):  # Not every sample suits the method, or the in-place form.
        assert label.startswith(("method", "in-place"))
        return False
    torch.compiler.reset()
    token = watched.set(graphs := [])
    try:
        got = outcome(compiled(fn), tensors, nested)
    finally:
        watched.reset(token)
    torch.testing.assert_close(got, want, equal_nan=True, msg=lambda message: f"{label}\n{message}")
    return bool(graphs) and all(node.name == "dropout_mask" for graph in graphs for node in graph.left)


def test_every_rule_has_samples():
    assert set(NAMES) <= operations().keys()
    assert not UNSAMPLED & operations().keys()


@pytest.mark.draws(20)
def test_a_random_sample_follows_eager(draw):
    choose = random.Random(draw).choice
    check(*choose(list(calls(choose(NAMES), torch.float64))))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_sample_follows_eager(name):
    ran_in_stridewise = [check(*call) for call in calls(name, torch.float64)]
    assert any(ran_in_stridewise)
