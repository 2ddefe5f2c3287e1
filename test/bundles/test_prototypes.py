import cv2
import numpy as np

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.bundles.prototypes import BOX_SIDE, WINDOW_SIDE, Vocabulary
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.phow import compute_phow
from hb_detector.templates.statistics import load_background_statistics


def test_a_histogram_counts_each_descriptors_nearest_word():
    vocabulary = Vocabulary(
        load_background_statistics().phow_basis, load_background_statistics().phow_words
    )
    frame = FrameFeatures(
        cv2.cvtColor(render_clutter(np.random.default_rng(0)), cv2.COLOR_BGR2GRAY)
    )
    boxes = np.array([[200.0, 190, 250, 180, 0.3]])
    (window,) = frame.pyramid.extract_windows(boxes, (BOX_SIDE,) * 2, (WINDOW_SIDE,) * 2)
    projected = compute_phow(window)[1] @ vocabulary.projection
    nearest = np.linalg.norm(projected[:, None] - vocabulary.centroids, axis=2).argmin(axis=1)
    expected = np.bincount(nearest, minlength=len(vocabulary.centroids)) / len(nearest)
    counts = vocabulary.compute_histograms(frame, boxes)[0].reshape(-1, len(expected)) ** 2
    np.testing.assert_allclose(counts.sum(axis=0), expected, atol=0.004)
