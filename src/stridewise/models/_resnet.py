"""ResNet (He et al., 2015) and ResNeXt (Xie et al., 2016), from images to pooled features."""

from collections.abc import Callable
from functools import partial

import stridewise as sw
from stridewise.frontend import Array, shape_of
from stridewise.models._layers import Layers

Block = Callable[[Layers, Array, int, int], Array]


def resnet18(net: Layers, x: Array) -> Array:
    return resnet(net, x, basic_block, depths=(2, 2, 2, 2))


def resnet50(net: Layers, x: Array) -> Array:
    return resnet(net, x, bottleneck, depths=(3, 4, 6, 3))


def resnext50_32x4d(net: Layers, x: Array) -> Array:
    return resnet(net, x, partial(bottleneck, groups=32, widen=2), depths=(3, 4, 6, 3))


def resnet(net: Layers, x: Array, block: Block, depths: tuple[int, ...]) -> Array:
    """A stem, then stages that each halve the image and double the width."""
    x = sw.relu(net.norm("bn1", net.conv("conv1", x, 64, 7, stride=2)))
    x = sw.max_pool(x, 3, stride=2, padding=1)
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            x = block(net.under(f"layer{stage + 1}.{index}"), x, 64 * 2**stage, stride)
    return x.mean(axis=(2, 3))


def basic_block(net: Layers, x: Array, width: int, stride: int) -> Array:
    """Two 3×3 convolutions beside a shortcut."""
    y = sw.relu(net.norm("bn1", net.conv("conv1", x, width, 3, stride=stride)))
    y = net.norm("bn2", net.conv("conv2", y, width, 3), residual=True)
    return sw.relu(y + shortcut(net, x, width, stride))


def bottleneck(net: Layers, x: Array, width: int, stride: int, groups: int = 1, widen: int = 1) -> Array:
    """A narrow 3×3 convolution between two pointwise ones, beside a shortcut."""
    y = sw.relu(net.norm("bn1", net.conv("conv1", x, widen * width)))
    y = sw.relu(net.norm("bn2", net.conv("conv2", y, widen * width, 3, stride=stride, groups=groups)))
    y = net.norm("bn3", net.conv("conv3", y, 4 * width), residual=True)
    return sw.relu(y + shortcut(net, x, 4 * width, stride))


def shortcut(net: Layers, x: Array, channels: int, stride: int) -> Array:
    """A block's input, projected if the block changes its shape."""
    if stride == 1 and shape_of(x)[1] == channels:
        return x
    return net.norm("downsample.1", net.conv("downsample.0", x, channels, stride=stride))
