"""The sweep's calls. Each is one direction of one operation, for us and for PyTorch, on the same arrays."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from benchmarks.operations import Convolution, Variant
from benchmarks.rows import Layout
from benchmarks.worker import Call

WORKS = ["forward", "input gradient", "weight gradient"]


@dataclass(frozen=True)
class ConvolutionCall:
    convolution: Convolution
    channels_last: bool
    work: str  # One of WORKS.
    dtype: np.dtype

    @property
    def flops(self) -> int:
        """Of the plain formula, in which each weight meets each pixel of the strided side once."""
        convolution = self.convolution
        batch, _, *lengths = convolution.x_shape if convolution.transposed else convolution.y_shape
        return 2 * batch * math.prod(lengths) * math.prod(convolution.w_shape)

    @property
    def bytes(self) -> int:
        convolution = self.convolution
        shapes = [convolution.x_shape, convolution.w_shape, convolution.y_shape]
        return sum(map(math.prod, shapes)) * self.dtype.itemsize

    @property
    def variant(self) -> Variant:
        return Variant(self.convolution, self.channels_last, gradients=False)

    def with_stridewise(self, threads: int) -> Call:
        import stridewise as sw

        x, w, dy = arrays(self.variant, self.dtype)
        if self.convolution.transposed:
            calls = [(sw.conv_transpose, x, w), (sw.conv, dy, w), (sw.conv_grad_weight, x, dy, w.shape)]
        else:
            calls = [
                (sw.conv, x, w),
                (sw.conv_grad_input, dy, w, x.shape),
                (sw.conv_grad_weight, dy, x, w.shape),
            ]
        return partial(*calls[WORKS.index(self.work)], **self.convolution.arguments)

    def with_pytorch(self, threads: int) -> Call:
        """The operators behind its functions and their autograd, which can compute one gradient alone."""
        import torch

        torch.set_num_threads(threads)
        c, (x, w, dy) = self.convolution, arrays(self.variant, self.dtype)
        # The weights of a channels-last PyTorch network are channels-last too.
        x, w, dy = map(torch.from_numpy, (x, self.variant.layout.lay_out(w), dy))
        stride, padding, dilation, extra = ([n] * c.rank for n in (c.stride, c.padding, c.dilation, 0))
        geometry = stride, padding, dilation, c.transposed, extra, c.groups
        if self.work == "forward":
            return lambda: torch.convolution(x, w, None, *geometry).numpy()
        wanted = [self.work == "input gradient", self.work == "weight gradient", False]
        backward = partial(torch.ops.aten.convolution_backward.default, dy, x, w, None, *geometry, wanted)
        position = wanted.index(True)
        return lambda: backward()[position].numpy()


@lru_cache(maxsize=1)  # The calls that share arrays follow each other.
def arrays(variant: Variant, dtype: np.dtype) -> list[np.ndarray]:
    return [array.astype(dtype) for array in variant.arrays()]


@dataclass(frozen=True)
class Resampling:
    """Pooling or resizing, whose arguments have the same names here and in PyTorch."""

    name: str
    x_shape: tuple[int, ...]
    arguments: dict[str, Any]

    @property
    def pytorch_function(self) -> Any:
        from torch.nn import functional

        name = "interpolate" if self.name == "upsample" else f"{self.name}{len(self.x_shape) - 2}d"
        return partial(getattr(functional, name), **self.arguments)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return *self.x_shape[:2], *map(self._outputs, self.x_shape[2:])

    def _outputs(self, length: int) -> int:
        get = self.arguments.get
        if window := get("kernel_size"):
            slack = length + 2 * get("padding", 0) - (window - 1) * get("dilation", 1) - 1
            return slack // get("stride", window) + 1
        return get("output_size") or get("size") or length * get("scale_factor")


@dataclass(frozen=True)
class ResamplingCall:
    resampling: Resampling
    channels_last: bool
    work: str  # One of the first two WORKS.
    dtype = np.dtype(np.float32)
    flops = 0  # Memory is its limit.

    @property
    def bytes(self) -> int:
        return (math.prod(self.resampling.x_shape) + math.prod(self.resampling.y_shape)) * self.dtype.itemsize

    def arrays(self) -> list[np.ndarray]:
        """x and dy."""
        rng, shapes = np.random.default_rng(0), (self.resampling.x_shape, self.resampling.y_shape)
        layout = Layout(len(shapes[0]), self.channels_last)
        return [layout.lay_out(rng.standard_normal(shape, self.dtype)) for shape in shapes]

    def with_stridewise(self, threads: int) -> Call:
        import stridewise as sw

        function, (x, dy) = (
            partial(getattr(sw, self.resampling.name), **self.resampling.arguments),
            self.arrays(),
        )
        return partial(function, x) if self.work == "forward" else partial(sw.vjp(function, x)[1], dy)

    def with_pytorch(self, threads: int) -> Call:
        import torch

        torch.set_num_threads(threads)
        function, (x, dy) = self.resampling.pytorch_function, map(torch.from_numpy, self.arrays())
        if self.work == "forward":
            return lambda: function(x).numpy()
        y = function(x.requires_grad_())
        return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0].numpy()
