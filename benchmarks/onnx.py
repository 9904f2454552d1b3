"""Networks exported to ONNX and loaded through stridewise.onnx, beside ONNX Runtime and OpenVINO."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import networks
from benchmarks.footprint import memory_row, peak_bytes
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
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: result_of(session.run(None, dict(zip(names, inputs))))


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
    parser.add_argument(
        "--memory", action="store_true", help="also take the peak memory of ours and ONNX Runtime"
    )
    add_comparison_options(parser, [OURS, *RUNTIMES], seconds=0.1)


def mean_ratios(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """Over the ten others, if all of them ran beside a peer: against each peer, and against the fastest."""
    others = [c for c in comparisons if c.name in TEN_OTHERS and c.ratio]
    if len(others) < len(TEN_OTHERS):
        return {}
    peers = [name for name in others[0].medians if name != OURS]
    means = {peer: geometric_mean(c.medians[peer] / c.medians[OURS] for c in others) for peer in peers}
    return means | {"fastest peer": geometric_mean(c.ratio for c in others)}


def arithmetic_share(comparison: Comparison, peak: float, options: Namespace) -> float:
    """Our rate, by the operations of the plain formulas, over the machine's peak."""
    import stridewise as sw

    graph, x = exported(comparison.name, options.batch, options.work)
    with sw.profile() as profile:
        load_stridewise(graph.read_bytes(), options.threads)(x)
    products = (step.flops for step in profile.steps if "conv" in step.name or "matmul" in step.name)
    return sum(products) / comparison.medians[OURS] / peak


def run(options: Namespace) -> Report:
    from benchmarks.limits import peak_arithmetic  # It loads Stridewise, which no peer's process should hold.

    cases = {name: partial(contenders, name, options.batch, options.work) for name in options.models}
    rates = partial(peak_arithmetic, np.dtype("float32"), options.threads, 0.05)
    peak = max(rates() for _ in range(10))  # A shared machine offers it only now and then.
    comparisons = compare_all(cases, options)
    report, means = report_comparisons(comparisons), mean_ratios(comparisons)
    table = [{"the ten others against": peer, "geometric mean": f"{r:.2f}"} for peer, r in means.items()]
    peak = max(peak, *(rates() for _ in range(10)))
    headline = [c for c in comparisons if c.name in DEFAULT_MODELS and OURS in c.times]
    shares = {c.name: arithmetic_share(c, peak, options) for c in headline}
    for row in (row for row in report.tables[0] if row["case"] in shares):
        row[f"of {peak / 1e9:.0f} GFLOP/s"] = f"{shares[row['case']]:.0%}"
    peaks = {
        c.name: {
            key: peak_bytes(cases[c.name]()[key], options.threads, True) for key in (OURS, "onnxruntime")
        }
        for c in headline
        if options.memory
    }
    memory = [memory_row(name, by_contender, "onnxruntime") for name, by_contender in peaks.items()]
    data = {
        "ten_others_geometric_mean": means,
        "peak_flops": peak,
        "shares_of_peak": shares,
        "peak_bytes": peaks,
    }
    return Report([*report.tables, table, memory], report.data | data)
