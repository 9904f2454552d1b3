"""Networks for tasks other than classification: segmentation, detection, text and sound."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def block(inputs: int, outputs: int, activation: type[nn.Module], size=3, stride=1, groups=1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """Four levels. The deepest comes up by a transposed convolution, and the others by interpolation."""

    def __init__(self, widths=(16, 32, 64, 128), classes=4) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(block(inputs, outputs, nn.ReLU), block(outputs, outputs, nn.ReLU))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(widths[-1], widths[-1], 2, 2)]
            + [nn.Upsample(scale_factor=2, mode="bilinear") for _ in widths[2:]]
        )
        self.up = nn.ModuleList(twice(deep + skip, skip) for deep, skip in zip(widths[::-1], widths[-2::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            skips.append(level(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, level in zip(self.grow, self.up):
            x = level(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class SplitStage(nn.Module):
    """Half of the channels go through residual blocks, and every intermediate result is joined."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter = block(inputs, outputs, nn.SiLU, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(block(half, half, nn.SiLU), block(half, half, nn.SiLU)) for _ in range(depth)
        )
        self.leave = block((2 + depth) * half, outputs, nn.SiLU, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for residual in self.blocks:
            parts.append(parts[-1] + residual(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the manner of YOLO: a pyramid of three scales, and boxes decoded from distributions over bins."""

    BINS = 16

    def __init__(self, width=16, classes=20) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 2, 4, 8, 16)]
        small, middle, large = widths[2:]
        self.stem = block(3, width, nn.SiLU, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(block(inputs, outputs, nn.SiLU, stride=2), SplitStage(outputs, outputs, depth))
            for inputs, outputs, depth in zip(widths, widths[1:], (1, 2, 2, 1))
        )
        self.narrow, self.widen = block(large, middle, nn.SiLU, 1), block(4 * middle, large, nn.SiLU, 1)
        self.join_middle = SplitStage(large + middle, middle, 1)
        self.join_small = SplitStage(middle + small, small, 1)
        self.heads = nn.ModuleList(
            nn.Sequential(block(inputs, small, nn.SiLU), nn.Conv2d(small, 4 * self.BINS + classes, 1))
            for inputs in (small, middle, large)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        levels = [self.stem(images)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pooled = [self.narrow(levels[-1])]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        large = self.widen(torch.cat(pooled, 1))
        middle = self.join_middle(torch.cat([functional.interpolate(large, scale_factor=2), levels[-2]], 1))
        small = self.join_small(torch.cat([functional.interpolate(middle, scale_factor=2), levels[-3]], 1))
        maps = [head(level) for head, level in zip(self.heads, (small, middle, large))]
        boxes = torch.cat([self.boxes(cells, stride) for cells, stride in zip(maps, (8, 16, 32))], 2)
        scores = torch.cat([cells[:, 4 * self.BINS :].flatten(2) for cells in maps], 2).sigmoid()
        return boxes, scores, scores.max(1).values

    def boxes(self, cells: Tensor, stride: int) -> Tensor:
        """The left, top, right and bottom of each cell's box, in pixels."""
        batch, _, height, width = cells.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres = torch.stack([columns, rows]).reshape(1, 2, -1).float() + 0.5
        odds = cells[:, : 4 * self.BINS].reshape(batch, 4, self.BINS, -1).softmax(2)
        before, after = (odds * torch.arange(self.BINS).reshape(-1, 1)).sum(2).chunk(2, 1)
        return torch.cat([centres - before, centres + after], 1) * stride


class Attention(nn.Module):
    def __init__(self, features: int, heads: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, (features // heads) ** -0.5
        self.norm = nn.LayerNorm(features)
        self.project, self.merge = nn.Linear(features, 3 * features), nn.Linear(features, features)
        self.mix = nn.Sequential(
            nn.LayerNorm(features),
            nn.Linear(features, 2 * features),
            nn.GELU(),
            nn.Linear(2 * features, features),
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, features = x.shape
        q, k, v = self.project(self.norm(x)).reshape(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = ((q * self.scale) @ k.transpose(2, 3)).softmax(-1) @ v
        x = x + self.merge(attended.transpose(1, 2).reshape(batch, length, features))
        return x + self.mix(x)


class Recogniser(nn.Module):
    """Reads a line of text, 48 pixels high and of any width: separable convolutions, then attention."""

    def __init__(self, features=120, characters=97) -> None:
        super().__init__()
        layers, inputs = [block(3, 16, nn.Hardswish, stride=2)], 16
        for outputs, size, stride in [
            (32, 3, 1), (64, 3, (2, 1)), (128, 3, (1, 2)), (128, 3, 1), (240, 5, (2, 1)), (240, 5, 1),
            (480, 5, (2, 1)),
        ]:  # fmt: skip
            layers += [block(inputs, inputs, nn.Hardswish, size, stride, groups=inputs)]
            layers += [block(inputs, outputs, nn.Hardswish, 1)]
            inputs = outputs
        self.columns = nn.Sequential(*layers, nn.AvgPool2d((3, 2)), block(inputs, features, nn.SiLU, 1))
        self.read = nn.Sequential(
            Attention(features, 8), Attention(features, 8), nn.Linear(features, characters), nn.Softmax(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.read(self.columns(x).flatten(2).transpose(1, 2))


class Listener(nn.Module):
    """Classifies a waveform: a learned filter bank, then gated convolutions of growing dilation."""

    def __init__(self, width=64, classes=35) -> None:
        super().__init__()
        self.bank = nn.Sequential(
            nn.Conv1d(1, width, 80, 4, 38), nn.GroupNorm(8, width), nn.GELU(), nn.MaxPool1d(4)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.ReflectionPad1d(dilation),
                nn.Conv1d(width, 2 * width, 3, dilation=dilation),
                nn.BatchNorm1d(2 * width),
                nn.GLU(1),
                nn.Conv1d(width, width, 9, padding=4, groups=width),
                nn.PReLU(width),
                nn.Conv1d(width, width, 1),
            )
            for dilation in (1, 2, 4, 8, 16, 32)
        )
        self.head = nn.Linear(2 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bank(x)
        for residual in self.blocks:
            x = x + residual(x)
        return self.head(torch.cat([x.mean(2), x.amax(2)], 1)).log_softmax(1)


class Task(NamedTuple):
    network: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of one sample.
    free_axes: tuple[int, ...] = ()  # Those of a batch whose length the exported graph leaves open.

    def samples(self, batch: int, seed: int = 0) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal((batch, *self.shape), np.float32)

    def export(self, batch: int, path: Path, **options: object) -> None:
        """Writes the network with seeded weights, and the statistics of a forward pass in its batch norms."""
        torch.manual_seed(0)
        network = self.network().train()
        with torch.no_grad():
            for layer in network.modules():
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm):
                    layer.weight.uniform_(0.5, 1.0)
                    layer.bias.normal_(0, 0.25)
                    layer.momentum = 1.0
            network(torch.from_numpy(self.samples(2, seed=1)))
        free = {"x": {axis: f"length{axis}" for axis in self.free_axes}}
        x = torch.from_numpy(self.samples(batch))
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network.eval(), (x,), path, input_names=["x"], dynamic_axes=free, dynamo=False, **options
            )


TASKS = {
    "unet": Task(UNet, (3, 256, 256)),
    "detector": Task(Detector, (3, 320, 320)),
    "recogniser": Task(Recogniser, (3, 48, 320), free_axes=(3,)),
    "audio": Task(Listener, (1, 16000)),
}
