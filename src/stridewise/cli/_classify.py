"""`stridewise classify`: the likeliest classes of each image."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np

import stridewise as sw
from stridewise import models
from stridewise.cli._progress import progress
from stridewise.cli._terminal import printable, report

_CLASSES_SHOWN = 5


def run(
    images: Sequence[str], name: str, weights: str | None, device: str, precision: str, profile: bool
) -> int:
    model = models.load(name, weights, device=device, precision=precision)
    status = 0

    def fail(problem: str) -> None:
        nonlocal status
        status = 1
        report(problem)

    paths = [path for argument in images for path in _expand(argument, fail)]
    with sw.profile() if profile else nullcontext() as timings, progress(len(paths), "image") as step:
        # One image a call: a single plan serves any list, and each result appears as soon as it is known.
        for path in paths:
            try:
                logits = sw.to_numpy(model(model.preprocess(path)))[0]
            except models.ImageError as error:
                with step():
                    fail(str(error))
            else:
                with step():
                    print(printable(path), *_likeliest(logits, model.labels), sep="\n", flush=True)
    if profile:
        print(f"\n{timings}")
    return status


def _expand(argument: str, fail: Callable[[str], None]) -> list[str]:
    """The files that an argument stands for: itself, or those in the folder."""
    if not os.path.isdir(argument):
        return [argument]
    paths = list(_files_under(argument, fail))
    if not paths:
        fail(f"found no files in {argument}")
    return paths


def _files_under(folder: str, fail: Callable[[str], None]) -> Iterator[str]:
    """The files at any depth, in order of name, but for hidden ones such as .DS_Store."""
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError as error:
        fail(f"cannot read {folder}: {error.strerror}")
        return
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.is_dir(follow_symlinks=False):  # A link may lead back up.
            yield from _files_under(entry.path, fail)
        else:
            yield entry.path


def _likeliest(logits: np.ndarray, labels: Sequence[str]) -> list[str]:
    if not np.isfinite(logits).all():
        raise ValueError("the model's output is not finite: its weights hold NaN, inf or huge values")
    odds = np.exp(logits - logits.max())
    probabilities = odds / odds.sum()
    best = np.argsort(-logits, kind="stable")[:_CLASSES_SHOWN]
    return [f"{probabilities[index]:8.1%}  {printable(labels[index])}" for index in best]
