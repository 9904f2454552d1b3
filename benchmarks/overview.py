"""The README's chart: one bar for each headline ratio."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.models import DEFAULT_MODELS
from benchmarks.onnx import TEN_OTHERS

NAMES = dict(zip(DEFAULT_MODELS, ["EfficientNet-B0", "MobileNetV2", "ResNeXt-50", "ResNet-18"]))
FAMILIES = {
    "grouped": "Depthwise and grouped convolution",
    "dense": "Dense convolution",
    "memory": "Pooling, upsampling, elementwise",
}
COLOURS = {
    "Inference from ONNX, batch 1": "#0072b2",
    "Training step, batch 16": "#009e73",
    "Single operations": "#e69f00",
}


def bars(saved: Mapping[str, Any]) -> Iterator[tuple[str, str, float]]:
    """The kind of work, its name and its ratio, for those runs that were saved."""
    inference, training, operations = COLOURS

    def ratios(*runs: str) -> dict[str, float]:
        return {case["name"]: case["ratio"] for run in runs for case in saved.get(run, {}).get("cases", ())}

    networks, single = ratios("networks", "headline"), ratios("convolutions", "memory")
    yield from ((inference, title, networks[name]) for name, title in NAMES.items() if name in networks)
    if networks.keys() >= set(TEN_OTHERS):
        yield inference, "Ten other classifiers (mean)", geometric_mean(map(networks.get, TEN_OTHERS))
    yield from ((training, NAMES[name], ratio) for name, ratio in ratios("training").items())
    for family, title in FAMILIES.items():
        if members := [ratio for name, ratio in single.items() if name.startswith(family)]:
            yield operations, f"{title} (mean)", geometric_mean(members)


def plot(saved: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    if not (rows := list(bars(saved))):
        return
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for kind, colour in COLOURS.items():
        if shown := {place: ratio for place, (own, _, ratio) in enumerate(rows) if own == kind}:
            axes.bar_label(
                axes.barh([*shown], [*shown.values()], color=colour, label=kind), fmt="%.2f×", padding=3
            )
    axes.axvline(1, color="0.2", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(rows)), [name for _, name, _ in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.12 * max(ratio for *_, ratio in rows)))
    conditions = next(iter(saved.values()))["machine"]
    axes.set_xlabel(
        "Speed over the fastest of ONNX Runtime, OpenVINO and PyTorch\n"
        f"float32, {conditions['processor']}, {conditions['cores']} cores"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
