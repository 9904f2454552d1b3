"""Trains a small U-Net to label each pixel of a noisy image as background, disc or square.

Both shapes are equally bright, so only a pixel's surroundings tell which it lies in.

pip install ".[examples]" && python examples/unet.py
"""

import argparse
import math

import numpy as np
from tqdm import trange

import stridewise as sw

CLASSES = ["background", "disc", "square"]
SIDE, WIDTHS, GROUPS = 32, (8, 16, 32), 4  # The channels of each level, from the finest down.
STEPS, BATCH, RATE, MOMENTUM = 500, 8, 0.03, 0.9


def draw_batch(rng, count):
    """Images and their labels. Each image has one shape in its left half, and one in its right."""
    rows, columns = np.ogrid[:SIDE, :SIDE]
    labels = np.zeros((count, SIDE, SIDE), np.int64)
    for picture in labels:
        for middle in (SIDE / 4, SIDE * 3 / 4):
            radius = rng.uniform(4, 7)
            down, across = abs(rows - rng.uniform(8, SIDE - 8)), abs(columns - middle + rng.random())
            if rng.integers(2):
                picture[np.hypot(down, across) < radius] = CLASSES.index("disc")
            else:
                picture[np.maximum(down, across) < radius * 0.9] = CLASSES.index("square")
    images = (labels > 0) + rng.normal(0, 0.15, labels.shape)
    return images[:, None].astype(np.float32), labels


def initial_params(rng):
    def weight(outputs, inputs, window):
        deviation = math.sqrt(2 / (inputs * window**2))
        return rng.standard_normal((outputs, inputs, window, window), np.float32) * deviation

    def layers(inputs, width):
        return [
            (weight(width, channels, 3), np.ones(width, np.float32), np.zeros(width, np.float32))
            for channels in (inputs, width)
        ]

    return {
        "down": [layers(finer, width) for finer, width in zip((1, *WIDTHS), WIDTHS)],
        "up": [layers(coarser + width, width) for coarser, width in zip(WIDTHS[::-1], WIDTHS[-2::-1])],
        "head": (weight(len(CLASSES), WIDTHS[0], 1), np.zeros(len(CLASSES), np.float32)),
    }


def block(layers, x):
    for weight, gain, bias in layers:
        x = sw.silu(sw.group_norm(sw.conv(x, weight, padding="same"), GROUPS, gain, bias))
    return x


def network(params, images):
    """The logits of each pixel."""
    finest, *coarser = params["down"]
    x, skips = block(finest, images), []
    for layers in coarser:
        skips.append(x)
        x = block(layers, sw.max_pool(x, 2))
    for layers in params["up"]:
        x = sw.upsample(x, scale_factor=2, mode="bilinear")
        x = block(layers, np.concatenate([x, skips.pop()], axis=1))
    return sw.conv(x, *params["head"])


def loss(params, images, labels):
    return sw.cross_entropy(network(params, images), labels)


@sw.compile
def step(params, velocity, images, labels, rate):
    """One step of gradient descent with momentum."""
    value, grads = sw.value_and_grad(loss)(params, images, labels)
    velocity = sw.tree_map(lambda v, g: MOMENTUM * v + g, velocity, grads)
    return sw.tree_map(lambda p, v: p - rate * v, params, velocity), velocity, value


def main():
    parser = argparse.ArgumentParser(description="Trains a small U-Net on discs and squares.")
    parser.add_argument("--steps", type=int, default=STEPS, help="batches to train on (%(default)s)")
    steps = parser.parse_args().steps

    rng = np.random.default_rng(0)
    params = initial_params(rng)
    velocity = sw.tree_map(np.zeros_like, params)
    for done in (progress := trange(steps, unit="step")):
        params, velocity, value = step(params, velocity, *draw_batch(rng, BATCH), RATE * (1 - done / steps))
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)

    images, labels = draw_batch(rng, 64)
    guesses = sw.compile(network)(params, images).argmax(axis=1)
    for index, name in enumerate(CLASSES):
        guessed, true = guesses == index, labels == index
        print(f"{name}: {np.sum(guessed & true) / np.sum(guessed | true):.1%} intersection over union")


if __name__ == "__main__":
    main()
