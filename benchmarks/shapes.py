"""Convolutions near those of the `operations` suite, where a rule tuned to its shapes would show."""

from benchmarks.operations import Convolution, depthwise


def grouped(x_shape: tuple[int, ...], width: int, window: int = 3, **arguments: int) -> Convolution:
    channels = x_shape[1]
    return Convolution(x_shape, channels, window, padding=window // 2, groups=channels // width, **arguments)


def transposed(x_shape: tuple[int, ...], outputs: int, window: int, **arguments: int) -> Convolution:
    return Convolution(x_shape, outputs, window, transposed=True, **arguments)


FLOAT32 = {
    "depthwise 3x3 on 57x61": depthwise((4, 96, 57, 61), 3, padding=1),
    "depthwise 3x3 on 14x14": depthwise((16, 384, 14, 14), 3, padding=1),
    "depthwise 3x3 on 7x7": depthwise((24, 960, 7, 7), 3, padding=1),
    "depthwise 5x5 on 7x7": depthwise((16, 1152, 7, 7), 5, padding=2),
    "depthwise 3x3 unpadded": depthwise((8, 64, 50, 50), 3),
    "depthwise 3x3 of 37 channels": depthwise((8, 37, 65, 65), 3, padding=1),
    "depthwise 5x5 of 3 channels": depthwise((4, 3, 299, 299), 5, padding=2),
    "depthwise 2x2": depthwise((8, 80, 45, 45), 2),
    "depthwise 4x4": depthwise((8, 80, 40, 40), 4, padding=2),
    "depthwise 6x6 stride 2": depthwise((8, 64, 60, 60), 6, padding=2, stride=2),
    "depthwise 7x7 on 14x14": depthwise((8, 384, 14, 14), 7, padding=3),
    "depthwise 9x9": depthwise((4, 96, 35, 35), 9, padding=4),
    "depthwise 13x13": depthwise((4, 128, 28, 28), 13, padding=6),
    "depthwise 21x21": depthwise((2, 48, 48, 48), 21, padding=10),
    "depthwise 3x3 stride 2 on 75x75": depthwise((4, 96, 75, 75), 3, padding=1, stride=2),
    "depthwise 5x5 stride 2": depthwise((16, 240, 27, 27), 5, padding=2, stride=2),
    "depthwise 3x3 stride 3": depthwise((4, 64, 96, 96), 3, stride=3),
    "depthwise 7x7 stride 3": depthwise((4, 64, 85, 85), 7, padding=3, stride=3),
    "depthwise 3x3 dilation 3": depthwise((4, 192, 41, 41), 3, padding=3, dilation=3),
    "depthwise 3x3 dilation 12": depthwise((2, 160, 65, 65), 3, padding=12, dilation=12),
    "depthwise 5x5 dilation 2": depthwise((4, 128, 38, 38), 5, padding=4, dilation=2),
    "depthwise 3x3 multiplier 2": depthwise((8, 40, 47, 47), 3, padding=1, multiplier=2),
    "depthwise 5x5 multiplier 3": depthwise((8, 32, 40, 40), 5, padding=2, multiplier=3),
    "depthwise 3x3 multiplier 8 stride 2": depthwise((8, 16, 80, 80), 3, padding=1, stride=2, multiplier=8),
    "depthwise 1-D window 4": depthwise((8, 384, 499), 4, padding=3),
    "depthwise 1-D window 31": depthwise((8, 256, 400), 31, padding=15),
    "depthwise 1-D window 127": depthwise((4, 32, 3000), 127, padding=63),
    "depthwise 1-D window 5 stride 2": depthwise((8, 128, 2001), 5, padding=2, stride=2),
    "depthwise 1-D window 3 dilation 16": depthwise((4, 128, 3000), 3, padding=16, dilation=16),
    "depthwise 3-D 3x3x3": depthwise((2, 48, 16, 28, 28), 3, padding=1),
    "depthwise 3-D 3x3x3 stride 2": depthwise((2, 54, 13, 39, 39), 3, padding=1, stride=2),
    "depthwise 3-D 5x5x5": depthwise((1, 32, 20, 24, 24), 5, padding=2),
    "groups of 2": grouped((8, 64, 45, 45), 2),
    "groups of 3": grouped((8, 72, 38, 38), 3),
    "groups of 6": grouped((8, 96, 27, 27), 6),
    "groups of 12": grouped((4, 96, 30, 30), 12),
    "groups of 16": grouped((8, 256, 14, 14), 16),
    "groups of 24": grouped((4, 168, 19, 19), 24),
    "groups of 4 stride 2": grouped((4, 128, 57, 57), 4, stride=2),
    "groups of 8 on 7x7": grouped((24, 368, 7, 7), 8),
    "groups of 4 5x5": grouped((4, 64, 35, 35), 4, window=5),
    "groups of 30 1x1": grouped((8, 240, 27, 27), 30, window=1),
    "few channels 1 to 1 5x5": Convolution((4, 1, 511, 511), 1, 5, padding=2),
    "few channels 2 to 4 3x3": Convolution((8, 2, 199, 199), 4, 3, padding=1),
    "few channels 4 to 2 4x4": Convolution((8, 4, 160, 160), 2, 4),
    "few channels 1 to 32 3x3": Convolution((8, 1, 99, 99), 32, 3, padding=1),
    "few channels 3 to 24 3x3 stride 2": Convolution((4, 3, 225, 225), 24, 3, padding=1, stride=2),
    "few channels 32 to 1 3x3": Convolution((4, 32, 120, 120), 1, 3, padding=1),
    "few channels 48 to 3 3x3": Convolution((2, 48, 101, 101), 3, 3, padding=1),
    "pointwise 24 to 144": Convolution((4, 24, 55, 55), 144, 1),
    "pointwise 960 to 160 on 7x7": Convolution((8, 960, 7, 7), 160, 1),
    "pointwise 37 to 53": Convolution((8, 37, 45, 45), 53, 1),
    "pointwise 128 to 256 stride 2": Convolution((4, 128, 29, 29), 256, 1, stride=2),
    "dense 3x3 19 to 45": Convolution((4, 19, 43, 43), 45, 3, padding=1),
    "dense 3x3 on 7x7": Convolution((4, 256, 7, 7), 256, 3, padding=1),
    "dense 3x3 stride 2": Convolution((4, 48, 45, 45), 96, 3, padding=1, stride=2),
    "dense 3x3 dilation 2": Convolution((2, 64, 33, 33), 64, 3, padding=2, dilation=2),
    "dense 5x5": Convolution((4, 24, 35, 35), 32, 5, padding=2),
    "dense 1-D window 7": Convolution((4, 48, 1001), 64, 7, padding=3),
    "dense 3-D 3x3x3": Convolution((1, 12, 15, 30, 30), 20, 3, padding=1),
    "transposed 2x2 stride 2": transposed((4, 96, 27, 27), 48, 2, stride=2),
    "transposed 3x3 stride 2": transposed((4, 64, 25, 25), 40, 3, stride=2, padding=1),
    "transposed 4x4 stride 2 to 3": transposed((8, 48, 48, 48), 3, 4, stride=2, padding=1),
    "transposed 4x4 stride 2 depthwise": transposed((8, 64, 30, 30), 64, 4, stride=2, padding=1, groups=64),
}

FLOAT64 = {
    "float64 depthwise 3x3": depthwise((4, 72, 47, 47), 3, padding=1),
    "float64 groups of 4": grouped((4, 64, 40, 40), 4),
    "float64 pointwise 64 to 96": Convolution((4, 64, 35, 35), 96, 1),
    "float64 dense 3x3": Convolution((2, 32, 39, 39), 48, 3, padding=1),
}
