import numpy as np
import pytest

from hb_detector.core.boxes import compute_areas, compute_intersections, compute_iou
from hb_detector.features.nms import MAX_COVERAGE, MAX_IOU, suppress_non_maxima, suppress_overlaps


@pytest.mark.parametrize('seed', range(5))
def test_nms_keeps_exactly_the_boxes_without_a_higher_scoring_kept_overlap(seed):
    random = np.random.default_rng(seed)
    boxes, scores = random.uniform((0, 0, 10, 10), (200, 200, 80, 80), (80, 4)), random.random(80)
    areas = compute_areas(boxes)
    coverage = compute_intersections(boxes, boxes) / np.minimum.outer(areas, areas)
    overlaps = (compute_iou(boxes, boxes) > MAX_IOU) | (coverage > MAX_COVERAGE)
    suppresses = overlaps & (scores[:, None] > scores)
    kept = suppress_overlaps(boxes, scores)
    assert sorted(kept) == list(np.flatnonzero(~suppresses[kept].any(axis=0)))
    assert (np.diff(scores[kept]) < 0).all()


def test_nms_keeps_other_group_within_score_margin():
    boxes = np.tile([0.0, 0, 10, 10], (4, 1))
    kept = suppress_non_maxima(boxes, np.array([5, 4.9, 4.5, 2]), np.array([0, 0, 1, 2]), 1.0, 10)
    assert list(kept) == [0, 2]
