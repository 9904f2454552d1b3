"""`stridewise classify`: the likeliest classes of each image."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

import stridewise as sw
from stridewise import models
from stridewise.cli._progress import progress
from stridewise.cli._terminal import printable, report

_CLASSES_SHOWN = 5


def run(images: Sequence[str], name: str, weights: str | None, device: str, profile: bool) -> int:
    model = models.load(name, weights, device=device)
    status = 0
    with sw.profile() if profile else nullcontext() as timings, progress(len(images), "image") as step:
        # One image a call: a single plan serves any list, and each result appears as soon as it is known.
        for path in images:
            try:
                logits = sw.to_numpy(model(model.preprocess(path)))[0]
            except models.ImageError as error:
                status = 1
                with step():
                    report(str(error))
            else:
                with step():
                    print(printable(path), *_likeliest(logits, model.labels), sep="\n", flush=True)
    if profile:
        print(f"\n{timings}")
    return status


def _likeliest(logits: np.ndarray, labels: Sequence[str]) -> list[str]:
    if not np.isfinite(logits).all():
        raise ValueError("the model's output is not finite: its weights hold NaN, inf or huge values")
    odds = np.exp(logits - logits.max())
    probabilities = odds / odds.sum()
    best = np.argsort(-logits, kind="stable")[:_CLASSES_SHOWN]
    return [f"{probabilities[index]:8.1%}  {printable(labels[index])}" for index in best]
