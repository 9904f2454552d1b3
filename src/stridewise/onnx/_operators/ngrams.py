"""Counting the n-grams of integer tokens, on the host."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from stridewise import ShapeError
from stridewise.onnx._limits import reserve
from stridewise.onnx._operators.table import Ints, operator


@operator("TfIdfVectorizer", on_host=True)
def count_ngrams(
    x: np.ndarray,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    weights: Sequence[float] = (),
) -> np.ndarray:
    """The pool lists the 1-grams, then the 2-grams and so on. `ngram_counts` says where each kind starts."""
    kinds = enumerate(itertools.pairwise([*ngram_counts, len(pool_int64s)]), 1)
    if x.ndim not in (1, 2) or list(ngram_counts) != sorted(
        n for n in ngram_counts if 0 <= n <= len(pool_int64s)
    ):
        raise ShapeError("it takes one or two axes, and ngram_counts that rise within its pool")
    pool = [tuple(pool_int64s[i : i + n]) for n, span in kinds for i in range(*span, n)]
    if len(pool) != len(ngram_indexes) or min(ngram_indexes, default=-1) < 0:
        raise ValueError(f"it needs an index, which is not negative, for each of its {len(pool)} n-grams")
    reserve(shape := (*x.shape[:-1], max(ngram_indexes) + 1), np.float32)
    columns, y = dict(zip(pool, ngram_indexes)), np.zeros(shape, np.float32)
    lengths = {len(gram) for gram in pool if min_gram_length <= len(gram) <= max_gram_length}
    gaps = range(1, min(max_skip_count + 1, x.shape[-1]) + 1)
    patterns = [(n, gap) for n in lengths for gap in (gaps if n > 1 else [1])]
    for tokens, counts in zip(np.atleast_2d(x).tolist(), np.atleast_2d(y)):
        for n, gap in patterns:
            grams = zip(*(tokens[i * gap :] for i in range(n)))
            np.add.at(counts, [columns[gram] for gram in grams if gram in columns], 1)
    return y if mode == "TF" else (y if mode == "TFIDF" else y > 0) * np.array(weights or 1, np.float32)
