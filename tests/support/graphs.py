"""Random graphs over every public operation, NumPy's functions and views.

A graph grows a node at a time, beside the reference's value of each. A *recipe* takes the graph and a value,
and gives a function and its further operands: new weights, or earlier values that fit.
"""

import math
from functools import partial

import numpy as np
from common import laid_out, pick

import stridewise as sw

_MOST_ELEMENTS = 60_000


class Graph:
    def __init__(self, rng, dtype, size, first=None):
        """`first` names a recipe that it must have."""
        self.rng, self.dtype = rng, dtype
        self.values, self._arguments, self._nodes, self._activations = [], [], [], []
        self._activations.append(self._leaf(rng.standard_normal(self._first_shape()), is_argument=True))
        self._at = int(rng.integers(min(size, 3)))
        for _ in range(100 * size):
            is_due = first and len(self._nodes) >= self._at
            if self._grow(first if is_due and rng.integers(4) else self.pick(*self.pick(*FAMILIES))) == first:
                first = None
            if len(self._nodes) >= size and not first:
                break
        self.lacks = first
        self._results = [self._activations[-1], *rng.choice(self._activations, rng.integers(3))]

    @property
    def arguments(self):
        return [self.values[number] for number in self._arguments]

    def __call__(self, *arguments):
        values = dict(enumerate(self.values)) | dict(zip(self._arguments, arguments))
        for number, _, function, operands in self._nodes:
            values[number] = function(*(values[operand] for operand in operands))
        return [values[number] for number in self._results]

    def __str__(self):
        lines = [f"v{n} = argument {self.values[n].shape} {self.values[n].strides}" for n in self._arguments]
        for number, name, function, operands in self._nodes:
            options = getattr(function, "keywords", "")
            lines.append(f"v{number} {self.values[number].shape} = {name} of {operands} {options}")
        return "\n".join([*lines, f"results {[*map(int, self._results)]} in {np.dtype(self.dtype)}"])

    def pick(self, *options):
        return pick(self.rng, *options)

    def flag(self):
        return bool(self.rng.integers(2))

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def axes(self, x):
        some = tuple(axis for axis in range(x.ndim) if self.flag())
        return self.pick(some, some, tuple(range(2, x.ndim)), (0, *range(2, x.ndim)), (-1,)) or None

    def weights(self, *shape, terms=1):
        return self._leaf(self.rng.standard_normal(shape) / math.sqrt(terms), self.flag())

    def positive(self, *shape):
        return self._leaf(self.rng.uniform(0.5, 2, shape), self.flag())

    def beside(self, x, same=False):
        """An earlier value that has the shape of `x` or broadcasts with it, or else a new one."""
        fitting = [n for n in self._activations if _fits(self.values[n].shape, x.shape, same)]
        if others := [n for n in fitting if self.values[n] is not x or not self.rng.integers(4)]:
            return self.pick(*others)
        return self.weights(*(length if same or self.flag() else 1 for length in x.shape))

    def _first_shape(self):
        rank = self.pick(1, 2, 2, 2, 3)
        lengths = [self.pick(1, 2, 4, 6, *[(17, 40, 300), (9, 12, 19), (5,)][rank - 1]) for _ in range(rank)]
        return self.pick(1, 2, 3), self.pick(1, 2, 3, 4, 8, 16, 20, 36), *lengths

    def _admit(self, function, operands, leaves):
        """Raises ShapeError to refuse a node. The values from `leaves` on were made for it."""

    def _leaf(self, values, is_argument):
        self.values.append(laid_out(self.rng, values.astype(self.dtype), self.pick("first", "last", None)))
        self._arguments += [len(self.values) - 1] * is_argument
        return len(self.values) - 1

    def _grow(self, name):
        """Returns the name, unless the recipe does not suit the value that it was given."""
        source = self._activations[-self.pick(1, 1, 1, 1, self.rng.integers(len(self._activations)) + 1)]
        x, leaves = self.values[source], len(self.values)
        try:
            if name in SPATIAL and not 3 <= x.ndim <= 5:
                raise sw.ShapeError
            function, *operands = RECIPES[name](self, x)
            operands = [source, *operands]
            y = sw.compile(function, reference=True)(*(self.values[operand] for operand in operands))
            if not (0 < y.size <= _MOST_ELEMENTS and y.ndim and y.dtype == self.dtype and abs(y).max() < 100):
                raise sw.ShapeError
            self._admit(function, operands, leaves)
        except sw.ShapeError:
            del self.values[leaves:]
            self._arguments = [number for number in self._arguments if number < leaves]
            return ""
        self._nodes.append((len(self.values), name, function, operands))
        self._activations.append(len(self.values))
        self.values.append(y)
        return name


def having(rng, recipe, size, kind=Graph):
    """A graph with that recipe in it. Not every first value suits every recipe."""
    graphs = (kind(rng, pick(rng, np.float32, np.float64), size, recipe) for _ in range(50))
    return next(graph for graph in graphs if not graph.lacks)


def _fits(a, b, same):
    return a == b if same else all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1]))


def _call(function, *operands, **options):
    return partial(function, **options), *operands


def _plain(function):
    return lambda g, x: [function]


def _binary(function):
    return lambda g, x: [function, g.beside(x)]


def _each(g, x, *options):
    """One for each spatial axis."""
    return tuple(g.pick(*options) for _ in x.shape[2:])


def _divisor(g, n):
    return g.pick(*(d for d in range(1, n + 1) if n % d == 0))


def _geometry(g, x):
    """Outputs and inputs of a group, a window, and the options of a convolution."""
    groups = g.pick(1, 1, x.shape[1], _divisor(g, x.shape[1]))
    window = g.pick(_each(g, x, 1), _each(g, x, 3), _each(g, x, 1, 2, 3, 5))
    options = {"stride": g.pick(1, 1, _each(g, x, 1, 2, 3)), "dilation": g.pick(1, 1, 1, 2), "groups": groups}
    options |= {"padding": g.pick("same", "same", 0, 1), "flip_kernel": g.flag()}
    inputs = x.shape[1] // groups
    return g.pick(inputs, inputs, 1, 2, 5, 16), inputs, window, options


def _conv(g, x, algorithm="auto"):
    outputs, inputs, window, options = _geometry(g, x)
    if algorithm == "winograd":
        window, options = (3,) * len(window), options | {"stride": 1, "dilation": 1}
    outputs *= options["groups"]
    w = g.weights(outputs, inputs, *window, terms=inputs * math.prod(window))
    if algorithm not in ["auto", *sw.conv_algorithms(x, g.values[w], **options)]:
        raise sw.ShapeError
    options |= {"activation": g.pick(None, None, "relu", "silu"), "algorithm": algorithm}
    if min(x.shape[2:]) > 4:
        options["padding_mode"] = g.pick("zeros", "zeros", "zeros", "reflect", "circular", "replicate")
    return _call(sw.conv, w, *([g.weights(outputs)] if g.flag() else []), **options)


def _conv_transpose(g, x):
    outputs, inputs, window, options = _geometry(g, x)
    w = g.weights(x.shape[1], outputs, *window, terms=inputs * math.prod(window))
    return _call(sw.conv_transpose, w, g.weights(outputs * options["groups"]), **options)


def _conv_grad_input(g, dy):
    outputs, inputs, window, options = _geometry(g, dy)
    options |= {"padding": "same", "stride": (stride := g.pick(1, 2))}
    shape = len(dy), outputs * options["groups"], *(n * stride for n in dy.shape[2:])
    w = g.weights(dy.shape[1], outputs, *window, terms=inputs * math.prod(window))
    return _call(sw.conv_grad_input, w, input_shape=shape, **options)


def _conv_grad_weight(g, dy):
    _, inputs, window, options = _geometry(g, dy)
    options |= {"padding": "same", "stride": 1, "weight_shape": (dy.shape[1], inputs, *window)}
    terms = dy.size // dy.shape[1]
    return _call(lambda *a, **k: sw.conv_grad_weight(*a, **k) / terms, g.beside(dy, same=True), **options)


def _pool(function, g, x, **options):
    window = g.pick(_each(g, x, 2), _each(g, x, 3), _each(g, x, 1, 2, 3))
    options |= g.pick({"stride": g.pick(1, 2), "padding": "same"}, {"ceil_mode": g.flag()})
    return _call(function, kernel_size=window, **options)


def _upsample(g, x):
    mode = g.pick("nearest", "nearest-exact", "linear", "cubic", "area")
    options = {"align_corners": g.flag(), "antialias": g.flag()} if mode in ("linear", "cubic") else {}
    size = g.pick({"scale_factor": g.pick(2, 1.5)}, {"size": _each(g, x, 1, 3, 8, 13)})
    return _call(sw.upsample, mode=mode, **size, **options)


def _grid_sample(g, x):
    grid = g.weights(len(x), *_each(g, x, 2, 5, 9), x.ndim - 2, terms=2)
    mode = g.pick("bilinear", "nearest", "bicubic" if x.ndim == 4 else "bilinear")
    padding_mode = g.pick("zeros", "border", "reflection")
    return _call(sw.grid_sample, grid, mode=mode, padding_mode=padding_mode, align_corners=g.flag())


def _fold(g, x):
    options = {"kernel_size": _each(g, x, 1, 2, 3), "stride": g.pick(1, 2), "padding": g.pick(0, 1)}
    return _call(lambda x, **k: sw.fold(sw.tanh(sw.unfold(x, **k)), x.shape[2:], **k), **options)


def _pad(g, x):
    widths = [(g.pick(0, 0, 1, 2) % n, g.pick(0, 0, 1, 3) % n) for n in x.shape]
    return _call(sw.pad, pad_width=widths, mode=g.pick("constant", "edge", "wrap", "reflect", "symmetric"))


def _per_channel(g, x):
    return g.weights(x.shape[1]), g.weights(x.shape[1])


def _batch_norm_train(g, x):
    def normalise(x, *arrays):
        y, mean, variance = sw.batch_norm_train(x, *arrays)
        return y + (mean * variance).reshape(-1, *[1] * (x.ndim - 2))

    return normalise, g.weights(x.shape[1]), g.positive(x.shape[1]), *_per_channel(g, x)


def _layer_norm(g, x):
    shape = x.shape[g.axis(x) :]
    return lambda x, w, b: sw.layer_norm(x, shape, w, b), g.weights(*shape), g.weights(*shape)


def _cross_entropy(g, x):
    labels = g.rng.integers(x.shape[1], size=(len(x), *x.shape[2:]))
    options = {"label_smoothing": g.pick(0.0, 0.1), "reduction": g.pick("none", "mean")}
    return _call(lambda x, **k: sw.cross_entropy(x, labels, **k)[None], **options)


def _stft(g, x):
    points = g.pick(4, 6, 9)
    options = {"n_fft": points, "hop_length": g.pick(1, 2, 5), "center": g.flag(), "onesided": g.flag()}
    return _call(lambda x, window, **k: sw.stft(x, window=window, **k), g.positive(points), **options)


def _istft(g, x):
    def filtered(x, window, **options):
        return sw.istft(sw.tanh(sw.stft(x, **options)), window=window, **options)

    return _call(filtered, g.positive(points := g.pick(4, 6, 9)), n_fft=points, hop_length=g.pick(1, 2, 3))


def _ctc_loss(g, x):
    targets = g.rng.integers(x.shape[1], size=(len(x), 3))

    def loss(x):
        log_probs = sw.log_softmax(x.reshape(*x.shape[:2], -1).transpose(2, 0, 1))
        steps, labels = (
            np.minimum(np.arange(len(targets)) + 5, log_probs.shape[0]),
            np.arange(len(targets)) % 3 + 1,
        )
        return sw.ctc_loss(log_probs, targets, steps, labels, reduction="none", zero_infinity=True)

    return [loss]


def _rotate(g, x):
    options = {"interpolation": g.pick("bilinear", "bicubic"), "fill": g.pick(None, 0.5)}
    return _call(lambda x, angle, **k: sw.rotate(x, angle * 50, **k), g.weights(len(x)), **options)


def _affine_grid(g, x):
    def warp(x, theta, **options):
        theta = np.zeros_like(x, shape=theta.shape) + theta  # So that a constant is traced with x, not run.
        return sw.grid_sample(x, sw.affine_grid(theta, x.shape, **options), **options)

    return _call(warp, g.weights(len(x), x.ndim - 2, x.ndim - 1, terms=2), align_corners=g.flag())


def _take(g, x):
    axis = g.axis(x)
    indices = g.rng.integers(x.shape[axis], size=g.pick(1, 7, x.shape[axis]))
    return _call(lambda x, axis: sw.take(x, indices, axis), axis=axis)


def _scatter(g, x):
    axis, size = g.axis(x), g.pick(1, 3, 9)
    indices = g.rng.integers(size, size=x.shape[axis])
    reduce = g.pick("sum", "mean", "max", "min", "prod")
    return _call(lambda x, **k: sw.scatter(x, indices, **k), size=size, axis=axis, reduce=reduce)


def _reduction(function):
    return lambda g, x: _call(function, axis=g.axes(x), keepdims=g.pick(True, True, False))


def _against(reduce, combine):
    """A value with a reduction of itself, as norms are written by hand."""
    return lambda g, x: _call(lambda x, axis: combine(x, reduce(x, axis, keepdims=True)), axis=g.axes(x))


def _slice(g, x):
    cuts = slice(1, None), slice(-1), slice(None, None, 2), slice(None, None, -1), slice(None, None, -3), 0
    index = tuple(g.pick(*cuts) if not g.rng.integers(3) else slice(None) for _ in x.shape)
    return _call(lambda x, index: x[index], index=index)


def _reshape(g, x):
    shape = [_divisor(g, x.size)]
    for _ in range(g.pick(0, 1, 2, 2)):
        shape.append(_divisor(g, x.size // math.prod(shape)))
    shape = g.pick((*shape, -1), (*x.shape[:2], -1), (len(x), -1), (*x.shape[:-1], 1, -1))
    return _call(lambda x, shape: x.reshape(shape), shape=shape)


def _join(function):
    def recipe(g, x):
        others = [g.beside(x, same=True) for _ in range(g.pick(1, 1, 2))]
        return _call(lambda *parts, axis: function(parts, axis), *others, axis=g.axis(x))

    return recipe


def _split(g, x):
    def swap_halves(x, axis):
        a, b = np.split(x, [x.shape[axis] // 2], axis)
        return np.concatenate([sw.relu(b), a * 2], axis)

    return _call(swap_halves, axis=g.axis(x))


def _matmul(g, x):
    if x.ndim > 1 and g.flag():
        return lambda a, b: sw.matmul(a, b.mT) / a.shape[-1], g.beside(x, same=True)
    return sw.matmul, g.weights(x.shape[-1], g.pick(1, 5, 24, x.shape[-1]), terms=x.shape[-1])


def _attention(g, x):
    def spelled_out(q, k, v):
        return sw.softmax(q @ k.mT * 0.3, -1) @ v

    if x.ndim < 2:
        raise sw.ShapeError
    fused = partial(sw.scaled_dot_product_attention, is_causal=g.flag())
    return g.pick(fused, fused, spelled_out), g.beside(x, same=True), g.beside(x, same=True)


CONVOLUTIONS = {
    "conv": _conv,
    **{name: partial(_conv, algorithm=name) for name in ("direct", "winograd", "fft")},
    "unfolded": partial(_conv, algorithm="matmul"),
    "conv_transpose": _conv_transpose,
    "conv_grad_input": _conv_grad_input,
    "conv_grad_weight": _conv_grad_weight,
}
WINDOWS = {
    "max_pool": partial(_pool, sw.max_pool),
    "avg_pool": lambda g, x: _pool(sw.avg_pool, g, x, count_include_pad=g.flag()),
    "lp_pool": partial(_pool, lambda x, **options: sw.lp_pool(abs(x) + 0.1, 2, **options)),
    "adaptive_avg_pool": lambda g, x: _call(sw.adaptive_avg_pool, output_size=_each(g, x, 1, 2, 5)),
    "adaptive_max_pool": lambda g, x: _call(sw.adaptive_max_pool, output_size=_each(g, x, 1, 2, 5)),
    "upsample": _upsample,
    "grid_sample": _grid_sample,
    "affine_grid": _affine_grid,
    "rotate": _rotate,
    "stft": _stft,
    "istft": _istft,
    "spectrogram": lambda g, x: _call(sw.spectrogram, n_fft=g.pick(4, 7), normalized=True),
    "pixel_shuffle": lambda g, x: _call(sw.pixel_shuffle, factor=2),
    "pixel_unshuffle": lambda g, x: _call(sw.pixel_unshuffle, factor=g.pick(2, 3)),
    "unfold": lambda g, x: _call(sw.unfold, kernel_size=_each(g, x, 1, 2, 3), stride=g.pick(1, 2)),
    "fold": _fold,
}
CHANNELS = {
    "batch_norm": lambda g, x: [
        sw.batch_norm,
        g.weights(c := x.shape[1]),
        g.positive(c),
        *_per_channel(g, x),
    ],
    "batch_norm_train": _batch_norm_train,
    "instance_norm": lambda g, x: [sw.instance_norm, *_per_channel(g, x)],
    "group_norm": lambda g, x: _call(
        lambda x, w, b, groups: sw.group_norm(x, groups, w, b),
        *_per_channel(g, x),
        groups=_divisor(g, x.shape[1]),
    ),
    "prelu": lambda g, x: [sw.prelu, g.weights(x.shape[1])],
    "cross_entropy": _cross_entropy,
    "ctc_loss": _ctc_loss,
}
REDUCTIONS = {
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "var", "max", "min")},
    "prod": _reduction(lambda x, **options: np.prod(1 + np.tanh(x) / 50, **options)),
    "centre": _against(np.mean, np.subtract),
    "gate": _against(np.mean, lambda x, mean: x * sw.sigmoid(mean)),
    "scale": _against(np.var, lambda x, variance: x / np.sqrt(variance + 0.1)),
    "shift": _against(np.max, np.subtract),
    "argmax": lambda g, x: _call(
        lambda x, axis: x + x.argmax(axis, keepdims=True).astype(x.dtype), axis=g.axis(x)
    ),
    "softmax": lambda g, x: _call(sw.softmax, axis=g.axis(x)),
    "log_softmax": lambda g, x: _call(sw.log_softmax, axis=g.axis(x)),
    "logsumexp": lambda g, x: _call(sw.logsumexp, axis=g.axis(x), keepdims=True),
    "layer_norm": _layer_norm,
    "rms_norm": lambda g, x: [lambda x, w: sw.rms_norm(x, w.shape, w), g.weights(*x.shape[g.axis(x) :])],
}
_ACTIVATIONS = """celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu
    sigmoid silu softplus softsign tanh hardshrink softshrink tanhshrink"""
UNARY = {
    **{name: _plain(getattr(sw, name)) for name in _ACTIVATIONS.split()},
    **{name: _plain(getattr(np, name)) for name in ("exp", "absolute", "negative", "square", "floor")},
    "log": _plain(lambda x: np.log(x * x + 1)),
    "affine": _plain(lambda x: x * 0.7 + 0.3),
    "clip": _plain(lambda x: x.clip(-0.45, 0.85)),
    "astype": _plain(lambda x: (x.astype(np.float64) / 3).astype(x.dtype) + (x > 0.1)),
    "threshold": lambda g, x: _call(sw.threshold, threshold=0.3, value=-1.0),
    "rrelu": lambda g, x: _call(sw.rrelu, seed=g.pick(None, 1)),
    "glu": lambda g, x: _call(sw.glu, axis=g.axis(x)),
    "dropout": lambda g, x: _call(sw.dropout, p=0.3, seed=g.pick(0, 1)),
}
BINARY = {
    **{name: _binary(getattr(np, name)) for name in ("add", "subtract", "multiply", "maximum", "minimum")},
    "divide": _binary(lambda a, b: a / (b * b + 1)),
    "power": _binary(lambda a, b: (abs(a) + 0.5) ** np.tanh(b)),
    "where": _binary(lambda a, b: np.where(a > b + 0.1, a, -b)),
}
MOVES = {
    "slice": _slice,
    "reshape": _reshape,
    "transpose": lambda g, x: _call(np.transpose, axes=g.rng.permutation(x.ndim).tolist()),
    "flip": lambda g, x: _call(np.flip, axis=g.axes(x)),
    "broadcast_to": lambda g, x: _call(
        np.broadcast_to, shape=[n if n > 1 else g.pick(1, 5) for n in x.shape]
    ),
    "diff": lambda g, x: _call(np.diff, axis=g.axis(x)),
    "concatenate": _join(np.concatenate),
    "stack": _join(np.stack),
    "split": _split,
    "pad": _pad,
    "take": _take,
    "scatter": _scatter,
    "matmul": _matmul,
    "scaled_dot_product_attention": _attention,
    "linear": lambda g, x: [
        sw.linear,
        g.weights(n := g.pick(3, 20), k := x.shape[-1], terms=k),
        g.weights(n),
    ],
}
SPATIAL = CONVOLUTIONS | WINDOWS | CHANNELS
RECIPES = SPATIAL | REDUCTIONS | UNARY | BINARY | MOVES
# Each is as likely as the next.
FAMILIES = CONVOLUTIONS, WINDOWS, CHANNELS, REDUCTIONS, REDUCTIONS, UNARY, BINARY, BINARY, MOVES, MOVES
