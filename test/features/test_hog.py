import cv2
import numpy as np
import pytest

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.features.hog import CELL_SIZE, NOISE_FLOOR, compute_hog


@pytest.mark.parametrize(('height', 'width'), [(96, 120), (101, 77), (18, 305), (7, 9)])
def test_agrees_with_vlfeat(height, width):
    vlfeat = pytest.importorskip('cyvlfeat.hog')
    random = np.random.default_rng(height)
    image = cv2.cvtColor(render_clutter(random), cv2.COLOR_BGR2GRAY)[:height, :width]
    # Even grey levels with odd columns: no gradient is exactly vertical, where two bins tie.
    image = image // 2 * 2 + (np.arange(width) // 2 % 2).astype(np.uint8)
    # VLFeat's floor is fixed at 1e-4, so scale the image to match NOISE_FLOOR.
    expected = vlfeat.hog(np.float32(image * np.sqrt(1e-4 / NOISE_FLOOR)), CELL_SIZE)
    cells = compute_hog(image[None])[0]
    np.testing.assert_allclose(cells[..., :31], expected, atol=2e-3)
    assert (cells[..., 31] == 1).all()


@pytest.mark.parametrize('direction', range(18))
def test_ramp_peaks_in_the_bin_of_its_gradient(direction):
    y, x = np.indices((36, 36)) - 17.5
    angle = np.radians(20 * direction)
    ramp = np.uint8(128 + 5 * (x * np.cos(angle) + y * np.sin(angle)))
    cell = compute_hog(ramp[None])[0, 3, 3]
    assert cell[:18].argmax() == direction
    assert cell[18:27].argmax() == direction % 9


def test_batched_images_are_independent():
    images = np.random.default_rng(0).integers(0, 256, (3, 40, 50), np.uint8)
    np.testing.assert_array_equal(compute_hog(images)[2], compute_hog(images[2:])[0])
