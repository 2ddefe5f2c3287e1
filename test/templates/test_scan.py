import numpy as np
import pytest

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.features.frame import FrameFeatures, PyramidLevel, compute_level_hog
from hb_detector.templates.scan import CHANNEL_STDS, FilterBank, scan_level
from hb_detector.templates.statistics import load_background_statistics
from hb_detector.templates.windows import COARSE_TEMPLATE_SIZE


def make_filter_bank(templates):
    return FilterBank.from_templates(
        templates, np.ones((len(templates), 3)), np.arange(len(templates))
    )


def make_level(seed, level_index=7):
    level = PyramidLevel(FrameFeatures(render_clutter(np.random.default_rng(seed))), level_index)
    pca = load_background_statistics().hog_pca
    cells = compute_level_hog(level.pyramid, level.object_size / COARSE_TEMPLATE_SIZE)
    return level, pca, pca.project(cells[None])[0]


def whiten_patch(patch):
    template = patch / CHANNEL_STDS**2
    return template / np.linalg.norm(template * CHANNEL_STDS)


@pytest.mark.parametrize('seed', range(6))
def test_peak_matches_dense_correlation(seed):
    level, pca, values = make_level(seed)
    random, side = np.random.default_rng(seed), 9 + seed // 3 * 2
    corners = [[random.integers(n - side) for n in values.shape[:2]] for _ in range(5)]
    templates = [whiten_patch(values[y : y + side, x : x + side]) for y, x in corners]
    boxes, views, scores = scan_level(level, pca, make_filter_bank(templates), 0.35)
    windows = np.lib.stride_tricks.sliding_window_view(values, templates[0].shape)[:, :, 0]
    for view, template in enumerate(templates):
        correlation = np.tensordot(windows, template, 3)
        y, x = np.unravel_index(correlation.argmax(), correlation.shape)
        best = np.where(views == view, scores, 0).argmax()
        assert correlation.max() - 1e-3 <= scores[best] <= 1.15 * correlation.max()
        position = boxes[best, :2] / (level.object_size / COARSE_TEMPLATE_SIZE) - side / 2
        np.testing.assert_allclose(position, (x, y), atol=0.5)


@pytest.mark.parametrize('level_index', range(5, 19, 2))
@pytest.mark.parametrize('side', [1, 3, 31])
def test_peaks_lie_in_the_frame_for_any_level_and_template_size(level_index, side):
    level, pca, values = make_level(0, level_index)
    template = np.random.default_rng(side).normal(size=(side, side, 16)).astype(np.float32)
    boxes, _, scores = scan_level(level, pca, make_filter_bank([5 * template]), 2.0)
    cells = boxes[:, :2] / (level.object_size / COARSE_TEMPLATE_SIZE)
    assert np.isfinite(scores).all()
    assert ((cells >= -0.5) & (cells <= np.add(values.shape[1::-1], 0.5))).all()
