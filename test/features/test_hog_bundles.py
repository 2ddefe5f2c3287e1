import cv2
import numpy as np
import pytest

from hb_detector.core.boxes import OrientedBox
from hb_detector.features.hog import CELL_SIZE, compute_hog
from hb_detector.features.hog_bundles import HEIGHT, THETA, UNIFORM, WIDTH, X, Y, find_bundles


def find_image_bundles(image):
    return find_bundles(compute_hog(image[None])[0])


def draw_rectangle(angle, thickness):
    image = np.full((600, 600), 60, np.uint8)
    corners = OrientedBox(300, 300, 360, 3 * thickness, -angle).corners()
    cv2.fillConvexPoly(image, corners.round().astype(np.int32), 200)
    return cv2.resize(cv2.GaussianBlur(image, (0, 0), 2), (200, 200), interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize('degrees', range(0, 180, 13))
def test_each_long_side_of_a_rectangle_is_one_bundle_at_any_angle(degrees):
    angle = np.radians(degrees)
    bundles = find_image_bundles(draw_rectangle(angle, 36))
    sides = bundles[(bundles[:, UNIFORM] == 0) & (bundles[:, HEIGHT] > 12)]
    assert len(sides) == 2
    np.testing.assert_allclose(sides[:, HEIGHT], 120 / CELL_SIZE, atol=3)
    np.testing.assert_allclose(np.sin(sides[:, THETA] - angle), 0, atol=0.25)
    np.testing.assert_allclose(sides[:, [X, Y]].mean(axis=0), 100 / CELL_SIZE, atol=1)
    assert (sides[:, WIDTH] < 4.5).all()


def test_the_two_polarities_of_a_thin_line_overlap():
    bundles = find_image_bundles(draw_rectangle(0.4, 2))
    first, second = bundles[(bundles[:, UNIFORM] == 0) & (bundles[:, HEIGHT] > 12)]
    assert np.hypot(*(first - second)[[X, Y]]) < 1


def test_flat_region_is_one_uniform_bundle():
    (bundle,) = find_image_bundles(np.full((60, 120), 100, np.uint8))
    np.testing.assert_allclose(bundle, [10, 5, 0, 20, 10, 1], atol=1e-6)


def test_texture_is_not_grouped():
    noise = np.random.default_rng(0).integers(0, 256, (120, 120), np.uint8)
    assert find_image_bundles(noise)[:, HEIGHT].sum() < 10
