"""Fine-tunes a pretrained classifier with a new head, saves it and loads it again.

pip install ".[examples]" && python examples/fine_tune.py [FOLDER]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from pillow_heif import register_heif_opener
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import stridewise as sw
from stridewise import models

MOMENTUM = 0.9


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", nargs="?", type=Path, help="holds a folder of images for each class (default: digits)")
    add("--model", default="resnet18", choices=models.names(), metavar="NAME", help="(%(default)s)")
    add("--weights", help="a safetensors file or Hugging Face repository (default: the published ones)")
    add("--shrink", type=int, default=3, help="divide the images' sides by this, for speed (%(default)s)")
    add("--steps", type=int, default=100, help="(%(default)s)")
    add("--batch", type=int, default=16, help="(%(default)s)")
    add("--rate", type=float, default=0.03, help="the first learning rate (%(default)s)")
    add("--output", default="tuned.safetensors", help="(%(default)s)")
    return parser.parse_args()


def read_dataset(folder):
    """Pictures, as paths or PIL images, and the class of each."""
    if folder is None:
        digits = load_digits()
        return [Image.fromarray(np.uint8(image * 255 / 16)) for image in digits.images], digits.target
    register_heif_opener()
    suffixes = Image.registered_extensions()
    paths = sorted(path for path in folder.glob("[!.]*/[!.]*") if path.suffix.lower() in suffixes)
    if not paths:
        raise SystemExit(f"found no images like {folder / 'cats' / '1.jpg'}")
    return paths, [path.parent.name for path in paths]


def prepare(model, picture, shrink):
    """The model's own preprocessing, then the mean of each square of `shrink` pixels a side."""
    return sw.avg_pool(model.preprocess(picture), shrink)[0]


def train(model, images, labels, options):
    """Returns the tuned parameters, the batch norms' new statistics and the loss at each step."""

    def loss(params, state, images, labels):
        logits, state = model.apply(params, state, images, train=True)
        return sw.cross_entropy(logits, labels), state

    @sw.compile
    def step(params, state, velocity, images, labels, rate):
        (value, state), grads = sw.value_and_grad(loss, has_aux=True)(params, state, images, labels)
        velocity = sw.tree_map(lambda v, g: MOMENTUM * v + g, velocity, grads)
        return sw.tree_map(lambda p, v: p - rate * v, params, velocity), state, velocity, value

    rng = np.random.default_rng(0)
    params, state, velocity = model.params, model.state, sw.tree_map(np.zeros_like, model.params)
    losses = []
    for done in (progress := trange(options.steps, unit="step")):
        batch = rng.choice(len(images), options.batch)
        rate = options.rate * (1 - done / options.steps)
        params, state, velocity, value = step(params, state, velocity, images[batch], labels[batch], rate)
        losses.append(float(value))
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    return params, state, losses


def predict(logits_of, images, batch):
    batches = np.split(images, range(batch, len(images), batch))
    return np.concatenate([logits_of(some).argmax(axis=1) for some in batches])


def main():
    options = parse_options()
    pictures, names = read_dataset(options.folder)
    classes, labels = np.unique(names, return_inverse=True)
    model = models.load(options.model, options.weights, num_classes=len(classes))
    pixels = np.stack([prepare(model, picture, options.shrink) for picture in pictures])
    images, test_images, labels, test_labels = train_test_split(pixels, labels, random_state=0)

    params, state, losses = train(model, images, labels, options)
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
    tuned = predict(sw.compile(lambda x: model.apply(params, state, x)[0]), test_images, options.batch)
    print(f"held-out accuracy: {np.mean(tuned == test_labels):.1%} of {len(test_labels)} images")

    models.save(options.output, params | state)
    print(f"saved {options.output}, whose classes are {', '.join(map(str, classes))}")
    reloaded = predict(models.load(options.model, options.output), test_images, options.batch)
    print(f"reloaded, it gives the same prediction for {np.sum(reloaded == tuned)} of {len(tuned)} images")


if __name__ == "__main__":
    main()
