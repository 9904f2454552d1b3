"""Networks exported to ONNX and loaded through stridewise.onnx, beside ONNX Runtime and OpenVINO."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import networks
from benchmarks.harness import OURS, Comparison, compare_all
from benchmarks.models import DEFAULT_MODELS, with_runtime
from benchmarks.options import add_comparison_options, count
from benchmarks.report import Report, report_comparisons
from benchmarks.runtimes import RUNTIMES, Function, result_of
from benchmarks.worker import Contender

# Classifiers that stridewise.models does not have, so that no rule was tuned on them.
TEN_OTHERS = [
    *("mobilenetv3_small_100", "tf_efficientnetv2_b0", "efficientnet_b3", "resnet50", "seresnext26d_32x4d"),
    *("regnetx_016", "densenet121", "convnext_tiny", "legacy_xception", "mixnet_s"),
]
OTHER_TASKS = ["unet", "detector", "recogniser", "audio"]


def load_stridewise(graph: bytes, threads: int) -> Function:
    import stridewise.onnx

    session = stridewise.onnx.load(graph)
    name = session.get_inputs()[0].name
    return lambda x: result_of(session.run(None, {name: x}))


def exported(name: str, batch: int, folder: Path) -> tuple[Path, np.ndarray]:
    """A network's file, and an input for it."""
    if name not in OTHER_TASKS:
        return networks.onnx_file(name, networks.weights_file(name, folder), batch), networks.images(batch)
    from benchmarks.tasks import TASKS  # It imports PyTorch, which no contender's process should hold.

    task = TASKS[name]
    graph = networks.write_once(folder / f"{name}-batch{batch}.onnx", partial(task.export, batch))
    return graph, task.samples(batch)


def contenders(name: str, batch: int, folder: Path) -> dict[str, Contender]:
    graph, x = exported(name, batch, folder)
    runtimes = {OURS: load_stridewise, **RUNTIMES}
    return {key: partial(with_runtime, runtime, graph, x) for key, runtime in runtimes.items()}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        default=[*DEFAULT_MODELS, *TEN_OTHERS, *OTHER_TASKS],
        metavar="MODEL",
        help=f"any of timm's classifiers, or of {', '.join(OTHER_TASKS)} (those, and 14 classifiers)",
    )
    parser.add_argument("--batch", type=count, default=1, help="samples in each call (%(default)s)")
    add_comparison_options(parser, [OURS, *RUNTIMES], seconds=0.1)


def mean_ratios(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """Over the ten others, if all of them ran beside a peer: against each peer, and against the fastest."""
    others = [c for c in comparisons if c.name in TEN_OTHERS and c.ratio]
    if len(others) < len(TEN_OTHERS):
        return {}
    peers = [name for name in others[0].medians if name != OURS]
    means = {peer: geometric_mean(c.medians[peer] / c.medians[OURS] for c in others) for peer in peers}
    return means | {"fastest peer": geometric_mean(c.ratio for c in others)}


def run(options: Namespace) -> Report:
    cases = {name: partial(contenders, name, options.batch, options.work) for name in options.models}
    comparisons = compare_all(cases, options)
    report, means = report_comparisons(comparisons), mean_ratios(comparisons)
    table = [{"the ten others against": peer, "geometric mean": f"{r:.2f}"} for peer, r in means.items()]
    return Report([*report.tables, table], report.data | {"ten_others_geometric_mean": means})
