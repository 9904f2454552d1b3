"""The README's chart: one bar for each headline ratio, whole jobs first."""

from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.models import DEFAULT_MODELS
from benchmarks.onnx import TEN_OTHERS

RUNS = ["streams", "packages", "headline", "networks", "attention", "training", "convolutions", "memory"]
NAMES = dict(zip(DEFAULT_MODELS, ["EfficientNet-B0", "MobileNetV2", "ResNeXt-50", "ResNet-18"]))
FAMILIES = {
    "grouped": "Depthwise and grouped convolution",
    "dense": "Dense convolution",
    "memory": "Pooling, upsampling, elementwise",
}
COLOURS = ["#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#e69f00"]


def groups(saved: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """By kind of work, each bar's name and ratio. `saved` holds the JSON of all the `RUNS`."""

    def ratios(*reports: Mapping[str, Any]) -> dict[str, float]:
        return {case["name"]: case["ratio"] for report in reports for case in report["cases"]}

    def jobs(run: str) -> dict[str, float]:
        return {name.partition(",")[0]: ratio for name, ratio in ratios(saved[run]).items()}

    networks = ratios(saved["networks"], saved["headline"])
    single = ratios(saved["convolutions"], saved["memory"])
    transformers, steps = ratios(saved["attention"]["models"]), ratios(saved["training"])
    return {
        "Whole jobs on inputs of changing size, start-up included": jobs("streams"),
        "Whole jobs in unchanged packages, over ONNX Runtime": jobs("packages"),
        "Warm inference, batch 1, over ONNX Runtime or OpenVINO": {
            title: networks[name] for name, title in NAMES.items()
        }
        | {
            "Ten other classifiers (mean)": geometric_mean(map(networks.get, TEN_OTHERS)),
            "Models with attention (mean)": geometric_mean(transformers.values()),
        },
        "A training step, batch 16, over PyTorch": {NAMES[name]: x for name, x in steps.items()},
        "Single operations, forward and with gradients": {
            f"{title} (mean)": geometric_mean(x for name, x in single.items() if name.startswith(family))
            for family, title in FAMILIES.items()
        },
    }


def plot(saved: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    kinds = groups(saved)
    heights = [len(bars) for bars in kinds.values()]
    figure = Figure(figsize=(8, 0.7 + 0.45 * len(kinds) + 0.25 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(kinds), sharex=True, height_ratios=heights)
    for axes, colour, (kind, bars) in zip(panels, COLOURS, kinds.items()):
        axes.bar_label(axes.barh([*bars], [*bars.values()], color=colour), fmt="%.2f×", padding=3)
        axes.axvline(1, color="0.2", linewidth=1, linestyle="--")
        axes.set_title(kind, loc="left", fontsize=10, fontweight="bold")
        axes.set_ylim(len(bars) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    conditions = saved["headline"]["machine"]
    axes.set_xlim(0, 1.12 * max(ratio for bars in kinds.values() for ratio in bars.values()))
    axes.set_xlabel(
        "Speed over the fastest peer (means are geometric)\n"
        f"float32, warm disk cache, {conditions['processor']}, {conditions['cores']} cores"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
