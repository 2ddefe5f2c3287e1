"""Non-maximum suppression (NMS)."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.jit import inline_kernel, kernel


class NmsParameters(NamedTuple):
    """Overlaps above which two boxes belong to one object."""

    max_iou: float = 0.35
    max_coverage: float = 0.7  # intersection as a fraction of the smaller box
    voting_iou: float = 0.5  # for box voting, and for duplicates within a group


MAX_IOU, MAX_COVERAGE, VOTING_IOU = NmsParameters()


def is_overlapping(
    a: Sequence[float], b: Sequence[float], iou: float = MAX_IOU, coverage: float = MAX_COVERAGE
) -> bool:
    """Return whether the overlap of two (x, y, w, h) boxes exceeds `iou` or `coverage`."""
    width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
    height = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    overlap, a_area, b_area = max(width, 0) * max(height, 0), a[2] * a[3], b[2] * b[3]
    return overlap > min(iou * (a_area + b_area - overlap), coverage * min(a_area, b_area))


_is_overlapping = inline_kernel(is_overlapping)


def suppress_overlaps(boxes: Array, scores: Array) -> Array:
    """Apply greedy NMS to (n, 4) boxes. Return the kept indices, by descending score."""
    return suppress_non_maxima(boxes, scores, np.zeros(len(boxes), np.intp), -math.inf, len(boxes))


@kernel
def suppress_non_maxima(
    boxes: Array, scores: Array, group_ids: Array, score_margin: float, max_count: int
) -> Array:
    """Like `suppress_overlaps`, for approximate scores. Keeps at most `max_count` boxes.

    A box is suppressed by one that leads by over `score_margin`, or by a duplicate in its group.
    """
    kept, count = np.empty(min(max_count, len(scores)), np.intp), 0
    heap = [(-scores[i], i) for i in range(len(scores))]
    heapq.heapify(heap)
    while heap and count < len(kept):
        i = heapq.heappop(heap)[1]
        box = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        for k in range(count):
            j = kept[k]
            other = boxes[j, 0], boxes[j, 1], boxes[j, 2], boxes[j, 3]
            margin = scores[j] - scores[i]
            if margin > score_margin and _is_overlapping(box, other, MAX_IOU, MAX_COVERAGE):
                break
            if group_ids[i] == group_ids[j] and _is_overlapping(box, other, VOTING_IOU, math.inf):
                break
        else:
            kept[count] = i
            count += 1
    return kept[:count]


@kernel
def suppress_duplicates(boxes: Array, scores: Array, max_iou: float, max_count: int) -> Array:
    """Like `suppress_overlaps`, by IoU alone. Keeps at most `max_count` boxes."""
    kept, count = np.empty(min(max_count, len(scores)), np.intp), 0
    for i in np.argsort(-scores, kind='mergesort'):
        if count == len(kept):
            break
        for j in kept[:count]:
            if _is_overlapping(boxes[i], boxes[j], max_iou, math.inf):
                break
        else:
            kept[count] = i
            count += 1
    return kept[:count]
