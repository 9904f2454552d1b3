"""Trains a small depthwise recogniser with CTC, on telephone numbers that it dials itself, in noise.

Each key is a pair of tones. The network is told only which keys were pressed, and not when or for how long.

pip install ".[examples]" && python examples/train_recogniser.py
"""

import argparse
import itertools
import math

import numpy as np
from tqdm import trange

import stridewise as sw

SAMPLE_RATE, N_FFT, HOP, BANDS, CHANNELS = 8000, 200, 80, 32, 32
BATCH, RATE, MOMENTUM, NOISE = 16, 0.02, 0.9, 0.5
BLANK, MOST_KEYS = 0, 6
KEYS = list(itertools.product((697, 770, 852, 941), (1209, 1336, 1477)))  # In hertz. Key i has label i + 1.
FILTERS = sw.mel_filterbank(N_FFT // 2 + 1, 500, 1800, BANDS, SAMPLE_RATE)


def dial(rng, labels):
    parts = [np.zeros(rng.integers(400))]
    for label in labels:
        seconds = np.arange(rng.integers(400, 900)) / SAMPLE_RATE
        tones = np.sin(2 * np.pi * np.outer(KEYS[label - 1], seconds)).sum(0)
        parts += [tones * rng.uniform(0.3, 1), np.zeros(rng.integers(300, 600))]
    return np.concatenate(parts)


def recordings(rng, count):
    """Sounds and their labels, both padded to the longest, and the steps and the labels in each."""
    targets = rng.integers(1, len(KEYS) + 1, (count, MOST_KEYS))
    target_lengths = rng.integers(1, MOST_KEYS + 1, count)
    calls = [dial(rng, labels[:length]) for labels, length in zip(targets, target_lengths)]
    sounds = NOISE * rng.standard_normal((count, max(map(len, calls))), np.float32)
    for sound, call in zip(sounds, calls):
        sound[: len(call)] += call
    return sounds, targets, np.array([len(call) // HOP // 2 + 1 for call in calls]), target_lengths


def initial_params(rng):
    def layer(outputs, *inputs):
        weight = rng.standard_normal((outputs, *inputs), np.float32) * math.sqrt(1 / math.prod(inputs))
        return weight, np.zeros(outputs, np.float32)

    blocks = [(layer(CHANNELS, 1, 5), layer(CHANNELS, CHANNELS, 1)) for _ in range(2)]
    return {"stem": layer(CHANNELS, BANDS, 3), "blocks": blocks, "head": layer(len(KEYS) + 1, CHANNELS, 1)}


def network(params, sounds):
    """Log probabilities of shape (steps, batch, classes), with a step for every second frame."""
    x = np.log1p(sw.spectrogram(sounds, N_FFT, HOP, normalized=True).mT @ FILTERS).mT
    x = sw.conv(x, *params["stem"], stride=2, padding=1, activation="relu")
    for depthwise, pointwise in params["blocks"]:
        x = x + sw.conv(sw.conv(x, *depthwise, padding=2, groups=CHANNELS), *pointwise, activation="relu")
    return sw.log_softmax(sw.conv(x, *params["head"]), 1).transpose(2, 0, 1)


def loss(params, sounds, *transcripts):
    return sw.ctc_loss(network(params, sounds), *transcripts, blank=BLANK)


@sw.compile
def step(params, velocity, batch):
    """Gradient descent with momentum. Each batch has a length of its own, which needs no new plan."""
    value, grads = sw.value_and_grad(loss)(params, *batch)
    velocity = sw.tree_map(lambda v, g: MOMENTUM * v + g.clip(-0.2, 0.2), velocity, grads)
    return sw.tree_map(lambda p, v: p - RATE * v, params, velocity), velocity, value


def edit_distance(heard, wanted):
    row = list(range(len(wanted) + 1))
    for label in heard:
        above, row = row, [row[0] + 1]
        for column, other in enumerate(wanted):
            row.append(min(above[column] + (label != other), above[column + 1] + 1, row[-1] + 1))
    return row[-1]


def error_rate(params, sounds, targets, input_lengths, target_lengths):
    """Takes the likeliest class of each step, joins repeats and drops blanks."""
    errors, paths = 0, network(params, sounds).argmax(2).T
    for path, labels, steps, length in zip(paths, targets, input_lengths, target_lengths):
        heard = [label for label, _ in itertools.groupby(path[:steps]) if label != BLANK]
        errors += edit_distance(heard, labels[:length])
    return errors / target_lengths.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400, help="batches to train on (%(default)s)")
    steps, rng = parser.parse_args().steps, np.random.default_rng(0)
    params, held_out = initial_params(rng), recordings(rng, 100)
    velocity = sw.tree_map(np.zeros_like, params)
    print(f"held-out error before training: {error_rate(params, *held_out):.1%} of the keys")
    for _ in (progress := trange(steps, unit="step")):
        params, velocity, value = step(params, velocity, recordings(rng, BATCH))
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    print(f"held-out error after training: {error_rate(params, *held_out):.1%} of the keys")


if __name__ == "__main__":
    main()
