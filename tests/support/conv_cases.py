"""Random convolutions, and PyTorch's answers to them."""

import numpy as np
import torch
import torch.nn.functional as F
from common import normal, pick, tensor

# Groups, and the inputs and outputs of one. They straddle vectors of 2 to 16 lanes and panels of 2 to 4.
KINDS = {
    "dense": lambda rng: (1, pick(rng, 16, 17, 33), pick(rng, 1, 7, 16, 24, 41, 70)),
    "few channels": lambda rng: (1, pick(rng, 1, 2, 3, 4, 15), pick(rng, 1, 2, 3, 4, 8, 35)),
    "depthwise": lambda rng: (pick(rng, 2, 8, 13, 32, 67), 1, 1),
    "multiplier": lambda rng: (pick(rng, 2, 5, 9), 1, pick(rng, 2, 3, 4, 8, 11, 32)),
    "narrow groups": lambda rng: (pick(rng, 2, 3, 8), pick(rng, 2, 3, 4, 8, 20), pick(rng, 1, 2, 3, 4, 6, 8)),
    "wide groups": lambda rng: (pick(rng, 2, 3), pick(rng, 5, 16, 24), pick(rng, 16, 20, 32)),
}


def draw_case(rng, kind):
    rank, dtype = pick(rng, 1, 2, 2, 3), pick(rng, np.float32, np.float32, np.float64)
    groups, inputs, outputs = KINDS[kind](rng)
    form = pick(rng, "pointwise", "plain 3", "any", "any", "any")
    sizes = {"pointwise": [1], "plain 3": [3], "any": [1, 2, 3, 3, 5, *([8, 17] if rank == 1 else [])]}[form]
    window, steps = [pick(rng, *sizes) for _ in range(rank)], (1, 1, 2, 3) if form == "any" else (1,)
    options = {
        "stride": [pick(rng, *steps) for _ in window],
        "dilation": [pick(rng, *steps) for _ in window],
        "padding": [
            (0, 0) if form == "pointwise" else tuple(rng.integers(0, k + 2, 2).tolist()) for k in window
        ],
        "groups": groups,
    }
    least = [
        max(1, (k - 1) * d + 1 - sum(p)) for k, d, p in zip(window, options["dilation"], options["padding"])
    ]
    lengths = [n + int(rng.integers((70, 26, 7)[rank - 1])) for n in least]
    layout = pick(rng, "first", "last", None)
    x = normal(rng, (pick(rng, 1, 2, 3), groups * inputs, *lengths), dtype, layout)
    w = normal(rng, (groups * outputs, inputs, *window), dtype, layout=None)
    return x, w, normal(rng, groups * outputs, dtype) if rng.integers(2) else None, options


def _convolve(x, w, b, *, stride=1, padding, dilation=1, groups=1):
    padded = F.pad(x, [width for pair in reversed(padding) for width in pair])
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](padded, w, b, stride, 0, dilation, groups)


def torch_conv(x, w, b=None, **options):
    return _convolve(tensor(x), tensor(w), tensor(b), **options)


def torch_gradients(dy, x, w, **options):
    x, w = tensor(x).requires_grad_(), tensor(w).requires_grad_()
    return torch.autograd.grad(_convolve(x, w, None, **options), (x, w), tensor(dy))
