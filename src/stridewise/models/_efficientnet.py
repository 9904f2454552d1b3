"""MobileNetV2 (Sandler et al., 2018) and EfficientNet (Tan and Le, 2019), from images to pooled features.

Both are stacks of inverted residual blocks: expand the channels, filter each one alone, project them back.
EfficientNet adds a squeeze-and-excite gate, and scales B0's width and depth to make the larger networks.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import stridewise as sw
from stridewise.frontend import Array, shape_of
from stridewise.models._layers import Layers

Activation = Callable[[Array], Array]


class Stage(NamedTuple):
    """A run of like blocks, of which only the first strides."""

    blocks: int
    channels: int
    window: int
    stride: int
    expansion: int = 6


MOBILENETV2 = (
    Stage(blocks=1, channels=16, window=3, stride=1, expansion=1),
    Stage(blocks=2, channels=24, window=3, stride=2),
    Stage(blocks=3, channels=32, window=3, stride=2),
    Stage(blocks=4, channels=64, window=3, stride=2),
    Stage(blocks=3, channels=96, window=3, stride=1),
    Stage(blocks=3, channels=160, window=3, stride=2),
    Stage(blocks=1, channels=320, window=3, stride=1),
)

EFFICIENTNET_B0 = (
    Stage(blocks=1, channels=16, window=3, stride=1, expansion=1),
    Stage(blocks=2, channels=24, window=3, stride=2),
    Stage(blocks=2, channels=40, window=5, stride=2),
    Stage(blocks=3, channels=80, window=3, stride=2),
    Stage(blocks=3, channels=112, window=5, stride=1),
    Stage(blocks=4, channels=192, window=5, stride=2),
    Stage(blocks=1, channels=320, window=3, stride=1),
)


def mobilenetv2(net: Layers, x: Array) -> Array:
    return stack(net, x, MOBILENETV2, stem=32, top=1280, act=sw.relu6, gated=False)


def efficientnet(net: Layers, x: Array, *, width: float, depth: float) -> Array:
    def widened(channels: int) -> int:
        """The nearest multiple of 8, or the next one if that would lose over a tenth."""
        nearest = int(channels * width + 4) // 8 * 8
        return nearest if nearest >= 0.9 * channels * width else nearest + 8

    stages = [
        stage._replace(blocks=math.ceil(stage.blocks * depth), channels=widened(stage.channels))
        for stage in EFFICIENTNET_B0
    ]
    return stack(net, x, stages, stem=widened(32), top=widened(1280), act=sw.silu, gated=True)


def stack(
    net: Layers, x: Array, stages: Sequence[Stage], *, stem: int, top: int, act: Activation, gated: bool
) -> Array:
    """The stages, between a strided convolution to `stem` channels and a pointwise one to `top`."""
    x = act(net.norm("bn1", net.conv("conv_stem", x, stem, 3, stride=2)))
    for number, stage in enumerate(stages):
        for index in range(stage.blocks):
            block = stage if index == 0 else stage._replace(stride=1)
            x = inverted_residual(net.under(f"blocks.{number}.{index}"), x, block, act, gated)
    x = act(net.norm("bn2", net.conv("conv_head", x, top)))
    return x.mean(axis=(2, 3))


def inverted_residual(net: Layers, x: Array, block: Stage, act: Activation, gated: bool) -> Array:
    inner = shape_of(x)[1] * block.expansion
    residual = block.stride == 1 and shape_of(x)[1] == block.channels
    if block.expansion == 1:  # With no expanding layer, the others take its names.
        y = x
        filter_norm, project, project_norm = "bn1", "conv_pw", "bn2"
    else:
        y = act(net.norm("bn1", net.conv("conv_pw", x, inner)))
        filter_norm, project, project_norm = "bn2", "conv_pwl", "bn3"
    y = net.conv("conv_dw", y, inner, block.window, stride=block.stride, groups=inner)
    y = act(net.norm(filter_norm, y))
    if gated:
        y = squeeze_excite(net.under("se"), y, shape_of(x)[1] // 4, act)
    y = net.norm(project_norm, net.conv(project, y, block.channels), residual=residual)
    return y + x if residual else y


def squeeze_excite(net: Layers, x: Array, squeezed: int, act: Activation) -> Array:
    """Scale each channel by a gate that is computed from the means of all channels."""
    gate = x.mean(axis=(2, 3), keepdims=True)
    gate = act(net.conv("conv_reduce", gate, squeezed, initial_bias=0.0))
    # Fresh gates start mostly open: half-closed ones in a row would starve the signal.
    gate = net.conv("conv_expand", gate, shape_of(x)[1], initial_bias=1.5)
    return x * sw.sigmoid(gate)
