import numpy as np
import pytest

from hb_detector.network.discriminant import fit_discriminant


def draw_sample(seed):
    """Feature 0 separates the class only after the correlated feature 1 is subtracted."""
    random = np.random.default_rng(seed)
    features, targets = random.normal(size=(900, 30)), (np.arange(900) % 4 == 0)[:, None]
    features[:, :2] += 2 * random.normal(size=(900, 1))
    features[:, :1] += 5 * targets
    return features.astype(np.float32), targets.astype(np.float32)


def fit(features, targets):
    return fit_discriminant(features, targets, np.arange(900) % 3, 3, np.full(30, 1e-3, 'f4'))


@pytest.mark.parametrize('seed', range(3))
def test_scores_are_in_stds_of_background_and_use_its_correlations(seed):
    discriminant, (features, targets) = fit(*draw_sample(seed)), draw_sample(seed + 10)
    scores = discriminant.compute_scores(features).mean(0)
    assert scores[targets == 0].mean() == pytest.approx(0, abs=0.15)
    assert 0.6 < scores[targets == 0].std() < 1  # the ridge overestimates the variance
    assert scores[targets == 1].mean() > 2
    assert (discriminant.weights[:, 1] < 0).all()


def test_member_does_not_see_the_objects_of_its_fold():
    features, targets = draw_sample(0)
    original = fit(features, targets).weights
    features[::12, 5] += 10  # objects of fold 0
    changed = fit(features, targets).weights
    assert [np.array_equal(*pair) for pair in zip(original, changed, strict=True)] == [1, 0, 0]
