"""Recurrent layers. One kernel holds tiles for any number of rows, so it serves every batch."""

from __future__ import annotations

from ....ir.dtypes import DType
from ....ir.layout import ceil_div, round_up
from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....primitives.recurrence import Recurrence
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.recurrence import Sequences, by_stage
from ...shared.steps import standing_for
from ...shared.summation import MOST_TERMS
from .. import isa
from ..algorithm import CpuAlgorithm, lanes_for, tensor
from ..gemm.kernel import RegisterTile
from ..gemm.schedule import pack
from ..gemm.tiling import SUMS_IN_FLIGHT, odd_lines
from ..launch import Launch
from ..pad.schedule import padded
from .kernel import RecurrenceArguments, RecurrenceSchedule, Tile, recurrence

# Four rows use each weight as fast as L2 delivers it: on Zen 4 they reach 90% of the GEMM's rate.
_TASK_ROWS = 4


class Recurring(CpuAlgorithm):
    """Its inputs are the primitive's, but r is one for each stage: (direction, panel, depth, column)."""

    primitive: Recurrence

    @property
    def name(self) -> str:
        return "recurrence"

    def launch(self, step: Step, prologue: Expression) -> Launch:
        cell, (steps, batch, directions, hidden) = self.primitive.cell, step.shape
        weights, dtype = step.weights[: len(cell.stages)], step.weights[0].dtype
        panel = _panel(dtype)
        # Fewer rows take more panels at once, to keep as many sums in flight.
        tiles = tuple(
            Tile(rows, ceil_div(SUMS_IN_FLIGHT, rows * panel.vectors)) for rows in (1, 2, panel.rows)
        )
        value_pitch, panels = round_up(hidden, panel.lanes), tuple(r.shape[1] for r in weights)
        # The last gate's last vector may reach past the products.
        row = (cell.states + cell.carried) * value_pitch + max(panels) * panel.columns + panel.lanes
        pitch, blocks = odd_lines(row, dtype.itemsize), ceil_div(batch, panel.rows)
        arguments = RecurrenceArguments(
            Sequences.of(self.primitive, step, prologue, tensor),
            tuple(Tensor(r, (*r.strides[:2], Fixed(panel.columns), Fixed(1))) for r in weights),
            panels=panels,
            batch=batch,
            blocks=blocks,
            hidden=hidden,
            pitch=pitch,
            value_pitch=value_pitch,
        )
        schedule = RecurrenceSchedule(cell, panel.lanes, panel.vectors, tiles, hidden > MOST_TERMS)
        scratch = panel.rows * pitch * dtype.itemsize
        tasks, reread = directions * blocks, steps * blocks * sum(r.nbytes for r in weights)
        return Launch(
            recurrence, schedule, arguments, tasks, scratch, flushes_denormals=True, reread_bytes=reread
        )


def _panel(dtype: DType) -> RegisterTile:
    """Its sums take half the registers: 4 rows of 2 vectors on AVX2, and of 4 on AVX-512 and NEON."""
    return RegisterTile(_TASK_ROWS, 4 if isa.current().registers >= 32 else 2, lanes_for(dtype))


def lower(node: Node, primitive: Recurrence) -> Node:
    (x, r, *others), panel = node.inputs, _panel(node.dtype)
    widest = SUMS_IN_FLIGHT * panel.lanes  # A single row's tile, which every other divides.
    weights = (pack(padded(w, {1: (0, -w.shape[1] % widest)}), 1, panel) for w in by_stage(primitive, r))
    return apply(Recurring(*standing_for(node), primitive), x, *weights, *others)
