import cv2
import numpy as np
import pytest

from hb_detector import Box
from hb_detector.augmentation.negatives import render_clutter
from hb_detector.core.boxes import compute_iou
from hb_detector.demo.scene import SyntheticScene
from hb_detector.tracking.correlation import (
    FILTER,
    ColourPyramid,
    CorrelationTracker,
    compute_moments,
    compute_responses,
    solve_filter,
)


def test_filter_equals_exact_ridge_regression():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 8, 9, 2)).astype(np.float32)
    mask = np.zeros((8, 9, 1), np.float32)
    mask[2:6, 3:6] = 1
    moments = (compute_moments(first) + compute_moments(second)) / 2
    weights = solve_filter(moments, mask, 0 * first, step_count=40)

    shifts, inside = list(np.ndindex(8, 9)), mask[..., 0] > 0
    rows = np.array(
        [np.roll(x, (-i, -j), (0, 1))[inside].ravel() for x in (first, second) for i, j in shifts]
    )
    distances = np.array([min(i, 8 - i) ** 2 + min(j, 9 - j) ** 2 for i, j in shifts] * 2)
    targets = np.exp(-distances / (2 * FILTER.target_std**2))
    ridge = FILTER.ridge * mask.size * np.eye(rows.shape[1])
    expected = np.linalg.solve(rows.T @ rows / 2 + ridge, rows.T @ targets / 2)
    assert weights[inside].ravel() == pytest.approx(expected, abs=1e-5)
    assert not weights[~inside].any()
    responses = compute_responses(weights, np.array([first, second]))
    assert responses.ravel() == pytest.approx(rows @ expected, abs=1e-4)


@pytest.mark.parametrize('seed', range(4))
def test_recovers_shift_and_scale_and_has_low_confidence_on_clutter(seed):
    rng = np.random.default_rng(seed)
    image, box = SyntheticScene(rng).render_image(0, 0, rng.uniform(0, 6), 0)
    tracker = CorrelationTracker.from_box(ColourPyramid(image), box)
    for _ in range(5):
        scale, shift = rng.uniform(0.87, 1.15), rng.uniform(-50, 50, 2)
        matrix = np.column_stack(
            [scale * np.eye(2), shift + (1 - scale) * tracker.oriented_box[:2]]
        )
        warped = ColourPyramid(cv2.warpAffine(image, matrix, (640, 480)))
        state = tracker.locate_object(warped, tracker.oriented_box, is_wide=True)
        expected = Box(*matrix @ (box.x, box.y, 1), scale * box.w, scale * box.h)
        assert compute_iou(state.box, expected) > 0.88
        assert state.confidence > 0.6
    clutter = ColourPyramid(render_clutter(rng))
    assert tracker.locate_object(clutter, tracker.oriented_box).confidence < 0.2
