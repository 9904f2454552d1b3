"""`stridewise profile`: where a model's time goes."""

import numpy as np

import stridewise as sw
from stridewise import models
from stridewise.cli._terminal import count, printable


def run(name: str, weights: str, shape: tuple[int, ...] | None, calls: int, trace: str | None) -> int:
    threads = sw.get_num_threads()
    model = models.load(name, weights)
    images = np.random.default_rng(0).standard_normal(shape or (1, *model.input_shape), np.float32)
    with sw.profile() as timings:
        for _ in range(calls):
            model(images)

    size = "×".join(map(str, images.shape))
    print(f"{name}, input {size}, {count(calls, 'call')} on {count(threads, 'thread')}\n\n{timings}")
    if trace is not None:
        timings.save(trace)
        print(f"\nWrote a Chrome trace to {printable(trace)}")
    return 0
