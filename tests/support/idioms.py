"""Everyday NumPy, as expressions in the arrays of `arguments`. Each runs on real arrays too."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view  # noqa: F401


def arguments(rng, dtype=np.float64, rows=5):
    """Floats `x`, `y`, `w`, `v` and `t`, and `labels` that name one column for each row of `x`."""
    shapes = {"x": (rows, 4), "y": (rows, 4), "w": (4, 4), "v": (4,), "t": (rows, 3, 4)}
    floats = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    return floats, rng.integers(4, size=rows)


def function(idiom):
    """Statements are separated by semicolons, and the last is the value. It edits copies of the arrays."""
    *statements, value = idiom.split("; ")

    def fn(floats, labels):
        names = globals() | {name: x.copy() for name, x in floats.items()} | {"labels": labels.copy()}
        exec("\n".join(statements), names)
        return eval(value, names)

    return fn


INDEXING = r"""
x[np.arange(len(x)), labels]
w[labels]
w[labels - 4]
x[:, labels]
x[[0, -1, 0]]
x[[]]
x[..., [3, 1]]
t[:, [[0], [2]], [1, 3]]
t[[0, 1], :, [2, 3]]
t[0, :, labels]
t[:, 1, labels]
t[None, [1, 0], ..., None, [0, 3]]
w[labels[0]]
w[labels[:, None], labels]
t[np.ix_([0, 1], [2], [3, 0])]
x[:, np.array([True, False, True, True])]
t[:, np.eye(3, 4, dtype=bool)]
np.take(x, labels, axis=1)
x.take([1, 7, 2])
np.take(v, labels * 3 - 5, mode="wrap"), np.take(v, labels * 3 - 5, mode="clip")
np.take_along_axis(x, labels[:, None], 1)
np.take_along_axis(v[None], np.argsort(x), axis=-1)
np.unravel_index(t.argmax(), t.shape)
np.delete(x, [1, -1], axis=1)
x[x > 0].sum()
x[labels != 9].mean()
(x[x > 0] ** 2).mean()
np.log(x[x > 0]).sum()
(v[0] * np.log(x[x > 0])).sum()
np.mean(x[y > 0] * y[y > 0])
x[x < 0].max(), x[x > 0].min()
x[x > 0].std()
x[labels >= labels.min()].var(0)
(x[labels > 0] @ w + v).max(1).sum()
(x[x > 0] > 0.5).any()
np.where(x[y > 0] > 0, x[y > 0], 0).clip(0, 1).sum()
"""

ASSIGNMENT = r"""
x[0] = 1; x
x[:, 1] = y[:, 2]; x
x[1:, ::-1] = y[:-1]; x
x[:, ::2] = np.sin(y[:, :2]); x[:, 1::2] = np.cos(y[:, :2]); x
x[::-2, ::3] = 7; x
x[...] = v; x
x[0, 0] = 2.5; x[1, 1] += 1; x
x[:, 0] += y[:, 1]; x
x[1:] -= x[:-1].copy(); x
x[[0, 1]] = x[[1, 0]]; x
x[0][1] = v[0]; x
x.T[2] = y[:, 0]; x
x.reshape(-1)[3:9] *= 2; x
x.T.reshape(-1)[3] = 9; x
row = x[1]; x += 1; row
row = x[1]; row *= 2; x
column = x[:, 1]; x[0] = v; column, x
z = x.T.copy(); z.reshape(-1)[1] = 0; z, x
z = np.zeros_like(x); z.ravel()[labels] = 1; z
z = (x.T * 2).copy(); z.ravel()[1] = 0; z.flatten()[2] = 0; z
z = x.copy("F"); z.ravel()[1] = 0; z.T.ravel()[2] = 0; z
first = total = x.sum(); views = total[None], np.broadcast_to(total, 2); total += 1; first, views
for row in w: row /= abs(row).sum(); w
z = np.zeros_like(x); z[np.arange(len(x)), labels] = 1; z
x[np.arange(len(x)), labels] -= 1; x
w[labels] = x; w
w[:, labels] = x.T; w
t[[0, 1], :, [2, 3]] = y[:2, :3]; t
w[[0, 0, 2]] += 1; w
x[x < 0] = 0; x
x[x < 0] *= 0.1; x
x[labels > 1] = v; x
x[:, v > 0] = -1; x
x[labels > 1, 0] = 3; x
x[y > 0] = y[y > 0]; x
m = x > 0; z = np.empty_like(x); z[m] = np.log(x[m]); z[~m] = np.exp(x[~m]); z
w[np.triu(np.ones((4, 4), bool), 1)] = -np.inf; np.exp(w)
w[np.triu_indices(4, 1)] = t[0].ravel()[:6]; w
z = np.zeros_like(w); np.add.at(z, labels, x); z
np.maximum.at(v, labels, x[:, 0]); v
np.subtract.at(w, (labels, labels[::-1]), 1); w
np.put_along_axis(x, labels[:, None], 0, 1); x
np.put_along_axis(x, np.argsort(y)[:, :2], y[:, :2], 1); x
np.fill_diagonal(w, 0); w
np.fill_diagonal(w, v); w
np.copyto(x, y, where=y > 0); x
x.fill(3); x
x.sort(0); x
np.exp(x, out=x); x
np.maximum(x[0], 0, out=x[1]); x
np.divide(x, y, out=np.zeros_like(x), where=y > 0)
np.clip(x, -1, 1, out=x); x
x //= 0.3; y %= 0.7; x, y
labels <<= 2; labels %= 3; labels
labels[0] = 2.9; labels
h = np.zeros_like(w); h[0] = v; for i in range(1, 4): h[i] = np.tanh(h[i - 1] @ w); h
h = np.zeros((4, 4), x.dtype, like=x); for i in range(3): h[i : i + 2] += w[i]; h
for i in range(4): w[i, i] = v[i] + w[i - 1].sum(); w
"""

MAKING = r"""
np.zeros_like(x), np.ones_like(labels), np.full_like(x, 2.5), np.full_like(labels, 2.5)
np.zeros_like(x, bool, shape=(2, 0)), np.full_like(x, v[0])
np.ones(3, like=x), np.full((2, 2), v[0], like=x), np.arange(4, like=x), np.eye(4, like=x)[labels]
np.array([[v[0], -v[1]], [v[1], v[0]]], like=v)
np.asarray(w.sum(), like=x) + np.copy(x)
(labels[:, None] == np.arange(4)).astype(x.dtype)
"""

SHAPES = r"""
np.moveaxis(t, 0, -1), np.moveaxis(t, (0, 1), (2, 0))
np.stack([x, y], -1), np.hstack([x, y]), np.vstack([x, v]), np.dstack([x, y])
np.column_stack([labels, x]), np.append(x, v), np.append(x, [v.sum()][0]), np.hstack([v, 1])
np.concatenate([x, np.ones((1, 4), np.float32)], dtype=np.float32)
np.split(x, 2, axis=1), np.split(x, [1, 3]), np.array_split(x, 3), np.hsplit(x, 4), np.vsplit(w, 2)
np.roll(x, 1), np.roll(x, -2, 0), np.roll(t, (1, 9), (1, 2)), np.roll(x, 0, 1), np.roll(x[:0], 1, 0)
np.roll(x, labels[0], 1)
np.tile(v, 2), np.tile(x, (2, 1, 3)), np.tile(t, (2, 0))
np.repeat(x, 2), x.repeat(3, axis=0), np.repeat(v, [1, 0, 2, 3]), np.repeat(x, 0, 1)
np.pad(x, 1), np.pad(x, ((0, 1), (2, 0)), constant_values=-1.5), np.pad(labels, (1, 2), constant_values=7)
np.pad(x, ((1, 2), (2, 1)), constant_values=((1, 2), (3, 4)))
[np.pad(x, [(2, 1), (5, 6)], mode) for mode in ("edge", "wrap", "reflect", "symmetric")]
np.tril(x), np.triu(t, 1), np.tril(x > 0, -1), np.triu(v), np.triu(x, -(2**40))
np.diag(v), np.diag(v, -2), np.diag(x, 1), np.diagflat(w[:2, :2], 1), np.diag(x, 9)
np.trace(x), np.trace(t, 1, 2, 0), t.diagonal(-1, 1, 2)
np.flipud(x), np.fliplr(x), [np.rot90(x, k) for k in range(-1, 3)]
np.atleast_1d(x.sum()), np.atleast_2d(v), np.atleast_3d(x), np.atleast_3d(v)
np.meshgrid(v, x[:, 0]), np.meshgrid(v, labels, indexing="ij", sparse=True), np.broadcast_arrays(x, v)
x.reshape(2, -1, order="F"), t.ravel("F"), np.matrix_transpose(t), t.transpose(np.argsort([2, 0, 1]))
sliding_window_view(x, 3, axis=0), sliding_window_view(x, (2, 2))
"""

PRODUCTS = r"""
np.dot(x, w), x.dot(v), np.dot(v, v), np.dot(x, 2.0), np.dot(t, t.mT), np.dot(np.ones(4, np.float32), w)
np.tensordot(t, w, 1), np.tensordot(t, t, ([0, 2], [0, 2])), np.tensordot(v, x, 0), np.tensordot(x, y)
np.outer(x, v), np.inner(x, t), np.vdot(x, y), np.vecdot(x, y), np.kron(x, v), np.linalg.multi_dot([x, w, v])
np.cross(x[:, :3], v[:3]), np.add.outer(v, x), np.subtract.outer(labels, labels)
np.einsum("ij,jk->ik", x, w), np.einsum("ij,ij->i", x, y), np.einsum("ii", w), np.einsum("ii->i", w)
np.einsum("bqd,bkd->bqk", t, t), np.einsum("...d,de", t, w), np.einsum("ba", x), np.einsum("i,j", v, v)
np.einsum("bi,bj,ij->b", x, y, w, optimize=True), np.einsum(x, [0, 1], w, [1, 2], [2, 0])
np.einsum("ij,ij,->", x[:, :1], y, v[0]), np.einsum("bij,bjk->bik", t[:1], t.mT)
np.einsum("i,i", v[:0], v[:0]), np.einsum("iji->j", t[:4])
labels @ labels, labels[:, None] @ labels[None], (x > 0) @ (w > 1), np.einsum("i,ij", labels, x > 0)
"""

ELEMENTS = r"""
np.sin(x), np.cos(x), np.tan(x), np.sinh(x), np.cosh(x), np.arctan(x), np.arcsinh(x), np.cbrt(x)
np.arcsin(np.tanh(x)), np.arccos(np.tanh(x)), np.arctanh(x / 9), np.arccosh(1.1 + x * x)
np.log2(abs(x)), np.log10(abs(x)), np.exp2(x), np.log2(labels + 1), np.deg2rad(x), np.degrees(x), np.sinc(x)
np.arctan2(x, y), np.hypot(x, v), np.logaddexp(0, x), np.logaddexp2(x, y), np.copysign(x, y), np.signbit(x)
x % 0.3, x // y, 5 % x, divmod(x, y), np.fmod(x, y), np.fmod(labels - 2, -2), np.modf(x * 3), x % y
np.round(x), x.round(2), np.round(x * 100, -1), np.round(labels * 9, -1), np.fix(x), np.heaviside(x, 0.5)
np.float_power(abs(x), y), labels**20, labels**0, np.add(labels, 1, dtype=np.float32)
np.nan_to_num(np.where(y > 0, x, np.nan)), np.nan_to_num(np.where(y > 0, x, np.inf), posinf=9)
np.fmax(np.where(y > 0, x, np.nan), v), np.fmin(x, y), np.isposinf(x), np.isneginf(x)
np.isclose(x, x + y * 1e-5), np.allclose(x, y), np.isclose(labels, 2), np.array_equal(x, x.copy())
np.select([x > 1, x < -1], [y, 0.5], -1), np.clip(v, x, abs(x)), np.where(x > 0, 1, 0.5), np.polyval(v, x)
"""

REDUCTIONS = r"""
x.cumsum(), np.cumsum(x, 0), np.cumsum(t, -1), np.cumsum(x > 0, 1), labels.cumsum(dtype=np.int8)
np.cumprod(x, 1), np.cumprod(x * (y > -0.5), 0), np.cumsum(x[:0]), np.cumsum(x.sum())
np.maximum.accumulate(x), np.minimum.accumulate(x, 1), np.logical_or.accumulate(x > 1, 1)
np.prod(x, 1), x.prod(), np.multiply.reduce(x), np.add.reduce(t, (0, 2)), np.maximum.reduce(x, 1)
np.any(x > 1), (x > -1).all(1), np.all(x, keepdims=True), x[:0].any(0), x[:0].all()
np.logaddexp.reduce(x * 500, axis=1, keepdims=True), np.logaddexp.reduce(x), np.logaddexp.reduce(x[:0])
x.sum(1, where=v > 0, initial=2), x.mean(where=y > 0), x.max(1, where=y > 0, initial=-9), x[:0].min(initial=1)
np.var(x, 0, ddof=1), x.std(where=y > 0), np.var(x, correction=1), np.ptp(x, 1), np.argmax(t, 1), t.argmin()
np.linalg.norm(x), np.linalg.norm(x, axis=-1, keepdims=True), np.linalg.norm(t), np.linalg.norm(labels)
[np.linalg.norm(x, order, 1) for order in (0, 1, 3, -1, np.inf, -np.inf)]
[np.linalg.norm(t, order, (2, 0)) for order in ("fro", 1, -1, np.inf, -np.inf)]
np.average(x, 1, v * v), np.average(x, weights=y * y, returned=True), np.average(x, 0)
x[0, 1] = x[2, 2] = np.nan; np.nansum(x), np.nanmean(x, 1), np.nanstd(x, 0), np.nanmax(x, 0)
np.count_nonzero(x > 0, 0), np.cov(x.T), np.cov(x[:, 0], y[:, 0], bias=True), np.corrcoef(x, rowvar=False)
np.diff(x, 2, 0), np.diff(x, prepend=0), np.gradient(x), np.gradient(v, 0.5), np.trapezoid(x, v)
"""

SORTING = r"""
np.sort(x), np.sort(t, 0), np.sort(x, None), np.sort(x > 0), np.sort(x)[:, ::-1][:, :2]
np.argsort(x), x.argsort(0), np.argsort(labels, kind="stable"), np.argsort(-x)[:, :2], x[np.argsort(y[:, 0])]
np.partition(x, -2)[:, -2], np.argpartition(x, 1)[:, 1], np.argsort(np.argsort(v))
np.median(x), np.median(t, (0, 1), keepdims=True), np.median(x, 0), np.median(labels)
np.quantile(x, 0.3), np.quantile(t, [0, 0.6, 1], 0), np.percentile(x, 95, axis=1, keepdims=True)
np.searchsorted(np.sort(v), x), np.searchsorted([0, 1, 1, 3], labels, "right"), np.digitize(x, [1, 0, -1])
np.interp(x, np.sort(v), w[0]), np.interp(x, [0, 1], [2, 3], -1, 9), np.isin(labels, [3, 0])
"""

IDIOMS = [
    line
    for group in (INDEXING, ASSIGNMENT, MAKING, SHAPES, PRODUCTS, ELEMENTS, REDUCTIONS, SORTING)
    for line in group.strip().splitlines()
]
