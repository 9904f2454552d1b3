"""Plans that keep what follows from their *parameters*: arguments, such as weights, that seldom change.

The passes take a parameter for a constant whose values they cannot see. So they choose as they do for a
loaded model, and leave constant nodes such as packed weights. A second plan, the *preparation*, computes
those. Its results are kept with a checksum of the parameters that it read, and every call compares that.
A parameter that the main plan reads in place, such as a bias, needs no checksum.

The plans do not depend on any values, so an edit plans nothing, and a call's bits are the same whether or
not it had to prepare. A plan may assume something of the values, which is then checked in the same way.
"""

from __future__ import annotations

import ctypes
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..backends import forks
from ..ir.layout import round_up
from ..ir.memory import CACHE_LINE, address_of, aligned_bytes
from ..ir.node import Argument, Host, Node, Parameter, Spec, apply, substitute, walk
from . import profiling
from .checksum import checksums
from .program import NativeProgram, native_program, result_spec
from .size_classes import PlanCache


class Preparation:
    """Computes some constant nodes. `sources` has the positions of the parameters that they follow from."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.sources: list[int] = []
        variables: dict[Node, Node] = {}
        for node in walk(nodes, lambda node: not node.reads_parameters):
            if isinstance(node.primitive, Parameter):
                variables[node] = apply(Argument(len(self.sources), node.spec))
                self.sources.append(node.primitive.position)
            elif node.reads_parameters:
                variables[node] = apply(node.primitive, *(variables.get(x, x) for x in node.inputs))
        outputs, specs = [variables[node] for node in nodes], [node.spec for node in nodes]
        self.nodes = nodes
        self.program = native_program(outputs, specs, len(self.sources), time.perf_counter())

    def allocate(self) -> dict[Node, Host]:
        """In one block, which the system can back with huge pages."""
        starts = [0, *itertools.accumulate(round_up(node.nbytes, CACHE_LINE) for node in self.nodes)]
        block = aligned_bytes(starts[-1])
        return {x: self.program.view(i, block, at) for i, (x, at) in enumerate(zip(self.nodes, starts))}


# Most classes of sizes pack their weights alike.
_preparations: weakref.WeakValueDictionary[frozenset[Node], Preparation] = weakref.WeakValueDictionary()


def _preparation(nodes: tuple[Node, ...]) -> Preparation:
    if (preparation := _preparations.get(frozenset(nodes))) is None:
        preparation = _preparations[frozenset(nodes)] = Preparation(nodes)
    return preparation


class ParameterPlan(NamedTuple):
    """Plain data, which holds symbols if its program does.

    It serves only those parameters for which the `assumption`, if it has one, gives nothing but true.
    """

    program: NativeProgram
    preparation: Preparation
    assumption: Preparation | None

    @staticmethod
    def of(
        outputs: Sequence[Node], specs: Sequence[Spec], positions: Sequence[int], tune: bool, assumes: bool
    ) -> ParameterPlan:
        """The arguments at those positions become the parameters, and the others close up.

        If it `assumes` that no scale is extreme, scales such as a batch norm's are folded into weights.
        """
        with forks.postponed:  # A process that finds its plans stored never imports the passes.
            from ..passes.parameters import fold_scales, read_in_place

        others = sorted(set(range(len(specs))).difference(positions))
        leaves = {
            apply(Argument(old, specs[old])): apply(kind(new, specs[old]))
            for kind, olds in ((Argument, others), (Parameter, positions))
            for new, old in enumerate(olds)
        }
        results, started = list(map(result_spec, outputs)), time.perf_counter()
        outputs = substitute(outputs, leaves, lambda primitive, inputs: apply(primitive, *inputs))
        outputs = read_in_place(outputs)
        outputs, assumption = fold_scales(outputs) if assumes else (outputs, None)
        program = native_program(outputs, results, len(others), started, tune)
        nodes = tuple(x for x in program.constants if type(x) is Node and x.reads_parameters and x.inputs)
        test = _preparation((assumption,)) if assumption else None
        return ParameterPlan(program, _preparation(nodes), test)


class _Prepared:
    """A preparation's results. A call joins `users` before it looks at `checksum`, so no lock is needed."""

    def __init__(self, preparation: Preparation) -> None:
        self.values = preparation.allocate()
        self.users: list[None] = []
        self.checksum: bytes | None = None  # Of the very bytes that the values were made from.
        self.last_seen: bytes | None = None
        self.programs = PlanCache[tuple[Parameters, NativeProgram]]()  # With the addresses filled in.

    def claim(self) -> bool:
        """Whether the caller may overwrite the values.

        The first test rules out a call that may yet set the checksum, and the second one that has read it.
        """
        if len(self.users) > 1:
            return False
        self.checksum = None
        return len(self.users) == 1


class _Few(PlanCache[_Prepared]):
    # Each takes about as much memory as the weights. The sizes that a classifier meets rarely need more.
    CAPACITY = 3


class Parameters:
    """Where a model's parameters lie. They have no gaps, and whoever runs a plan keeps them alive."""

    def __init__(self, arrays: Sequence[Host]) -> None:
        self.arrays, self.addresses = list(map(_unowned, arrays)), list(map(address_of, arrays))
        self._checksums = PlanCache[tuple[Callable[[], bytes], list[profiling.StepSummary]]]()

    def checksum(self, preparation: Preparation) -> bytes:
        if (found := self._checksums.get(preparation)) is None:
            sources = [self.arrays[position] for position in preparation.sources]
            step = profiling.StepSummary("check weights", (), "checksum", 0, sum(x.nbytes for x in sources))
            found = self._checksums.keep(preparation, (checksums(sources), [step]))
        started, checksum = time.perf_counter(), found[0]()
        if profiling.active and preparation.sources:
            profiling.recorder(found[1])(0, started, time.perf_counter())
        return checksum


def _unowned(array: Host) -> Host:
    """A view that does not keep the memory alive."""
    memory = (ctypes.c_char * array.nbytes).from_address(address_of(array))
    return np.ndarray(array.shape, array.dtype, memory, 0, array.strides)  # type: ignore[arg-type]


class Kept:
    """What is kept for one model. Any number of threads may use it at once, with any parameters."""

    def __init__(self) -> None:
        self._constants, self._assumptions = _Few(), _Few()

    def run(
        self, plan: ParameterPlan, parameters: Parameters, arguments: Sequence[Host], results: Sequence[Host]
    ) -> bool:
        """False if the plan does not serve these parameters, and so has not run."""
        program, preparation, assumption = plan
        known = self._constants.get(preparation)
        # Constants are kept only for parameters that met the assumption, so most calls need not ask again.
        checksum = parameters.checksum(preparation) if known else None
        if (
            assumption
            and not (known and known.checksum == checksum)
            and not self._holds(assumption, parameters)
        ):
            self._constants.pop(preparation, None)
            return False
        with _up_to_date(self._constants, preparation, parameters, checksum) as prepared:
            _bound(program, parameters, prepared).run(arguments, results)
        return True

    def _holds(self, assumption: Preparation, parameters: Parameters) -> bool:
        with _up_to_date(self._assumptions, assumption, parameters, None) as prepared:
            return all(bools.all() for bools in prepared.values.values())


@contextmanager
def _up_to_date(
    kept: _Few, preparation: Preparation, parameters: Parameters, checksum: bytes | None
) -> Iterator[_Prepared]:
    """The preparation's results for what the parameters hold now. Nobody changes them during the block.

    The caller may have taken the checksum already.
    """
    checksum = parameters.checksum(preparation) if checksum is None else checksum
    prepared = kept.get(preparation) or _Prepared(preparation)
    prepared.users.append(None)
    try:
        if prepared.checksum != checksum:
            is_steady = prepared.last_seen == checksum
            if not prepared.claim():
                shared, prepared = prepared, _Prepared(preparation)
                prepared.users.append(shared.users.pop())
            prepared.last_seen = checksum
            _prepare(preparation, parameters, prepared, is_steady)
            kept.pop(preparation, None)
            kept.keep(preparation, prepared)
        yield prepared
    finally:
        prepared.users.pop()


def _prepare(preparation: Preparation, parameters: Parameters, prepared: _Prepared, is_steady: bool) -> None:
    """Values that are to be kept are made from a copy, whose own checksum is then compared.

    Another thread could edit a weight and put it back meanwhile, which no checksum of the weight would show.
    The copy is made only once two calls in a row have seen the same weights.
    """
    sources = [parameters.arrays[position] for position in preparation.sources]
    if is_steady:
        sources = [array.copy(order="K") for array in sources]
    preparation.program.run(sources, list(prepared.values.values()))
    if is_steady and checksums(sources)() == prepared.last_seen:
        prepared.checksum = prepared.last_seen


def _bound(program: NativeProgram, parameters: Parameters, prepared: _Prepared) -> NativeProgram:
    """The program with arrays in place of the constants that read parameters."""
    known, bound = prepared.programs.get(program, (None, program))
    if known is not parameters:
        constants = tuple(_value(x, parameters, prepared.values) for x in program.constants)
        bound = replace(program, constants=constants)
        prepared.programs.keep(program, (parameters, bound))
    return bound


def _value(constant: Node | Host, parameters: Parameters, values: Mapping[Node, Host]) -> Node | Host:
    if not isinstance(constant, Node):
        return constant
    if isinstance(constant.primitive, Parameter):
        return parameters.arrays[constant.primitive.position]
    return values.get(constant, constant)
