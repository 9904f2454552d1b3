"""Non-maximum suppression, on the host.

Boxes are the columns of an array with five rows: the low edge on each axis, the high edges, and the area.
They are compared a block at a time, so that NumPy does the work and memory does not grow with their square.
"""

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array
from stridewise.onnx._limits import reserve
from stridewise.onnx._operators.table import Flag, operator

# A chunk of candidates is first held against all that are kept, and its survivors are settled in blocks.
# The flags for a block against a chunk take 256 kB, which stay in L2.
_CHUNK, _BLOCK = 2048, 128


@operator("NonMaxSuppression", on_host=True)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array = None,
    iou_threshold: Array = None,
    score_threshold: Array = None,
    *,
    center_point_box: Flag = 0,
) -> Array:
    """Rows of (image, class, box), by falling score within a class. Of equal scores the first box wins."""
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ShapeError("it takes boxes of shape (batch, count, 4) and scores of (batch, classes, count)")
    most, threshold = (0 if given is None else given.item() for given in (most, iou_threshold))
    if not 0 <= threshold <= 1:
        raise ValueError(f"its iou_threshold must be from 0 to 1, not {threshold}")
    is_candidate = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    selected, count = [np.empty((0, 3), np.int64)], 0
    for image, label in np.argwhere(is_candidate.any(2)) if most > 0 and scores.size else ():
        candidates = np.flatnonzero(is_candidate[image, label])
        ranked = _ranked(candidates, scores[image, label, candidates])
        kept = ranked[_survivors(_edges(boxes[image].take(ranked, 0), center_point_box), threshold, most)]
        reserve((count := count + len(kept), 3), np.int64)
        selected.append(np.stack(np.broadcast_arrays(image, label, kept), 1))
    return np.concatenate(selected)


def _ranked(places: Array, scores: Array) -> Array:
    """By falling score and then rising place. Sorting both in one int64 is faster than a stable sort."""
    sizes = abs(scores).view(np.int32).astype(np.int64)
    return np.sort(np.where(scores > 0, -sizes, sizes) << 32 | places) & 0xFFFFFFFF


def _edges(boxes: Array, are_centred: int) -> Array:
    first, second = np.ascontiguousarray(boxes.T).reshape(2, 2, -1)
    if are_centred:
        low, high, sides = first - second / 2, first + second / 2, second
    else:
        low, high, sides = np.minimum(first, second), np.maximum(first, second), abs(second - first)
    return np.vstack([low, high, sides[0] * sides[1]])


def _survivors(boxes: Array, threshold: float, most: int) -> list[int]:
    """The first so many boxes that no earlier survivor suppresses."""

    def spared(candidates: Array, by: list[int]) -> Array:
        for start in range(0, len(by), _BLOCK):
            _, lost = _overlaps(
                boxes.take(by[start : start + _BLOCK], 1), boxes.take(candidates, 1), threshold
            )
            candidates = np.delete(candidates, lost)
        return candidates

    kept: list[int] = []
    for start in range(0, boxes.shape[1], _CHUNK):
        pending = spared(np.arange(start, min(start + _CHUNK, boxes.shape[1])), kept)
        while pending.size:
            block = pending[:_BLOCK]
            kept += (new := block[_settled(boxes.take(block, 1), threshold)].tolist())
            if len(kept) >= most:
                return kept[:most]
            pending = spared(pending[_BLOCK:], new)
    return kept


def _settled(boxes: Array, threshold: float) -> Array:
    """Whether each box of one block survives the others."""
    count = boxes.shape[1]
    winners, losers = _overlaps(boxes, boxes, threshold)
    suppresses, is_kept = np.zeros((count, count), bool), np.ones(count, bool)
    suppresses[winners, losers] = winners < losers
    for winner in np.flatnonzero(suppresses.any(1)).tolist():
        if is_kept[winner]:
            is_kept[suppresses[winner]] = False
    return is_kept


def _overlaps(a: Array, b: Array, threshold: float) -> tuple[Array, Array]:
    """The pairs whose intersection over union is above the threshold. It is computed for those that touch."""
    touches = (a[0, :, None] < b[2]) & (a[2, :, None] > b[0])
    touches &= (a[1, :, None] < b[3]) & (a[3, :, None] > b[1])
    rows, columns = np.divmod(np.flatnonzero(touches), b.shape[1])
    a, b = a.take(rows, 1), b.take(columns, 1)
    sides = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0)
    shared = sides[0] * sides[1]
    is_above = shared / (a[4] + b[4] - shared) > threshold
    return rows[is_above], columns[is_above]
