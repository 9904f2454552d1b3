"""The sweep as a picture: a row for each family, and in it a mark for each call."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.shares import LEAST_RATIO, Outcome

# For each layout: its marks, and how far below the middle of a row they lie.
MARKS = {
    "first": ({"marker": "o", "color": "#0072b2"}, -0.2),
    "last": ({"marker": "D", "color": "#e69f00"}, 0.2),
}
RATIOS = [0.5, 1, 2, 4, 8, 16, 32]  # PyTorch falls back to slow code for some calls, far beyond these.
WIDEST_SHARE = 1.25  # Winograd and FFT do less than the plain formula, so shares have no upper bound.


def plot(outcomes: Sequence[Outcome], path: Path, caption: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator, PercentFormatter

    families, rng = list(dict.fromkeys(outcome.family for outcome in outcomes)), np.random.default_rng(0)
    figure = Figure(figsize=(10, 1.6 + 0.42 * len(families)), layout="constrained")
    ratios, shares = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for layout, (mark, below) in MARKS.items():
        shown = [outcome for outcome in outcomes if outcome.layout == layout]
        rows = [families.index(outcome.family) + below + rng.uniform(-0.13, 0.13) for outcome in shown]
        style = {"s": 14, "alpha": 0.7, "linewidths": 0, "clip_on": False, "zorder": 3, **mark}
        ratios.scatter([min(o.ratio, RATIOS[-1]) for o in shown], rows, label=f"channels-{layout}", **style)
        shares.scatter([min(o.share, WIDEST_SHARE) for o in shown], rows, **style)

    ratios.axvline(LEAST_RATIO, color="#c00000", linestyle="--", label=f"{LEAST_RATIO} times PyTorch's speed")
    ratios.set(xscale="log", xlabel=f"PyTorch's time over ours, cut off at {RATIOS[-1]}")
    ratios.set_xticks(RATIOS, map(str, RATIOS))
    ratios.xaxis.set_minor_locator(NullLocator())
    ratios.set_xlim(min(RATIOS[0], *(outcome.ratio for outcome in outcomes)), RATIOS[-1])
    ratios.set_yticks(range(len(families)), families)
    ratios.set_ylim(len(families) - 0.5, -0.5)
    shares.set(xlim=(0, WIDEST_SHARE), xlabel=f"Share of the machine's limit, cut off at {WIDEST_SHARE:.0%}")
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    for panel in (ratios, shares):
        panel.grid(axis="x", color="0.88")
        for row in range(0, len(families), 2):
            panel.axhspan(row - 0.5, row + 0.5, color="0.96", zorder=0)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, markerscale=2)
    figure.supxlabel(f"{len(outcomes)} calls. {caption}", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
