"""The mel scale of pitch."""

from __future__ import annotations

import math
import warnings

import numpy as np

from ..ir.node import Host
from .windows import whole_number

# Slaney's scale is linear up to 15 mels at 1 kHz. From there each 27 mels multiply the frequency by 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


def _to_mels(hertz: float, scale: str) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hertz / 700)
    ratio = hertz / _KNEE_HERTZ
    return _KNEE_MELS * ratio if ratio < 1 else _KNEE_MELS + math.log(ratio) / _LOG_STEP


def _to_hertz(mels: Host, scale: str) -> Host:
    if scale == "htk":
        return 700 * (10 ** (mels / 2595) - 1)
    return _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    )


def mel_filterbank(
    n_freqs: int,
    f_min: float,
    f_max: float,
    n_mels: int,
    sample_rate: int,
    *,
    norm: str | None = None,
    mel_scale: str = "htk",
) -> Host:
    """Triangular filters in a float32 matrix (n_freqs, n_mels), as from torchaudio's `melscale_fbanks`.

    Their peaks are 1, or with `norm="slaney"` their areas in hertz. `mel_scale` is "htk" or "slaney".
    """
    if norm not in (None, "slaney"):
        raise ValueError(f"norm={norm!r} is unknown: use None or 'slaney'")
    if mel_scale not in ("htk", "slaney"):
        raise ValueError(f"mel_scale={mel_scale!r} is unknown: use 'htk' or 'slaney'")
    if not 0 <= f_min < f_max < math.inf:
        raise ValueError(f"mel_filterbank needs 0 <= f_min < f_max, both finite, not {f_min} and {f_max}")
    highest = whole_number(sample_rate, "sample_rate", 2) // 2
    bins = np.linspace(0, highest, whole_number(n_freqs, "n_freqs", 1))[:, None]
    edges = _to_mels(f_min, mel_scale), _to_mels(f_max, mel_scale)
    corners = _to_hertz(np.linspace(*edges, whole_number(n_mels, "n_mels", 1) + 2), mel_scale)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    filters: Host = np.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clip(0)
    if not filters.any(0).all():
        message = f"some of the {n_mels} mel filters hold none of the {n_freqs} bins: use fewer, or more bins"
        warnings.warn(message, stacklevel=2)
    return (filters * (2 / (right - left)) if norm else filters).astype(np.float32)
