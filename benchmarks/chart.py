"""The sweep as a picture: a row for each shape, a panel for each work, and a mark for each layout."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.calls import WORKS
from benchmarks.shares import LEAST_SHARE, Outcome

MARKS = {"first": {"marker": "o", "color": "#0072b2"}, "last": {"marker": "D", "color": "#e69f00"}}
WIDEST_SHARE = 1.25  # Winograd and FFT do less than the plain formula, so shares have no upper bound.


def plot(outcomes: Sequence[Outcome], path: Path, caption: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    shapes = list(dict.fromkeys(outcome.shape for outcome in outcomes))
    figure = Figure(figsize=(12, 1.8 + 0.17 * len(shapes)), layout="constrained")
    panels = figure.subplots(1, len(WORKS), sharex=True, sharey=True)
    for panel, work in zip(panels, WORKS):
        for layout, mark in MARKS.items():
            shown = [outcome for outcome in outcomes if (outcome.layout, outcome.work) == (layout, work)]
            shares = [min(outcome.share, WIDEST_SHARE) for outcome in shown]
            rows = [shapes.index(outcome.shape) for outcome in shown]
            panel.scatter(shares, rows, s=22, label=f"channels-{layout}", clip_on=False, zorder=3, **mark)
        panel.axvline(LEAST_SHARE, color="#c00000", linestyle="--", label=f"{LEAST_SHARE:.0%} of the limit")
        panel.set(title=work, xlim=(0, WIDEST_SHARE), ylim=(len(shapes) - 0.5, -0.5))
        panel.set_yticks(range(len(shapes)), shapes, fontsize=8)
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(color="0.9")
    panels[1].set_xlabel(
        f"Share of peak arithmetic or of a copy's speed, cut off at {WIDEST_SHARE:.0%}\n{caption}"
    )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
