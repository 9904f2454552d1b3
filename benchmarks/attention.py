"""Attention: whole models, the operation alone, a training step, and the memory of one long head."""

import itertools
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import onnx, training
from benchmarks.footprint import STATUS, peak_bytes
from benchmarks.harness import OURS, Case, Comparison, compare_all
from benchmarks.options import add_comparison_options, chosen
from benchmarks.report import Report, report_comparisons
from benchmarks.runtimes import RUNTIMES, Runtime
from benchmarks.streams import minilm_file
from benchmarks.worker import Call, Contender

SENTENCES = [16, 128, 512]
CLASSIFIERS = ["vit_small_patch16_224", "mobilevit_s", "swin_tiny_patch4_window7_224"]
# (batch, heads, tokens, channels). Shorter sequences come in larger batches, as they do in use.
SHAPES = [(16, 12, 64, 64), (4, 12, 256, 64), (1, 12, 1024, 64), (1, 4, 4096, 64)]
TRAINED = "vit_tiny_patch16_224"
LONG_HEAD = 1, 1, 16384, 64
TABLES = ["models", "operation", "training", "memory"]


def encoding(runtime: Runtime, graph: Path, tokens: int, threads: int) -> Call:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
    return partial(runtime(graph.read_bytes(), threads), ids, np.ones_like(ids), np.zeros_like(ids))


def encoders(tokens: int) -> dict[str, Contender]:
    runtimes = {OURS: onnx.load_stridewise, **RUNTIMES}
    return {key: partial(encoding, runtime, minilm_file(), tokens) for key, runtime in runtimes.items()}


def inputs(shape: tuple[int, ...]) -> list[np.ndarray]:
    """q, k, v and dy."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for _ in range(4)]


def ours(shape: tuple[int, ...], is_causal: bool, has_gradients: bool, threads: int) -> Call:
    import stridewise as sw

    attention = partial(sw.scaled_dot_product_attention, is_causal=is_causal)

    @sw.compile
    def with_gradients(q: np.ndarray, k: np.ndarray, v: np.ndarray, dy: np.ndarray) -> tuple[np.ndarray, ...]:
        y, pullback = sw.vjp(attention, q, k, v)
        return y, *pullback(dy)

    return (
        partial(with_gradients, *inputs(shape)) if has_gradients else partial(attention, *inputs(shape)[:3])
    )


def pytorch(shape: tuple[int, ...], is_causal: bool, has_gradients: bool, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    *arrays, dy = map(torch.from_numpy, inputs(shape))
    arrays = [x.requires_grad_(has_gradients) for x in arrays]

    def call() -> tuple[np.ndarray, ...]:
        y = torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=is_causal)
        gradients = torch.autograd.grad(y, arrays, dy) if has_gradients else ()
        return tuple(x.detach().numpy() for x in (y, *gradients))

    return call


def alone(*case: object) -> dict[str, Contender]:
    return {OURS: partial(ours, *case), "pytorch": partial(pytorch, *case)}


def title(shape: tuple[int, ...], is_causal: bool, has_gradients: bool) -> str:
    return "×".join(map(str, shape)) + ", causal" * is_causal + ", with gradients" * has_gradients


def timed_tables(options: Namespace) -> dict[str, dict[str, Case]]:
    models = {f"MiniLM, {tokens} tokens": partial(encoders, tokens) for tokens in SENTENCES}
    models |= {name: partial(onnx.contenders, name, 1, options.work) for name in CLASSIFIERS}
    cases = itertools.product(SHAPES, (False, True), (False, True))
    step = Namespace(work=options.work, batch=16, side=224, autocast=False)
    return {
        "models": models,
        "operation": {title(*case): partial(alone, *case) for case in cases},
        "training": {
            f"{TRAINED}, a step of {step.batch} images": partial(training.contenders, TRAINED, step)
        },
    }


def summary(table: str, comparisons: list[Comparison]) -> dict[str, str]:
    ratios = [comparison.ratio for comparison in comparisons if comparison.ratio]
    figures = {"geometric mean": geometric_mean(ratios), "least": min(ratios)} if ratios else {}
    return {"ratios of": table} | {name: f"{figure:.2f}" for name, figure in figures.items()}


def extra_bytes(has_gradients: bool, threads: int) -> dict[str, int]:
    """The peak beyond the inputs and the results. A first call stores our kernels, so no compiler counts."""
    results = np.prod(LONG_HEAD) * 4 * (4 if has_gradients else 1)
    contenders = alone(LONG_HEAD, False, has_gradients)
    contenders[OURS](threads)()
    return {
        key: int(peak_bytes(contender, threads, False) - results) for key, contender in contenders.items()
    }


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="which to run (all)")
    add_comparison_options(parser, [*training.BACKENDS, *RUNTIMES], seconds=0.15)
    parser.set_defaults(rounds=9)


def run(options: Namespace) -> Report:
    timed = {table: cases for table, cases in timed_tables(options).items() if table in options.tables}
    names = chosen([name for cases in timed.values() for name in cases], options.filter) if timed else []
    outcomes = {table: compare_all(cases, options) for table, cases in timed.items() if cases.keys() & names}
    reports = {table: report_comparisons(comparisons) for table, comparisons in outcomes.items()}
    peaks = {
        title(LONG_HEAD, False, has_gradients): extra_bytes(has_gradients, options.threads)
        for has_gradients in (False, True)
        if "memory" in options.tables and STATUS.exists()
    }
    memory = [
        {"beyond inputs and results": name} | {f"{key} (MB)": f"{n / 1e6:.0f}" for key, n in extra.items()}
        for name, extra in peaks.items()
    ]
    summaries = list(itertools.starmap(summary, outcomes.items()))
    tables = [*(report.tables[0] for report in reports.values()), summaries, memory]
    return Report(tables, {table: report.data for table, report in reports.items()} | {"extra_bytes": peaks})
