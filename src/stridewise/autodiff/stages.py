"""A compiled function on tracked tensors, as a chain of nodes of another library's autograd.

In `h = x * x; return h, h * 3`, a hook on `h` must see the gradient that comes through the second result. One
node cannot show that, so `h` is the result of a first *stage* and an argument of the second. Most functions
are one stage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..interop.tracked import Tensors
from ..ir.node import Argument, Host, Node, Spec, apply, substitute, walk_variables
from ..primitives.views import View
from ..runtime.program import result_spec
from .forward_backward import ForwardBackward, Planner, depending_on, rebuild


class Stages(NamedTuple):
    stages: list[ForwardBackward]
    places: list[int]  # Each output's position among the results of all stages.

    @staticmethod
    def of(outputs: Sequence[Node], arrays: Sequence[Spec], wanted: Sequence[int], plan: Planner) -> Stages:
        """Takes what `ForwardBackward.of` takes."""
        stages, places, arguments = list[ForwardBackward](), [0] * len(outputs), list(arrays)
        variables = [apply(Argument(position, arrays[position])) for position in wanted]
        active, wanted = depending_on(tuple(outputs), variables), list(wanted)
        stage_of, carried = _schedule(outputs, active.intersection(outputs).difference(variables))
        known: dict[Node, Node] = {}
        for stage in range(max(stage_of.values(), default=0) + 1):
            own = [i for i, node in enumerate(outputs) if stage_of.get(node, 0) == stage]
            for place, i in enumerate(own, len(arguments) - len(arrays)):
                places[i] = place
            nodes = [outputs[i] for i in own]
            nodes += [node for node in carried[stage] if node not in nodes]
            specs = list(map(result_spec, nodes))
            rebuilt = substitute(nodes, known, rebuild) if known else nodes
            stages.append(ForwardBackward.of(rebuilt, arguments, tuple(wanted), plan, specs))
            for node, spec, has_gradient in zip(nodes, specs, stages[-1].has_gradient):
                if node in carried[stage]:
                    known.setdefault(node, apply(Argument(len(arguments), spec)))
                    wanted += [len(arguments)] if has_gradient else []
                arguments.append(spec)
        return Stages(stages, places)

    def run(self, tensors: Tensors, arrays: Sequence[Host]) -> list[Any]:
        arrays, results = list(arrays), tensors.run(self.stages[0], arrays)
        count = len(arrays)
        for plans in self.stages[1:]:
            for result in results[len(arrays) - count :]:
                arrays.append(tensors.add(len(arrays), result))
            results += tensors.run(plans, arrays)
        return [results[place] for place in self.places]

    def explain(self) -> str:
        return "\n\n".join(plans.explain() for plans in self.stages)


def _schedule(
    outputs: Sequence[Node], tracked: set[Node]
) -> tuple[dict[Node, int], dict[int, dict[Node, None]]]:
    """Each node's stage, and for each stage the nodes that later ones read.

    A node comes in the stage after the last of the `tracked` outputs that it needs.
    """
    stage_of: dict[Node, int] = {}
    carried: dict[int, dict[Node, None]] = defaultdict(dict)
    for node in walk_variables(outputs):
        sources = [source for source in node.inputs if source in stage_of]
        stage_of[node] = max((stage_of[source] + (source in tracked) for source in sources), default=0)
        for source in sources:
            if stage_of[source] < stage_of[node]:
                while isinstance(source.primitive, View) and source not in tracked:  # A view is taken again.
                    source = source.inputs[0]
                if source.inputs and not source.is_constant:
                    carried[stage_of[source]][source] = None
    return stage_of, carried
