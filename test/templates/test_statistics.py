import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.core.errors import LearnError
from hb_detector.templates.statistics import (
    BackgroundStatistics,
    load_background_statistics,
)
from hb_detector.templates.training import Whitener, build_covariance

SCRIPT = Path(__file__).parents[2] / 'scripts/make_statistics.py'


@pytest.mark.parametrize('size', [(9, 9), (44, 3), (3, 44)])
def test_the_covariance_is_positive_definite_for_any_window(size):
    matrix = build_covariance(load_background_statistics().covariance, np.ones(size, bool))
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-7)
    assert np.linalg.eigvalsh(matrix).min() > 0


def test_a_template_is_the_linear_discriminant():
    mask = np.ones((4, 5), bool)
    mean = np.random.default_rng(0).normal(size=(1, 4, 5, 16)).astype(np.float32)
    whitener = Whitener(mask)
    expected = np.linalg.solve(
        build_covariance(load_background_statistics().covariance, mask), mean.ravel()
    )
    np.testing.assert_allclose(
        whitener.compute_weights(whitener.whiten(mean)).ravel(), expected, atol=0.02
    )


def test_script_computes_statistics_of_a_directory(tmp_path):
    random = np.random.default_rng(0)
    for i in range(4):
        cv2.imwrite(str(tmp_path / f'{i}.png'), render_clutter(random))
    subprocess.run([sys.executable, SCRIPT, tmp_path, '-o', tmp_path / 'out.npz'], check=True)
    actual = BackgroundStatistics(**np.load(tmp_path / 'out.npz'))
    assert [a.shape for a in vars(actual).values()] == [
        a.shape for a in vars(load_background_statistics()).values()
    ]
    assert np.linalg.eigvalsh(build_covariance(actual.covariance, np.ones((6, 6), bool))).min() > 0


def test_too_few_images_are_rejected():
    compute_background_statistics = runpy.run_path(str(SCRIPT))['compute_background_statistics']
    with pytest.raises(LearnError, match='Too few images'):
        compute_background_statistics([np.zeros((80, 80), np.uint8)])
