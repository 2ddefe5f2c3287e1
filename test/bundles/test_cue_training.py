import numpy as np
import pytest

from hb_detector.bundles.cue_training import fit_discriminant


def test_held_out_scores_equal_leave_one_out_refitting():
    rows = np.random.default_rng(0).normal(0, 0.2, (30, 25)).astype(np.float32)
    is_example = np.arange(30) < 8
    rows[is_example, 0] += 0.5
    _, scores = fit_discriminant(rows, is_example)
    for i, row in enumerate(rows[is_example]):
        weights, _ = fit_discriminant(np.delete(rows, i, axis=0), np.delete(is_example, i))
        assert scores[i] == pytest.approx(row @ weights, abs=0.05)  # the bias differs
    assert scores[is_example].mean() > scores[~is_example].mean() + 0.1
