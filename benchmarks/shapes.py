"""Calls near those of the other suites and far from them, where a rule tuned to their shapes would show."""

from benchmarks.calls import Resampling
from benchmarks.operations import Convolution, depthwise


def grouped(x_shape: tuple[int, ...], width: int, window: int = 3, **arguments: int) -> Convolution:
    channels = x_shape[1]
    return Convolution(x_shape, channels, window, padding=window // 2, groups=channels // width, **arguments)


def transposed(x_shape: tuple[int, ...], outputs: int, window: int, **arguments: int) -> Convolution:
    return Convolution(x_shape, outputs, window, transposed=True, **arguments)


def pool(name: str, x_shape: tuple[int, ...], window: int, **arguments: int) -> Resampling:
    return Resampling(name, x_shape, {"kernel_size": window, **arguments})


def resize(mode: str, x_shape: tuple[int, ...], **arguments: int) -> Resampling:
    return Resampling("upsample", x_shape, {"mode": mode, **arguments})


# Each name below starts with its family's.
FAMILIES = ["depthwise", "groups", "few channels", "pointwise", "dense", "transposed", "audio", "patches"]
FAMILIES += ["float64", "max pool", "average pool", "adaptive pool", "resize"]


def family(name: str) -> str:
    return next(filter(name.startswith, FAMILIES))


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
    "transposed 64x64 stride 32": transposed((1, 21, 16, 16), 21, 64, stride=32),
    "transposed 16x16 stride 8": transposed((1, 21, 33, 45), 21, 16, stride=8, padding=4),
    "transposed 16x16 stride 8 depthwise": transposed((1, 21, 40, 40), 21, 16, stride=8, groups=21),
    "transposed 64x64 stride 32 depthwise": transposed((1, 21, 12, 12), 21, 64, stride=32, groups=21),
    "transposed 4x4 stride 2 on 4x4": transposed((8, 256, 4, 4), 128, 4, stride=2, padding=1),
    "transposed 9x9 stride 3 to 1": transposed((2, 56, 41, 41), 1, 9, stride=3, padding=4),
    "transposed 8x8 stride 8 to 3": transposed((4, 192, 14, 14), 3, 8, stride=8),
    "transposed 5x5 stride 2 1 to 1": transposed((4, 1, 150, 150), 1, 5, stride=2, padding=2),
    "transposed 3x3 stride 2 dilation 3": transposed((2, 48, 31, 31), 32, 3, stride=2, dilation=3),
    "transposed 1-D inverse STFT": transposed((1, 1026, 200), 1, 1024, stride=256),
    "transposed 1-D short inverse STFT": transposed((2, 18, 8000), 1, 16, stride=4),
    "transposed 1-D window 16 stride 8 to 1": transposed((2, 512, 2000), 1, 16, stride=8),
    "transposed 1-D window 8 stride 4 to 2": transposed((1, 48, 20000), 2, 8, stride=4),
    "transposed 1-D window 7 to 1": transposed((1, 32, 48000), 1, 7, padding=3),
    "transposed 1-D window 16 stride 8": transposed((1, 256, 200), 128, 16, stride=8, padding=4),
    "transposed 1-D window 11 stride 5": transposed((2, 64, 601), 32, 11, stride=5, padding=3),
    "transposed 1-D window 12 stride 2 depthwise": transposed((1, 96, 4000), 96, 12, stride=2, groups=96),
    "transposed 3-D 2x2x2 stride 2": transposed((1, 64, 12, 16, 16), 32, 2, stride=2),
    "transposed 3-D 4x4x4 stride 2 to 1": transposed((2, 32, 16, 16, 16), 1, 4, stride=2, padding=1),
    "audio STFT": Convolution((2, 1, 32000), 514, 512, stride=160),
    "audio window 10 stride 5": Convolution((1, 1, 32000), 256, 10, stride=5),
    "audio window 80 stride 4": Convolution((2, 1, 16000), 64, 80, stride=4, padding=38),
    "audio window 251": Convolution((2, 1, 3200), 80, 251),
    "audio filter of 63": Convolution((2, 1, 100_003), 1, 63, padding=31),
    "audio filter of 129 stride 3": Convolution((2, 1, 96000), 1, 129, stride=3, padding=64),
    "audio resampling by 160 over 441": Convolution((2, 1, 220_500), 160, 475, stride=441),
    "audio stereo window 8 stride 4": Convolution((1, 2, 88200), 48, 8, stride=4),
    "audio window 7 to 1": Convolution((1, 32, 48000), 1, 7, padding=3),
    "audio window 11 dilation 5": Convolution((1, 32, 8000), 32, 11, padding=25, dilation=5),
    "audio window 2 dilation 512": Convolution((1, 32, 16000), 64, 2, dilation=512),
    "audio window 41 stride 4 in groups": Convolution(
        (2, 64, 4096), 256, 41, stride=4, padding=20, groups=16
    ),
    "audio window 3 stride 2": Convolution((1, 256, 799), 256, 3, stride=2),
    "patches 16x16": Convolution((2, 3, 224, 224), 192, 16, stride=16),
    "patches 4x4": Convolution((2, 3, 224, 224), 96, 4, stride=4),
    "few channels 3 to 64 11x11 stride 4": Convolution((2, 3, 227, 227), 64, 11, stride=4),
    "few channels 3 to 1 1x1": Convolution((4, 3, 301, 301), 1, 1),
    "few channels 64 to 1 1x1": Convolution((2, 64, 128, 128), 1, 1),
    "few channels 5 to 7 3x3": Convolution((2, 5, 101, 99), 7, 3, padding=1),
    "few channels 8 to 8 3x3": Convolution((2, 8, 100, 100), 8, 3, padding=1),
    "few channels 6 to 16 5x5 on 14x14": Convolution((64, 6, 14, 14), 16, 5),
    "few channels 1 to 1 3x3 dilation 7": Convolution((4, 1, 255, 255), 1, 3, padding=7, dilation=7),
    "few channels 256 to 2 3x3 on 13x13": Convolution((4, 256, 13, 13), 2, 3, padding=1),
    "few channels 3-D 1 to 16": Convolution((1, 1, 33, 47, 47), 16, 3, padding=1),
    "few channels 3-D 16 to 2": Convolution((1, 16, 24, 40, 40), 2, 3, padding=1),
    "few channels 3-D 3 to 32 stride 2": Convolution((1, 3, 16, 56, 56), 32, 5, stride=2, padding=2),
    "dense 3-D 3x3x3 stride 2": Convolution((1, 32, 15, 23, 23), 64, 3, stride=2, padding=1),
    "dense 3x3 dilation 24 on 33x33": Convolution((1, 256, 33, 33), 64, 3, padding=24, dilation=24),
    "dense 3x3 dilation 36 on 17x17": Convolution((2, 256, 17, 17), 64, 3, padding=36, dilation=36),
    "dense 3x3 on 2x2": Convolution((8, 256, 2, 2), 256, 3, padding=1),
    "dense 3x3 on 1x1": Convolution((32, 256, 1, 1), 256, 3, padding=1),
    "dense 7x7 on 7x7 unpadded": Convolution((4, 128, 7, 7), 256, 7),
}

FLOAT64 = {
    "float64 depthwise 3x3": depthwise((4, 72, 47, 47), 3, padding=1),
    "float64 groups of 4": grouped((4, 64, 40, 40), 4),
    "float64 pointwise 64 to 96": Convolution((4, 64, 35, 35), 96, 1),
    "float64 dense 3x3": Convolution((2, 32, 39, 39), 48, 3, padding=1),
}

RESAMPLINGS = {
    "max pool 2x2": pool("max_pool", (8, 64, 56, 56), 2),
    "max pool 3x3 stride 2 on 57x61": pool("max_pool", (8, 37, 57, 61), 3, stride=2, padding=1),
    "max pool 5x5 stride 1": pool("max_pool", (4, 128, 20, 20), 5, stride=1, padding=2),
    "max pool 13x13 stride 1": pool("max_pool", (2, 128, 19, 19), 13, stride=1, padding=6),
    "max pool 3x3 dilation 2": pool("max_pool", (4, 32, 65, 65), 3, stride=1, dilation=2),
    "max pool 9x9 of 1 channel": pool("max_pool", (2, 1, 301, 301), 9, stride=1, padding=4),
    "max pool 1-D window 4": pool("max_pool", (4, 64, 4001), 4),
    "max pool 1-D window 160 of 1 channel": pool("max_pool", (4, 1, 160_000), 160),
    "max pool 3-D 2x2x2": pool("max_pool", (1, 32, 24, 40, 40), 2),
    "average pool 2x2 of 3 channels": pool("avg_pool", (4, 3, 299, 299), 2),
    "average pool 3x3 stride 1": pool("avg_pool", (4, 96, 35, 35), 3, stride=1, padding=1),
    "average pool 7x7 on 7x7": pool("avg_pool", (16, 960, 7, 7), 7),
    "average pool 1-D window 4 stride 2 of 1 channel": pool(
        "avg_pool", (4, 1, 100_003), 4, stride=2, padding=2
    ),
    "average pool 1-D window 25 stride 1": pool("avg_pool", (8, 21, 720), 25, stride=1, padding=12),
    "average pool 3-D 3x3x3 stride 2": pool("avg_pool", (1, 24, 17, 39, 39), 3, stride=2),
    "adaptive pool to 6x6": Resampling("adaptive_avg_pool", (2, 256, 33, 33), {"output_size": 6}),
    "adaptive pool 1-D to 100": Resampling("adaptive_avg_pool", (4, 64, 3001), {"output_size": 100}),
    "resize nearest x2": resize("nearest", (4, 64, 40, 40), scale_factor=2),
    "resize nearest x3 of 3 channels": resize("nearest", (2, 3, 151, 151), scale_factor=3),
    "resize nearest 1-D x256": resize("nearest", (1, 32, 200), scale_factor=256),
    "resize nearest 3-D x2": resize("nearest", (1, 32, 12, 20, 20), scale_factor=2),
    # PyTorch's positions are float32. On a long axis they are right only for a power of two.
    "resize linear 1-D x4 of 1 channel": resize("linear", (2, 1, 100_000), scale_factor=4),
    "resize linear 1-D x3": resize("linear", (4, 128, 251), scale_factor=3),
    "resize bilinear x2": resize("bilinear", (4, 64, 33, 33), scale_factor=2),
    "resize bilinear 33x33 to 257x257": resize("bilinear", (1, 21, 33, 33), size=257, align_corners=True),
    "resize bilinear down of 3 channels": resize("bilinear", (2, 3, 375, 500), size=224),
    "resize bilinear down with antialias": resize("bilinear", (2, 3, 375, 500), size=224, antialias=True),
    "resize bicubic x4 of 3 channels": resize("bicubic", (1, 3, 121, 121), scale_factor=4),
    "resize trilinear x2": resize("trilinear", (1, 16, 15, 21, 21), scale_factor=2),
}
