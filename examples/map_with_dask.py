"""Maps a model and a compiled function over batches of images on a Dask cluster, and again in a plain loop.

pip install ".[examples]" && python examples/map_with_dask.py

The workers are processes on this machine, on the loopback interface. For a real cluster, give `Client` its
scheduler's address instead.
"""

import argparse

import numpy as np
from distributed import Client, LocalCluster

import stridewise as sw
import stridewise.models


@sw.compile
def shrink(images):
    """From bytes to half as many pixels each way, around zero."""
    return sw.avg_pool(images.astype(np.float32) / 128 - 1, 2)


def classify(images, model):
    return model(shrink(images))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--side", type=int, default=448, help="of each image, in pixels")
    options = parser.parse_args()

    model = stridewise.models.load("mobilenetv2_100", weights="random")
    batches = list(
        np.random.default_rng(0).integers(256, size=(8, 2, 3, options.side, options.side), dtype="u1")
    )
    expected = [classify(images, model) for images in batches]

    cluster = LocalCluster(
        n_workers=options.workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        client.run(sw.set_num_threads, max(1, sw.get_num_threads() // options.workers))
        # Sent once, the model stays on each worker with its plans. As a task's argument it would travel anew.
        (shared,) = client.scatter([model], broadcast=True, hash=False)
        logits = client.gather(client.map(classify, client.scatter(batches), model=shared))

    same = sum(map(np.array_equal, logits, expected))
    print(f"{same} of {len(batches)} batches have the very logits of the plain loop")


if __name__ == "__main__":
    main()
