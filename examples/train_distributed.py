"""Trains a small network under DistributedDataParallel, compiled by Stridewise, and again in eager PyTorch.

pip install ".[torch]" && python examples/train_distributed.py

The ranks are processes on this machine, which talk through gloo on the loopback interface.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stridewise as sw

BATCH, SIDE, CHANNELS = 16, 8, 8
# The head's gradients fill the first bucket, of 1 MiB, which is averaged while the others are computed.
HIDDEN = 512


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, CHANNELS, 3, padding=1, bias=False), nn.BatchNorm2d(CHANNELS), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(CHANNELS, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, 2)),
    )


def batch(generator):
    """Noisy stripes, which run down the images of class 0 and across those of class 1."""
    labels = torch.randint(2, (BATCH,), generator=generator)
    stripes = torch.randn(BATCH, 1, 1, SIDE, generator=generator).expand(-1, -1, SIDE, -1)
    images = torch.where(labels.view(-1, 1, 1, 1) == 1, stripes.mT, stripes)
    return images + 0.3 * torch.randn(images.shape, generator=generator), labels


def train(options, compiles):
    """Returns each step's loss on this rank, and the weights and running statistics as one vector."""
    torch.manual_seed(0)
    model = network()
    run = DistributedDataParallel(torch.compile(model, backend="stridewise") if compiles else model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    generator, losses = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(options.steps):
        images, labels = batch(generator)
        optimizer.zero_grad()
        loss = F.cross_entropy(run(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def work(rank, options, meeting_place):
    # The ranks share the cores, and Stridewise keeps to PyTorch's number of threads.
    torch.set_num_threads(max(1, torch.get_num_threads() // options.ranks))
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=options.ranks)
    with sw.profile() as profile:
        losses, state = train(options, compiles=True)
    _, eager_state = train(options, compiles=False)
    difference = (state - eager_state).abs().max()
    dist.all_reduce(difference, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"Stridewise ran {len(profile.steps)} fused steps in {profile.plans} plans")
        print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {options.steps} steps")
        print(f"largest difference from eager PyTorch on {options.ranks} ranks: {difference:.1e}")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (options, Path(folder, "store").as_uri()), options.ranks)


if __name__ == "__main__":
    main()
