import math

import cv2
import numpy as np
import pytest

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.interest_points import (
    POINTS,
    compute_gradients,
    compute_sift,
    detect_corners,
    detect_interest_points,
)


@pytest.fixture(scope='module')
def image():
    return cv2.cvtColor(render_clutter(np.random.default_rng(5)), cv2.COLOR_BGR2GRAY)


def compute_repeatability(first, second, expected):
    """Return the fraction of features whose nearest descriptor is at the expected position."""
    matches = second.positions[(first.descriptors @ second.descriptors.T).argmax(axis=1)]
    is_near = np.linalg.norm(matches[:, :2] - expected[:, :2], axis=1) < np.exp(expected[:, 2])
    return (is_near & (np.abs(matches[:, 2] - expected[:, 2]) < 0.1)).mean()


def test_square_has_exactly_four_corners():
    square = np.zeros((60, 60), np.uint8)
    square[20:40, 15:45] = 200
    corners = detect_corners(*compute_gradients(square)) + 0.5
    assert corners == pytest.approx(np.array([[15, 20], [45, 20], [15, 40], [45, 40]]), abs=2)


def test_features_are_scale_covariant(image):
    small = cv2.resize(image, None, fx=0.63, fy=0.63, interpolation=cv2.INTER_AREA)
    first = detect_interest_points(FrameFeatures(small))
    second = detect_interest_points(FrameFeatures(image))
    expected = first.positions / (0.63, 0.63, 1) - (0, 0, math.log(0.63))
    assert compute_repeatability(first, second, expected) > 0.7


def test_rotation_argument_undoes_image_rotation(image):
    upright = detect_interest_points(FrameFeatures(image))
    rotated = detect_interest_points(FrameFeatures(np.rot90(image)), 0, math.pi / 2)
    assert compute_repeatability(upright, rotated, upright.positions - (image.shape[1], 0, 0)) > 0.8


def test_descriptors_agree_with_opencv(image):
    dx, dy = compute_gradients(image)
    points = detect_corners(dx, dy).round()
    points = points[((points > 20) & (points < 380)).all(axis=1)]
    actual = compute_sift(dx, dy, points)
    keypoints = [cv2.KeyPoint(x, y, POINTS.sift_bin_size / 1.5, 0) for x, y in points.tolist()]
    expected = cv2.SIFT_create(sigma=1.1).compute(image, keypoints)[1]
    expected = np.sqrt(expected / expected.sum(axis=1, keepdims=True))
    expected = expected.reshape(-1, 16, 8)[..., -np.arange(8)].reshape(-1, 128)  # y points up
    assert np.linalg.norm(actual, axis=1) == pytest.approx(1, abs=1e-4)
    assert np.median((actual * expected).sum(axis=1)) > 0.98


@pytest.mark.parametrize('shape', [(1, 1), (3, 500), (12, 12), (200, 200)])
def test_tiny_and_flat_frames_have_no_features(shape):
    frame = FrameFeatures(np.full(shape, 90, np.uint8))
    assert detect_interest_points(frame, -3).descriptors.shape == (0, 128)
