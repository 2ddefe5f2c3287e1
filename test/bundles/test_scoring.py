"""The box prior and the scorer, on synthetic boxes and cues."""

import math

import numpy as np
import pytest
from pytest import approx

from hb_detector.bundles.config import SCORING
from hb_detector.bundles.cue_training import CueSample, fit_scorer
from hb_detector.bundles.scoring import (
    COLOUR,
    PARTS,
    TEMPLATE,
    BoxPriors,
    Scorer,
    compute_prior_scores,
)

PRIORS = BoxPriors(
    min_typical_scale=2, max_typical_scale=8, max_typical_rotation=0.3, mirrored_fraction=0.5
)
SCORER = Scorer(
    weights=np.array([1, 0.5, 0.25, 2, 1]),
    offsets=np.array([[1.0, 2, 0, 0, 1], [3.0, 4, 0, 0, 1]]),
    max_contributions=np.array([1e6, 3, 3, 3, 3]),
    threshold=5,
    scale=2,
)


def compute_prior(size=40, angle=0.0, mirror_sign=1, priors=PRIORS, max_rotation=0.3):
    boxes = np.array([[0, 0, mirror_sign * size, size, angle]], float)
    return compute_prior_scores(boxes, priors.pack(10, max_rotation))[0]


def make_sample(seed, count, means, view_count=1):
    """Return windows whose cues are normal with unit variance, assigned to the views cyclically."""
    cues = np.random.default_rng(seed).normal(means, 1, (count, 5))
    flags, indices = np.zeros((2, count), bool), np.arange(count)
    return CueSample(*flags, indices, indices % view_count, cues, np.zeros(count))


def train_scorer(examples, negatives, view_count, weights):
    examples = examples._replace(is_example=np.ones_like(examples.is_example))
    sample = CueSample(*map(np.concatenate, zip(examples, negatives, strict=True)))
    return fit_scorer(sample, view_count, weights)


def test_prior_rises_with_size_up_to_the_largest_example():
    assert compute_prior(80) - compute_prior(40) == approx(1.1 * math.log(2))
    assert compute_prior(20) - compute_prior(10) == approx((1.1 + 1.5) * math.log(2))
    assert compute_prior(500) == approx(compute_prior(80))


@pytest.mark.parametrize(
    ('angle', 'max_rotation', 'penalty'),
    [
        (0.3, 0.3, 0),
        (0.8, 0.3, 2),
        (-0.8, 0.3, 2),
        (0.8 - math.tau, 0.3, 2),
        (1.25, 1 + SCORING.rotation_margin, 1),
        (3.1, math.pi, 0),
    ],
)
def test_prior_penalises_rotation_beyond_the_examples_and_the_search(angle, max_rotation, penalty):
    actual = compute_prior(angle=angle, max_rotation=max_rotation)
    assert compute_prior() - actual == approx(penalty, abs=1e-9)


@pytest.mark.parametrize(('mirrored_fraction', 'rare_sign'), [(0.1, -1), (0.9, 1)])
def test_prior_penalises_only_the_rarer_mirror_image(mirrored_fraction, rare_sign):
    priors = BoxPriors(2, 8, 0.3, mirrored_fraction)
    assert compute_prior(mirror_sign=-rare_sign, priors=priors) == approx(compute_prior())
    penalty = compute_prior() - compute_prior(mirror_sign=rare_sign, priors=priors)
    assert penalty == approx(0.3 * math.log(9))


@pytest.mark.parametrize(
    ('view', 'cues', 'expected'),
    [
        pytest.param(0, [6, 4, 2, 0.5, 0], 5 + 1 + 0.5 + 1 - 1, id='weighted sum'),
        pytest.param(1, [6, 4, 2, 0.5, 0], 3 + 0 + 0.5 + 1 - 1, id='offsets of the view'),
        pytest.param(0, [6, 4, 2, 0.5, math.nan], 5 + 1 + 0.5 + 1, id='grey frame'),
        pytest.param(0, [6, 99, 0, 0, 1], 5 + 3, id='limit of one cue'),
        pytest.param(0, [6, 99, 99, 99, 99], 5 + 4, id='limit of all other cues'),
    ],
)
def test_raw_score(view, cues, expected):
    assert SCORER.compute_raw_score(view, cues, prior_score=0.25) == approx(expected + 0.25)


def test_calibration_is_monotonic_bounded_and_invertible():
    raw_scores = [-1000, 3, 5, 7, 1000]
    scores = [SCORER.calibrate(raw_score) for raw_score in raw_scores]
    assert scores[1:4] == approx([0.25, 0.5, 0.75])
    assert (np.diff([0, *scores, 1]) > 0).all()
    assert [SCORER.invert_calibration(score) for score in scores] == approx(raw_scores)


@pytest.mark.parametrize('weights', [SCORING.cue_weights, SCORING.paper_cue_weights])
def test_fitted_threshold_separates_held_out_samples(weights):
    means = [8, 5, 5, 5, 5]
    scorer = train_scorer(make_sample(0, 30, means), make_sample(1, 500, 0), 1, weights)
    assert (make_sample(2, 500, means).compute_raw_scores(scorer) > scorer.threshold).mean() > 0.99
    assert (make_sample(3, 500, 0).compute_raw_scores(scorer) > scorer.threshold).mean() < 0.01


def test_threshold_rises_above_a_rejected_window():
    examples, negatives = make_sample(0, 30, 8), make_sample(1, 500, 0)
    negatives.cues[0] = 5
    for is_rejected in (False, True):
        negatives.is_rejected[0] = is_rejected
        scorer = train_scorer(examples, negatives, 1, SCORING.cue_weights)
        assert (negatives.compute_raw_scores(scorer)[0] < scorer.threshold) == is_rejected


def test_fitted_scores_do_not_depend_on_the_units_of_the_other_cues():
    samples = make_sample(0, 30, 3), make_sample(1, 500, 0)
    rescaled = [s._replace(cues=s.cues * (1, 100, 0.1, 7, 3) + (0, 5, -2, 1, 9)) for s in samples]
    expected = samples[0].compute_raw_scores(train_scorer(*samples, 1, SCORING.cue_weights))
    actual = rescaled[0].compute_raw_scores(train_scorer(*rescaled, 1, SCORING.cue_weights))
    assert actual == approx(expected, abs=1e-3)


@pytest.mark.parametrize(('cue', 'expected_shift'), [(TEMPLATE, 0.6 * 2), (PARTS, 2)])
def test_a_view_with_stronger_background_gets_a_higher_offset(cue, expected_shift):
    background = make_sample(1, 2000, 0, view_count=2)
    background.cues[1::2] = background.cues[::2] + 2 * np.eye(5)[cue]
    scorer = train_scorer(make_sample(0, 30, 6), background, 2, SCORING.cue_weights)
    shifts = scorer.offsets[1] - scorer.offsets[0]
    assert shifts == approx(expected_shift * np.eye(5)[cue], abs=0.02)


def test_fit_is_finite_without_colour_and_for_a_view_without_background():
    examples, background = make_sample(0, 30, 6, view_count=2), make_sample(1, 100, 0)
    examples.cues[:, COLOUR] = background.cues[:, COLOUR] = math.nan
    scorer = train_scorer(examples, background, 2, SCORING.cue_weights)
    assert np.isfinite([*scorer.weights, *scorer.offsets.flat, scorer.threshold]).all()
    assert (examples.compute_raw_scores(scorer) > scorer.threshold).all()
