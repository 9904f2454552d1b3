"""Results as Markdown for people, and as JSON for programs."""

import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.harness import Comparison

Table = list[dict[str, str]]  # Rows, each a mapping from heading to cell.

SETTINGS = ["threads", "rounds", "seconds", "batch"]  # The options that bear on a timing.


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    data: dict[str, Any]

    def markdown(self, options: Namespace) -> str:
        conditions = [machine.describe() | settings(options), machine.versions()]
        captions = [", ".join(f"{key} {value}" for key, value in facts.items()) for facts in conditions]
        return "\n\n".join([*map(markdown_table, filter(None, self.tables)), *captions])

    def save(self, path: Path, options: Namespace) -> None:
        conditions = {"suite": options.suite, "machine": machine.describe(), "versions": machine.versions()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(conditions | settings(options) | self.data, indent=2) + "\n")


def settings(options: Namespace) -> dict[str, float]:
    return {name: getattr(options, name) for name in SETTINGS if getattr(options, name, None)}


def markdown_table(table: Table) -> str:
    """The first column is aligned left, and the others, which hold numbers, right."""
    headings = list(max(table, key=len))
    rows = [headings, *([row.get(heading, "") for heading in headings] for row in table)]
    first_width, *widths = (max(map(len, column)) for column in zip(*rows))
    rows.insert(1, ["-" * first_width, *(":".rjust(width, "-") for width in widths)])
    padded = ([name.ljust(first_width), *map(str.rjust, numbers, widths)] for name, *numbers in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def span(values: Sequence[float], decimals: int) -> str:
    return f"{min(values):.{decimals}f} to {max(values):.{decimals}f}"


def comparison_row(comparison: Comparison, contenders: Iterable[str]) -> dict[str, str]:
    row = {"case": comparison.name} | {f"{name} (ms)": "" for name in contenders}
    row |= {f"{name} (ms)": f"{seconds * 1e3:.3f}" for name, seconds in comparison.medians.items()}
    if comparison.ratio:
        row |= {"ratio": f"{comparison.ratio:.2f}", "by round": span(comparison.round_ratios, 2)}
    return row


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "name": comparison.name,
        "median_seconds": comparison.medians,
        "round_median_seconds": comparison.round_medians,
        "relative_errors": comparison.errors,
        "fastest_peer": comparison.fastest_peer,
        "ratio": comparison.ratio,
        "round_ratios": comparison.round_ratios,
    }


def report_comparisons(comparisons: Sequence[Comparison]) -> Report:
    contenders = dict.fromkeys(name for comparison in comparisons for name in comparison.times)
    table = [comparison_row(comparison, contenders) for comparison in comparisons]
    return Report([table], {"cases": list(map(comparison_data, comparisons))})
