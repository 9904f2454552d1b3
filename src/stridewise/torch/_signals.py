"""Rules for spectra and affine grids, and the rewrite that takes complex tensors out of their way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph

import stridewise as sw
from stridewise.frontend import Array
from stridewise.torch._examples import example
from stridewise.torch._rules import translates


def stft_parts(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.view_as_real(torch.stft(*args, **kwargs))


def stft_abs(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.stft(*args, **kwargs).abs()


def istft_parts(parts: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.istft(torch.view_as_complex(parts), *args, **kwargs)


# For each inner call and the outer one that takes its complex result, the function that does both.
_JOINED: dict[tuple[Any, Any], Any] = {
    (torch.stft, torch.view_as_real): stft_parts,
    (torch.stft, torch.abs): stft_abs,
    (torch.stft, "abs"): stft_abs,
    (torch.view_as_complex, torch.istft): istft_parts,
}


def hide_complex(graph: Graph) -> None:
    """Makes one call of two neighbours, where the second is the only one to see a complex tensor."""
    for outer in list(graph.nodes):
        inner = outer.prev
        if not (outer.args and outer.args[0] is inner and len(inner.users) == 1 and inner.args):
            continue
        joined = _JOINED.get((inner.target, outer.target))
        if joined and example(inner).is_complex() and "out" not in outer.kwargs:
            outer.op, outer.target = "call_function", joined
            outer.args, outer.kwargs = (*inner.args, *outer.args[1:]), {**inner.kwargs, **outer.kwargs}
            graph.erase_node(inner)


@translates("stft", only="functional", also=stft_parts)
def _stft(
    input: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Array:
    options: Any = {"center": center, "pad_mode": pad_mode, "normalized": normalized}
    return sw.stft(input, n_fft, hop_length, win_length, window, onesided=onesided is not False, **options)


@translates("stft", only="functional", also=stft_abs)
def _stft_abs(*args: Any, **kwargs: Any) -> Array:
    return np.linalg.norm(_stft(*args, **kwargs), axis=-1)


@translates("istft", only="functional", also=istft_parts)
def _istft(
    input: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Array:
    options: Any = {"center": center, "normalized": normalized, "onesided": onesided, "length": length}
    return sw.istft(input, n_fft, hop_length, win_length, window, **options)


@translates("affine_grid")
def _affine_grid(theta: Array, size: Sequence[int], align_corners: bool | None = None) -> Array:
    return sw.affine_grid(theta, tuple(size), align_corners=bool(align_corners))
