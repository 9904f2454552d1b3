"""Finds the fastest algorithm for a convolution by timing the candidates, once for each call and device."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter

import numpy as np

from ..ir.backend import Backend
from ..ir.memory import aligned_bytes
from ..ir.node import Argument, Constant, Host, Node, Spec, apply
from ..ir.symbolic import specialised
from ..passes.pipeline import make_plan
from ..primitives.contraction import Conv, ConvGradInput, ConvGradWeight, Convolution
from . import records

# A candidate's time is its best of these many runs. The first is cold, and a later one may be interrupted.
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 20
# Further rounds stop after this many seconds, which is about what compiling the candidates takes.
_BUDGET = 0.1
# A candidate is dropped once it takes this many times the leader's time, and this many seconds more.
# That is beyond what cold caches, fresh pages and sleeping threads add to a first run.
_HOPELESS_RATIO, _HOPELESS_SECONDS = 3, 2e-3

_OPERATIONS = {Conv: "conv", ConvGradInput: "conv_grad_input", ConvGradWeight: "conv_grad_weight"}

Trial = Callable[[], float | None]

_winners: dict[str, str] = {}


def choose(backend: Backend, tune: bool, node: Node, keep_order: bool) -> str:
    """The algorithm that a convolution names, or the fastest if it says so or `tune` overrules "auto"."""
    assert isinstance(node.primitive, Convolution)
    name = node.primitive.algorithm
    return fastest(node, backend, keep_order) if name == "fastest" or (tune and name == "auto") else name


def fastest(node: Node, backend: Backend, keep_order: bool) -> str:
    """The algorithm for a convolution or one of its gradients, whose inputs are already laid out."""
    candidates = [name for name in backend.algorithms(node) if name != "reference"]
    if len(candidates) == 1:
        return candidates[0]
    node = _specialised(node)
    call = _describe(node, backend, keep_order)
    key = json.dumps(call)
    if key not in _winners:
        winner = records.read(call, candidates)
        if winner is None:
            winner = records.settle(call, candidates, _race(_trials(node, backend, keep_order, candidates)))
        _winners.setdefault(key, winner)  # Threads that tune at once all take the first answer.
    return _winners[key]


def _specialised(node: Node) -> Node:
    """A winner holds for the sizes that it was timed at, and so then does the plan."""
    inputs = (x if x.is_constant else apply(Argument(0, specialised(x.spec))) for x in node.inputs)
    return apply(specialised(node.primitive), *inputs)


def _describe(node: Node, backend: Backend, keep_order: bool) -> records.Key:
    """This is part of the records' format: a change here needs a new version of it."""
    conv = node.primitive
    assert isinstance(conv, Convolution)
    return {
        "device": backend.identity(),
        "operation": _OPERATIONS[type(conv)],
        "windows": [[a.length, a.size, a.stride, a.dilation, a.before, a.after] for a in conv.windows],
        "groups": conv.groups,
        "inputs": [
            {"shape": [*x.shape], "dtype": x.dtype.name, "strides": [*x.strides], "constant": x.is_constant}
            for x in node.inputs
        ],
        "keep_order": keep_order,
    }


def _trials(node: Node, backend: Backend, keep_order: bool, candidates: list[str]) -> dict[str, Trial]:
    """For each candidate, a run of that node alone. It calls the back end itself, so no profile sees it."""
    conv, rng = node.primitive, np.random.default_rng(0)
    assert isinstance(conv, Convolution)
    inputs, arguments = list(node.inputs), list[Host]()
    for position, source in enumerate(node.inputs):
        if source.is_constant and source.reads_parameters:
            inputs[position] = apply(Constant(_filled(source.spec, rng.random(source.shape, np.float32))))
        elif not source.is_constant:  # A constant is packed while planning, as it will be in the real plan.
            inputs[position] = apply(Argument(len(arguments), source.spec))
            arguments.append(_filled(source.spec, rng.random(source.shape, np.float32)))

    wanted = Spec.dense(node.shape, node.dtype, node.order) if keep_order else None
    result_for = functools.cache(functools.partial(_filled, values=0))
    trials: dict[str, Trial] = {}
    untuned = functools.partial(choose, backend, False)
    for name in candidates:
        output = apply(replace(conv, algorithm=name), *inputs)
        plan, _ = make_plan([output], [wanted], len(arguments), backend, untuned)
        trials[name] = backend.trial(plan, (*arguments, *map(result_for, plan.results)))
    return trials


def _filled(spec: Spec, values: Host | float) -> Host:
    """A new array with just those strides, even negative ones. Being written, its pages are not fresh."""
    strides = [stride * spec.dtype.itemsize for stride in spec.strides]
    extents = [(length - 1) * stride for length, stride in zip(spec.shape, strides)]
    memory = aligned_bytes(sum(map(abs, extents)) + spec.dtype.itemsize)
    array: Host = np.ndarray(spec.shape, spec.dtype, memory, -sum(min(n, 0) for n in extents), strides)
    array[...] = values
    return array


def _race(trials: Mapping[str, Trial]) -> str:
    """Runs them in turn, so that a busy moment of the machine slows all alike. A tie goes to the first."""
    best, deadline = dict.fromkeys(trials, math.inf), perf_counter() + _BUDGET
    for done in range(1, _MOST_ROUNDS + 1):
        for name in best:
            start = perf_counter()
            by_device = trials[name]()
            best[name] = min(best[name], perf_counter() - start if by_device is None else by_device)
        limit = _HOPELESS_RATIO * min(best.values()) + _HOPELESS_SECONDS
        best = {name: seconds for name, seconds in best.items() if seconds <= limit}
        if len(best) == 1 or (done >= _FEWEST_ROUNDS and perf_counter() > deadline):
            break
    return min(best, key=best.__getitem__)
