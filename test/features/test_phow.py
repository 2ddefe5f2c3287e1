import cv2
import numpy as np
import pytest

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.features.phow import (
    BIN_SIZES,
    MAGNIFICATION,
    MIN_CONTRAST,
    PHOW_STRIDE,
    WINDOW_SIZE,
    compute_phow,
)


def compute_vlfeat_phow(image, size):
    """PHOW at one bin size, by (x, y). VLFeat takes the image transposed, as MATLAB has it."""
    sift = pytest.importorskip('cyvlfeat.sift')
    smooth = cv2.GaussianBlur(np.float32(image), (0, 0), size / MAGNIFICATION)
    frames, descriptors = sift.dsift(
        smooth, step=PHOW_STRIDE, size=size, window_size=WINDOW_SIZE, fast=True,
        float_descriptors=True, norm=True,
    )  # fmt: skip
    return {(x, y): (d, norm) for (y, x, norm), d in zip(frames, descriptors, strict=True)}


@pytest.mark.parametrize('seed', range(3))
def test_agrees_with_vlfeat(seed):
    image = cv2.cvtColor(render_clutter(np.random.default_rng(seed)), cv2.COLOR_BGR2GRAY)
    image = cv2.resize(image, (98, 110 + seed), interpolation=cv2.INTER_AREA)
    centres, descriptors = compute_phow(image)
    start, similarities = 0, []
    for size in BIN_SIZES:
        expected = compute_vlfeat_phow(image, size)
        count = np.prod([(side - 1 - 5 * size) // PHOW_STRIDE + 1 for side in image.shape])
        for centre, actual in zip(
            centres[start:][:count], descriptors[start:][:count], strict=True
        ):
            reference, contrast = expected[tuple(centre)]
            if abs(contrast / MIN_CONTRAST - 1) > 0.05:
                assert actual.any() == (contrast > MIN_CONTRAST)
            if actual.any():
                similarities.append(actual @ reference / np.linalg.norm(reference))
        start += count
    assert start == len(centres)
    assert len(similarities) > 200
    assert min(similarities) > 0.995


def test_flat_image_has_only_zero_descriptors():
    _, descriptors = compute_phow(np.full((60, 60), 90, np.uint8))
    assert len(descriptors) > 0
    assert not descriptors.any()
