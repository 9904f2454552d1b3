"""Which algorithm runs a convolution or one of its gradients, and which kernel the direct one takes."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from ...ir.dots import BFLOAT16, Dot
from ...ir.layout import Range, ceil_div, round_up
from ...ir.memory import CACHE_LINE
from ...ir.node import Node, apply
from ...primitives.contraction import Conv, ConvGradInput, ConvGradWeight, Convolution, Matmul, terms_of
from ...primitives.elementwise import in_order
from ...primitives.geometry import Window
from ...primitives.views import cut, reshape
from ..shared import long_sums, transposed
from . import few_outputs, fft, fully_connected, tiny_images, trimming
from .algorithm import has_few_channels, is_channels_first, lanes_for, with_channels_inside
from .depthwise import schedule as depthwise
from .depthwise import weight_gradient as depthwise_gradient
from .depthwise.cuts import DepthwiseAxis
from .direct_nchw import overlap_add
from .direct_nchw import schedule as direct_nchw
from .gemm import schedule as gemm
from .gemm import weight_gradient as gemm_gradient
from .gemm.tiling import L1_BYTES, MATRIX_GAIN, needs_matrices, windows_suit_matrices
from .library import lower_reference
from .outer_product import schedule as outer_product
from .resample import schedule as resample
from .strided_depthwise import schedule as strided_depthwise
from .winograd import schedule as winograd

# A larger channels-last input with few outputs is read where it lies, since a copy would be as large.
_MOST_COPIED = 32 << 20
# Transposing or packing one element takes as long as so many multiply-adds of vectors, on Zen 2.
_MOVE_COST = 4
# Starting to pack a row, however short, takes as long as so many of them, on Zen 5.
_ROW_COST = 32
# On Zen 2 a multiply-add along the width takes this percentage of a GEMM's: if its tile fits L1, and if not.
_NCHW_SLOWNESS = 125, 170
# A weight gradient with fewer weights than this to an output does not repay transposing dy.
_FEW_WEIGHTS = 64
# Channels in a vector of AVX2. With wider ones a multiply-add broadcasts its own operand.
_NARROW = 8
# Each tile of a GEMM reads a whole panel of weights. One deeper than this, about 3 MB, leaves the caches.
_DEEPEST = 1 << 15
# The longest stride whose phases one depthwise tile covers.
_MOST_INPUT_DILATION = 4


def names(conv: Convolution) -> list[str]:
    if isinstance(conv, ConvGradWeight):
        return ["direct", "reference"]
    special = {"winograd": winograd.can_run(conv.windows), "fft": fft.can_run(conv.windows)}
    return ["direct", "matmul", *(name for name, can_run in special.items() if can_run), "reference"]


def lower(node: Node, keep_order: bool) -> Node:
    conv = node.primitive
    assert isinstance(conv, Convolution)
    name = "direct" if conv.dot else conv.algorithm if conv.algorithm in names(conv) else "auto"
    if name == "reference":
        return lower_reference(node)
    again = functools.partial(lower, keep_order=keep_order)
    if name != "fft" and trimming.is_worth_trimming(conv):  # Its blocks are bounded at any padding.
        return trimming.trimmed(node, conv, again)
    if isinstance(conv, ConvGradWeight):
        return _grad_weight(node, conv)
    if isinstance(conv, ConvGradInput):
        return _grad_input(node, conv, name, keep_order)
    assert isinstance(conv, Conv)
    if name == "auto":
        name, _ = min(_costs(node, conv).items(), key=operator.itemgetter(1))
    match name:
        case "winograd":
            return winograd.lower(node, conv)
        case "fft":
            return fft.lower(node, conv)
        case _ if long_sums.is_too_long(node):
            return long_sums.lower(node, conv, again)
        case "matmul":
            return gemm.lower_conv(node, conv, im2col=True)
    return _direct(node, conv, keep_order)


def gains_by(node: Node, dot: Dot) -> bool:
    """Whether a float32 convolution or gradient would run sooner on words, which only some kernels take."""
    conv, lanes = node.primitive, lanes_for(node.dtype)
    assert isinstance(conv, Convolution)
    w = node if isinstance(conv, ConvGradWeight) else node.inputs[1]
    inputs, outputs = w.shape[1], w.shape[0] // conv.groups
    if isinstance(conv, ConvGradWeight):
        is_wide = min(inputs, outputs) >= lanes and not depthwise.suits(conv.groups, inputs, outputs, lanes)
        return is_wide and not needs_matrices(dot)
    if isinstance(conv, ConvGradInput):
        inputs, outputs = outputs, inputs
    # Words that are a third padding, as for the three colours in pairs, do not repay being made.
    words = ceil_div(inputs, dot.group)
    if 3 * words >= 2 * inputs or has_few_channels(outputs * conv.groups, node.dtype):
        return False
    if dot != BFLOAT16:  # Integers must be summed directly, to be exact.
        return True
    is_gemm = not depthwise.suits(conv.groups, words, outputs, lanes)
    if needs_matrices(dot) and not (is_gemm and windows_suit_matrices(dot, words, conv.windows)):
        return False
    if isinstance(conv, ConvGradInput):
        if any(window.stride > 1 for window in conv.windows):
            return True
        node = apply(conv.sibling(Conv), node, w)  # It has the same costs.
    costs = _costs(node, conv.sibling(Conv))
    return costs["direct"] / (dot.group * (MATRIX_GAIN if needs_matrices(dot) else 1)) <= min(costs.values())


def _costs(node: Node, conv: Conv) -> dict[str, float]:
    """In vector multiply-adds. "auto" takes the cheapest."""
    w, lanes = node.inputs[1], lanes_for(node.dtype)
    costs = {"direct": conv.flops(node) / (2 * lanes)}
    if winograd.can_run(conv.windows) and min(w.shape[1], w.shape[0] // conv.groups) >= lanes:
        costs["winograd"] = winograd.cost(node, conv)
    if fft.can_run(conv.windows):
        costs["fft"] = fft.cost(node, conv)
    return costs


def _direct(node: Node, conv: Conv, keep_order: bool) -> Node:
    (x, w), lanes = node.inputs, lanes_for(node.dtype)
    inputs, outputs = w.shape[1], w.shape[0] // conv.groups
    if fully_connected.suits(conv):
        return fully_connected.lower_conv(node)
    if few_outputs.suits(conv, x, outputs):
        return few_outputs.lower_conv(node)
    if (needs_nchw := _needs_nchw(x, conv, outputs)) and overlap_add.suits(node, conv):
        return overlap_add.lower(apply(conv, _for_nchw(x), w), conv, _along_width)
    along_width = needs_nchw or (
        keep_order and not is_channels_first(x) and _fills_one_vector(x, conv, outputs)
    )
    if along_width and (y := direct_nchw.lower_conv(node, conv, keep_order, _for_nchw(x))):
        return y
    if depthwise.suits(conv.groups, inputs, outputs, lanes):
        axes = list(map(DepthwiseAxis.of, conv.windows))
        y = depthwise.lower_conv(node, x, w, axes, conv.groups, keep_order)
        # One that packs a channels-first x spares a transposing step, and so it stays.
        if strided_depthwise.suits(node, conv) and not is_channels_first(y.inputs[0]):
            return strided_depthwise.lower(node, conv)
        return y
    if keep_order and not conv.dot and is_channels_first(x) and (y := _channels_first(node, conv)):
        return y
    if terms_of(node) > _DEEPEST:
        return long_sums.lower(node, conv, functools.partial(lower, keep_order=keep_order))
    if keep_order and tiny_images.suits(node, conv):  # Inside a network it would cost its epilogue a step.
        return tiny_images.lower(node, conv)
    return gemm.lower_conv(node, conv)


def _along_width(node: Node) -> Node:
    conv = node.primitive
    assert isinstance(conv, Conv)
    return direct_nchw.lower_conv(node, conv, False, node.inputs[0]) or gemm.lower_conv(node, conv)


def _channels_first(node: Node, conv: Conv) -> Node | None:
    """A dense convolution with vectors along the pixels, unless transposing both ways is quicker."""
    (x, w), lanes, last = node.inputs, lanes_for(node.dtype), conv.windows[-1]
    is_pointwise = all(window.is_pointwise for window in conv.windows)
    row = math.prod(node.shape[2:]) if is_pointwise else node.shape[-1]
    if row < lanes or 5 * row < 4 * round_up(row, lanes):  # No vector is whole, or a fifth of the lanes idle.
        return None
    if not is_pointwise and all(a.size == 1 and a.padded == a.length for a in conv.windows):
        # A stride only picks pixels. Packing would copy the others too.
        picked = cut(x, {axis: Range(0, a.length, a.stride) for axis, a in enumerate(conv.windows, 2)})
        conv = replace(conv, windows=tuple(Window(length, 1) for length in picked.shape[2:]))
        return _channels_first(apply(conv, in_order(picked), w), conv)
    # A tile reads about two cache lines of each packed row, and wants them all in L1.
    packed_rows = w.shape[1] * conv.taps // last.size * min(last.stride, last.size)
    slowness = _NCHW_SLOWNESS[packed_rows * 2 * CACHE_LINE > 3 * L1_BYTES // 2]
    inputs, outputs = w.shape[1], w.shape[0] // conv.groups
    # For a GEMM these elements of each pixel would be moved. A strided x is gathered either way.
    moved = inputs if is_pointwise else outputs + inputs * (last.stride == 1)
    # Its columns are whole vectors, and a tile of one vector takes as long as one and a half.
    columns = outputs if is_pointwise else max(round_up(outputs, lanes), 3 * lanes // 2)
    gemm_cost = (inputs * conv.taps * columns + _MOVE_COST * lanes * moved) * row
    # A row of results packs each phase of the rows that a stride spans, at each depth of the window.
    phases = math.prod(a.stride for a in conv.windows[-2:]) * math.prod(a.size for a in conv.windows[:-2])
    packing = _ROW_COST * lanes * inputs * phases
    if slowness * inputs * conv.taps * outputs * round_up(row, lanes) + 100 * packing <= 100 * gemm_cost:
        return direct_nchw.lower_conv(node, conv, True, x)
    if not is_pointwise:
        return None
    matrices = reshape(w, (conv.groups, w.shape[0] // conv.groups, w.shape[1]))
    pixels = reshape(x, (x.shape[0], conv.groups, w.shape[1], row))
    return reshape(gemm.lower_matmul(apply(Matmul(), matrices, pixels)), node.shape)


def _needs_nchw(x: Node, conv: Convolution, outputs: int) -> bool:
    """Whether vectors of channels would be mostly empty. With few taps that beats transposing the input."""
    if conv.dot or not has_few_channels(outputs * conv.groups, x.dtype):
        return False
    return is_channels_first(x) or x.shape[1] < lanes_for(x.dtype) or conv.taps >= 4


def _fills_one_vector(x: Node, conv: Convolution, outputs: int) -> bool:
    """Whether a GEMM would load a value for each multiply-add, which costs more than transposing."""
    lanes, last = lanes_for(x.dtype), conv.windows[-1]
    if conv.dot or conv.groups > 1 or outputs > min(lanes, _NARROW):
        return False
    return conv.taps >= 9 and last.stride == 1 and last.outputs >= 3 * lanes


def _for_nchw(x: Node) -> Node:
    """The kernel's own packing gathers a few channels well, and a transposing step many."""
    return x if is_channels_first(x) or x.shape[1] <= 4 or x.nbytes > _MOST_COPIED else in_order(x)


def _grad_input(node: Node, conv: ConvGradInput, name: str, keep_order: bool) -> Node:
    (dy, w), last = node.inputs, conv.windows[-1]
    inputs, outputs = w.shape[0] // conv.groups, w.shape[1]
    is_narrow = depthwise.suits(conv.groups, inputs, outputs, lanes_for(node.dtype))
    conv = conv if is_narrow else transposed.without_overlap(conv)  # The depthwise kernel skips padding.
    if any(window.stride > 1 for window in conv.windows):
        tile_covers_phases = last.stride == 1 or (last.dilation == 1 and last.stride <= _MOST_INPUT_DILATION)
        needs_nchw = _needs_nchw(dy, conv, outputs)
        if is_narrow and tile_covers_phases and not needs_nchw and name in ("auto", "direct"):
            flips = {axis: Range(w.shape[axis]).reversed() for axis in range(2, w.ndim)}
            w = cut(transposed.swapped(w, conv.groups), flips)
            axes = list(map(DepthwiseAxis.transposed, conv.windows))
            return depthwise.lower_conv(node, dy, w, axes, conv.groups, keep_order)
        if not transposed.is_sub_pixel(conv, w):
            # One copy for all the phases. Channels-last, each of them writes whole runs of memory.
            dy, keep_order = (_for_nchw(dy), keep_order) if needs_nchw else (with_channels_inside(dy), False)
            if not (is_narrow or needs_nchw or w.is_constant) and conv.taps > 4 and w.strides[1] != 1:
                # Likewise for the weights, of which each phase would else gather its own, one by one.
                node = apply(conv, node.inputs[0], in_order(w, (*range(2, w.ndim), 0, 1)))
    again = functools.partial(lower, keep_order=keep_order)
    return transposed.lower(node, conv, dy, again, resample.lower, keep_order)


def _grad_weight(node: Node, conv: ConvGradWeight) -> Node:
    (dy, x), inputs, outputs = node.inputs, node.shape[1], node.shape[0] // conv.groups
    lanes = lanes_for(node.dtype)
    if fully_connected.suits_grad_weight(node, conv):
        return fully_connected.lower_grad_weight(node, conv)
    if few_outputs.suits(conv, x, outputs) and not is_channels_first(x):
        return few_outputs.lower_grad_weight(node)
    if few_outputs.has_short_rows(node, conv):
        return few_outputs.lower_as_depthwise(node, conv)
    is_shallow = conv.groups == 1 and not conv.dot and inputs * conv.taps < _FEW_WEIGHTS
    along_width = (
        _needs_nchw(x, conv, outputs)
        or _fills_one_vector(x, conv, outputs)
        or (is_shallow and is_channels_first(dy) and dy.shape[-1] >= 4 * lanes)
    )
    if along_width and (dw := direct_nchw.lower_grad_weight(node, conv, _for_nchw(x))):
        return dw
    if depthwise.suits(conv.groups, inputs, outputs, lanes):
        return depthwise_gradient.lower(node, conv)
    if outer_product.suits(node, conv):
        return outer_product.lower(node, conv)
    if trimming.is_worth_halving(conv):  # The GEMM pads x in memory.
        return trimming.halved(node, conv, functools.partial(lower, keep_order=False))
    return gemm_gradient.lower(node, conv)
