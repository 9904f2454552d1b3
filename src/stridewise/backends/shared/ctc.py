"""CTC's forward and backward variables, for every back end. `primitives/ctc.py` has the terms.

A *team* fills one sequence's trellis, row by row and a block of pairs at a time. It is a vector's lanes on a
CPU, and a work-group on a GPU. Each member reads back only what it wrote itself, and gets one value a step
from its neighbour.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...ir.layout import Range, Strides
from ...ir.node import Node, apply
from ...ir.plan import Expression, MemRef, Step
from ...lang.builder import Builder, Int, Value, Variable, select
from ...lang.functions import exp, log1p
from ...lang.program import Type
from ...lang.vectors import at_least, at_most, lane_numbers
from ...primitives.ctc import BLANK, LABEL, Ctc, Trellis
from ...primitives.elementwise import cast
from ...primitives.views import cut, reshape
from .access import Tensor


def lower_likelihood(node: Node, ctc: Ctc, lower_one: Callable[[Node], Node]) -> Node:
    trellis = lower_one(apply(Trellis(True, ctc.wide), *node.inputs))
    first = cut(trellis, {0: Range(1), 2: Range(BLANK, BLANK + 1), 3: Range(1)})
    return cast(reshape(first, node.shape), node.dtype)


class TrellisArguments(NamedTuple):
    y: Tensor
    emissions: Tensor
    skips: Tensor
    input_lengths: Tensor
    target_lengths: Tensor
    steps: Int
    pairs: Int

    @staticmethod
    def of(step: Step, prologue: Expression, tensor: Callable[[MemRef, Strides], Tensor]) -> TrellisArguments:
        arrays = *step.epilogue.results, *prologue.operands, *step.weights
        y, emissions, skips, input_lengths, target_lengths = (tensor(x, x.strides) for x in arrays)
        steps, _, pairs = prologue.operands[0].shape
        return TrellisArguments(y, emissions, skips, input_lengths, target_lengths, steps, pairs)


class Team(NamedTuple):
    width: int  # The pairs in a block.
    lanes: int  # Those of them that this thread takes,
    offset: Int  # and the first of these.
    # Gives each member the value of the one before it, in the direction of the walk. The variable carries a
    # value from one block to the next.
    pass_on: Callable[[Value, Variable], Value]


def fill_trellis(k: Builder, team: Team, is_backward: bool, a: TrellisArguments, sequence: Value) -> None:
    def length_in(lengths: Tensor, most: Int) -> Value:
        return at_most(at_least(lengths.moved(sequence).load().cast(k.index.element), 0), most)

    steps, labels = length_in(a.input_lengths, a.steps), length_in(a.target_lengths, a.pairs - 1)
    wide, narrow = Type(a.y.data.storage, team.lanes), a.emissions.data.storage
    never, used = k.convert(-math.inf, wide), (labels // team.width + 1) * team.width

    def store(row: Int, pair: Value, label: Value, blank: Value) -> None:
        with k.when(pair < a.pairs):
            a.y.moved(row, sequence, LABEL, pair).store(label)
            a.y.moved(row, sequence, BLANK, pair).store(blank)

    def clear(row: Value, first: Int) -> None:
        with k.loop(first + team.offset, a.pairs, team.width) as pair:
            store(row, pair, never, never)

    def emitted(row: Value, t: Value, pair: Value, state: int) -> Value:
        total = k.variable(never)
        with k.when(pair < a.pairs):
            emissions = a.emissions.at(t, sequence)
            emission = emissions.moved(pair).load(team.lanes) if state == LABEL else emissions.load()
            total.value = a.y.moved(row, sequence, state, pair).load(team.lanes) + emission.cast(wide.element)
        return total.value

    def add(x: Value, y: Value) -> Value:
        """log(exp(x) + exp(y)). Only the larger of the two needs the wide type."""
        gap = select(x == y, 0.0, x - y).cast(narrow)
        return select(x < y, y, x) + log1p(exp(-abs(gap))).cast(wide.element)

    with k.loop(team.offset, a.pairs, team.width) as pair:
        numbers = lane_numbers(k, team.lanes) + pair.cast("int32")
        starts = [labels.cast("int32")] * 2 if is_backward else [1, 0]
        store(steps if is_backward else 0, pair, *(select(numbers == start, 0.0, never) for start in starts))
    with k.loop(steps) as done:
        t = steps - 1 - done if is_backward else done
        source, target = (t + 1, t) if is_backward else (t, t + 1)
        carried = k.variable(never)
        with k.loop(0, used, team.width) as block:
            pair = (used - team.width - block if is_backward else block) + team.offset
            label, blank = (emitted(source, t, pair, state) for state in (LABEL, BLANK))
            may_skip = a.skips.moved(sequence, at_most(pair, a.pairs - team.lanes)).load(team.lanes)
            to_blank = add(blank, team.pass_on(label, carried) if is_backward else label)
            to_label = select(may_skip, to_blank, blank)
            to_label = add(label, to_label if is_backward else team.pass_on(to_label, carried))
            store(target, pair, to_label, to_blank)
        clear(target, used)
    with k.loop(steps + 1, a.steps + 1) as row:
        clear(row, 0)
