import cv2
import numpy as np
import pytest

from hb_detector.core.boxes import OrientedBox
from hb_detector.features.pyramid import Pyramid

Y, X = np.indices((401, 503)) + 0.5


def draw_gaussian(x, y, radius):
    return np.uint8(255 * np.exp(-((X - x) ** 2 + (Y - y) ** 2) / (2 * radius**2)))


def compute_centroid(image):
    y, x = np.indices(image.shape) + 0.5
    return np.array([(x * image).sum(), (y * image).sum()]) / image.sum()


@pytest.mark.parametrize('seed', range(8))
def test_box_corner_maps_to_window_corner(seed):
    random = np.random.default_rng(seed)
    size, sign = random.uniform(30, 200), (-1) ** seed
    box = OrientedBox(250, 200, size, size * 0.8, random.uniform(-3, 3))
    pyramid = Pyramid.from_image(draw_gaussian(*box.corners()[0], size / 25))
    boxes = np.multiply([box], (1, 1, sign, 1, 1))
    (window,) = pyramid.extract_windows(boxes, (40, 30), (80, 60))
    np.testing.assert_allclose(compute_centroid(window), (40 - 20 * sign, 15), atol=0.2)


@pytest.mark.parametrize('scale', [1.7, 0.8, 0.5, 0.31, 0.12])
def test_resizing_multiplies_coordinates(scale):
    image = Pyramid.from_image(draw_gaussian(380, 290, 15)).resize(scale)
    np.testing.assert_allclose(compute_centroid(image), np.multiply((380, 290), scale), atol=0.1)


def test_cells_outside_the_image_get_the_fill_cell():
    fill_cell = np.full(32, 7, np.float32)
    (cells,) = Pyramid.from_image(draw_gaussian(0, 0, 50)).extract_hog_windows(
        np.array([[0.0, 200, 60, 60, 0]]), (6, 6), (6, 6), fill_cell
    )
    assert (cells[:, :3] == 7).all()
    assert (cells[:, 3:] <= 1).all()


@pytest.mark.parametrize('shape', [(1, 1), (1, 9), (9, 1), (2, 3), (37, 64), (65, 31)])
def test_grey_conversion_and_octaves_match_opencv(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    pyramid, grey = Pyramid.from_image(image), cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    np.testing.assert_array_equal(pyramid.image, grey)
    np.testing.assert_array_equal(pyramid.resize(1), grey)
    if min(shape) > 1:
        height, width = shape[0] // 2, shape[1] // 2
        half = cv2.resize(
            grey[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA
        )
        np.testing.assert_array_equal(pyramid.resize(0.5), half)


@pytest.mark.parametrize('value', [0, 1e300, -1e300, np.inf, np.nan])
@pytest.mark.parametrize('column', range(5))
def test_any_box_reads_only_the_image(column, value):
    boxes = np.array([[20.0, 20, 30, 30, 0.3]])
    boxes[0, column] = value
    pyramid = Pyramid.from_image(np.full((41, 50), 9, np.uint8))
    assert (pyramid.extract_windows(boxes, (8, 8), (17, 12)) == 9).all()
