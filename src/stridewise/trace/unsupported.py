"""The errors for what traced arrays lack of NumPy, each with a way round."""

from __future__ import annotations

from ..errors import TracingError

_OTHERWISE = "compose it from what they have, or call it outside the function and pass the result in"

# A remedy, and the names that it is for. A name that ends in a dot stands for a module.
_REMEDIES = {
    "its shape depends on values, so keep every element with np.where, or call it outside the function": (
        "unique unique_all unique_counts unique_inverse unique_values extract compress trim_zeros "
        "intersect1d setdiff1d union1d setxor1d"
    ),
    "count into a fixed number of bins with sw.scatter, or np.add.at on np.zeros_like(x, shape=bins)": (
        "bincount histogram histogram2d histogramdd add.reduceat"
    ),
    "use sw.conv, on arrays of shape (batch, channels, length)": "convolve correlate",
    "write the function on whole arrays with `axis=`, or loop and np.stack the results": (
        "apply_along_axis apply_over_axes piecewise"
    ),
    "join slices with np.concatenate": "insert block resize",
    "assign to an index, as in `x[indices] = values` or `x[mask] = 0`": "put putmask place flat itemset",
    "use np.select or np.take_along_axis": "choose",
    "use np.argsort on each key in turn, which is stable": "lexsort",
    "replace the NaNs with np.nan_to_num first": "nanargmax nanargmin nanmedian nanquantile nanpercentile",
    "use start + (stop - start) * np.linspace(0, 1, num)": "linspace",
    "use x * np.exp2(n), or np.floor(np.log2(abs(x)))": "ldexp frexp",
    "use np.log(np.cumsum(np.exp(x - x.max()))) + x.max()": "logaddexp.accumulate",
    "multiply with @": "linalg.matrix_power",
    "there are no factorisations, so call it outside the function and pass the result in": "linalg.",
    "there are no complex numbers, so use sw.stft, or multiply by tables of sines and cosines": "fft.",
    "use sw.sigmoid": "expit",
    "convert with astype, since a traced array has no bytes": "view tobytes data ctypes",
    "plans choose their own layouts": "strides flags base",
}


def _remedy(name: str) -> str:
    wanted = name, f"{name.partition('.')[0]}."
    found = (remedy for key in wanted for remedy, names in _REMEDIES.items() if key in names.split())
    return next(found, _OTHERWISE)


def missing(name: str) -> TracingError:
    short = name.removeprefix("numpy.").removeprefix("the ufunc ")
    return TracingError(f"{name} is not available on traced arrays: {_remedy(short)}")


def missing_attribute(name: str) -> AttributeError:
    remedy = "" if name.startswith("_") else f": {_remedy(name)}"  # Libraries probe for those all the time.
    return AttributeError(f"`{name}` is not available on traced arrays{remedy}")
