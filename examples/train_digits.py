"""Trains a small depthwise network on scikit-learn's 8×8 handwritten digits, to over 97% accuracy.

pip install ".[examples]" && python examples/train_digits.py
"""

import math

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import stridewise as sw

STEPS, BATCH, RATE, MOMENTUM = 1000, 64, 0.05, 0.9


def initial_params(rng):
    def layer(outputs, *inputs):
        weight = rng.standard_normal((outputs, *inputs), np.float32) * math.sqrt(2 / math.prod(inputs))
        return weight, np.zeros(outputs, np.float32)

    blocks = [(layer(32, 1, 3, 3), layer(32, 32, 1, 1)) for _ in range(2)]
    return {"stem": layer(32, 1, 3, 3), "blocks": blocks, "head": layer(10, 32 * 2 * 2)}


def network(params, images):
    x = sw.conv(images, *params["stem"], padding="same", activation="relu")
    for depthwise, pointwise in params["blocks"]:
        x = sw.conv(x, *depthwise, stride=2, padding="same", groups=x.shape[1])
        x = sw.conv(x, *pointwise, activation="relu")
    return sw.linear(x.reshape(len(x), -1), *params["head"])


def loss(params, images, labels):
    return sw.cross_entropy(network(params, images), labels, label_smoothing=0.1)


@sw.compile
def step(params, velocity, images, labels, rate):
    """One step of gradient descent with momentum: the forward pass, backward pass and update in one call."""
    value, grads = sw.value_and_grad(loss)(params, images, labels)
    velocity = sw.tree_map(lambda v, g: MOMENTUM * v + g, velocity, grads)
    return sw.tree_map(lambda p, v: p - rate * v, params, velocity), velocity, value


def main():
    digits = load_digits()
    pixels = digits.images[:, None].astype(np.float32) / 16
    images, test_images, labels, test_labels = train_test_split(pixels, digits.target, random_state=0)

    rng = np.random.default_rng(0)
    params = initial_params(rng)
    velocity = sw.tree_map(np.zeros_like, params)
    for done in (progress := trange(STEPS, unit="step")):
        batch = rng.choice(len(images), BATCH, replace=False)
        rate = RATE * (1 - done / STEPS)
        params, velocity, value = step(params, velocity, images[batch], labels[batch], rate)
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)

    accuracy = np.mean(network(params, test_images).argmax(axis=1) == test_labels)
    print(f"held-out accuracy: {accuracy:.1%} of {len(test_labels)} images")


if __name__ == "__main__":
    main()
