"""Fit the appearance model and the scorer, and cross-validate them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hb_detector.bundles.class_model import ErrorCounts, ValidationReport
from hb_detector.bundles.config import SCORING
from hb_detector.bundles.prototypes import AppearanceModel, Vocabulary
from hb_detector.bundles.scoring import COLOUR, PARTS, PROTOTYPES, TEMPLATE, WORDS, Scorer
from hb_detector.core.boxes import Array


class CueSample(NamedTuple):
    """n training windows. Each cue comes from a model that was fitted without that window."""

    is_example: Array  # (n,) False for a hard negative
    is_rejected: Array  # (n,) True where a user rejected a detection
    image_indices: Array  # (n,) of a hard negative's image
    views: Array  # (n,)
    cues: Array  # (n, 5)
    prior_scores: Array  # (n,)

    def take(self, mask: Array) -> 'CueSample':
        """Return the windows in `mask`."""
        return CueSample(*(column[mask] for column in self))

    def compute_raw_scores(self, scorer: Scorer) -> Array:
        """Return the (n,) raw scores."""
        columns = self.views.tolist(), self.cues.tolist(), self.prior_scores.tolist()
        return np.array(list(map(scorer.compute_raw_score, *columns)))


def fit_discriminant(
    rows: Array, is_example: Array, is_rejected: Array | bool = False
) -> tuple[Array, Array]:
    """Fit ridge regression from unit rows to `is_example`. Return weights and held-out scores."""
    factors = np.where(is_rejected, SCORING.rejected_ridge_factor, SCORING.negative_ridge_factor)
    ridges = SCORING.ridge * np.where(is_example, 1, factors)
    inverse = np.linalg.inv(rows @ rows.T + 1 + np.diag(ridges))
    coefficients = inverse @ is_example
    held_out_scores = is_example - coefficients / inverse.diagonal() - coefficients.sum()
    return coefficients.astype(np.float32) @ rows, held_out_scores


def train_appearance(
    vocabulary: Vocabulary,
    words: Array,
    colours: Array,
    sample: CueSample,
    is_used: Array,
    paper: bool,
) -> AppearanceModel:
    """Fit the model to the used windows' histograms, and write every window's appearance cues.

    The paper assumes uniform background histograms, so its preset has a zero `background_mean`.
    """
    is_example, cues, has_colour = sample.is_example, sample.cues, is_used & colours.any(axis=1)
    examples = words[is_example]
    background_mean = words[is_used & ~is_example].mean(axis=0) * (not paper)
    (word_weights, word_scores), (colour_weights, colour_scores) = (
        fit_discriminant(rows[mask], is_example[mask], sample.is_rejected[mask])
        for rows, mask in ((words, is_used), (colours, has_colour))
    )
    prototypes = examples.astype(np.float16)
    model = AppearanceModel(vocabulary, prototypes, background_mean, word_weights, colour_weights)
    cues[:, PROTOTYPES:] = model.compute_cues(words, colours)
    if len(examples) > 1:
        similarities = examples @ (examples - background_mean).T
        np.fill_diagonal(similarities, -np.inf)
        cues[is_example, PROTOTYPES] = similarities.max(axis=1)
    cues[is_used, WORDS], cues[has_colour, COLOUR] = word_scores, colour_scores
    return model


def fit_scorer(sample: CueSample, view_count: int, weights: Sequence[float]) -> Scorer:
    """Standardise the cues on the negatives, apply (5,) `weights`, and set the threshold."""
    is_example, cues = sample.is_example, np.nan_to_num(sample.cues)
    means = cues[~is_example].mean(axis=0)
    gaps = np.maximum(np.median(cues[is_example], axis=0) - means, 0)
    stds = np.maximum(cues[~is_example].std(axis=0), gaps / SCORING.max_separation) + 1e-6
    max_contributions = weights * (gaps / stds + SCORING.max_excess)
    stds[TEMPLATE], max_contributions[TEMPLATE] = 1, 1e6
    offsets = np.tile(means, (view_count, 1))
    for view in range(view_count):  # copies of the mean regularise views with few negatives
        negatives = cues[~is_example & (sample.views == view)]
        offsets[view, PARTS] = np.append(negatives[:, PARTS], [means[PARTS]] * 5).mean()
        template_scores = np.append(negatives[:, TEMPLATE], [means[TEMPLATE]] * 10)
        offsets[view, TEMPLATE] = SCORING.view_bias * np.sort(template_scores)[-10:].mean()
    scorer = Scorer(weights / stds, offsets, max_contributions, threshold=0, scale=1)
    scores = sample.compute_raw_scores(scorer)
    hardest_score = float(np.sort(scores[~is_example])[-SCORING.hardest_count :].mean())
    lead = max(float(np.median(scores[is_example])) - hardest_score, 0)
    margin = SCORING.min_margin + min(SCORING.margin_fraction * lead, SCORING.max_extra_margin)
    rejected_score = scores[sample.is_rejected].max(initial=-np.inf) + SCORING.min_margin
    paper_margin = SCORING.paper_margin_fraction * lead
    threshold = hardest_score + (margin if weights[TEMPLATE] else paper_margin)
    threshold = max(threshold, min(rejected_score, hardest_score + lead))
    return replace(scorer, threshold=float(threshold), scale=margin)


def cross_validate(
    names: Sequence[str], sample: CueSample, scorer: Scorer, frame_count: int
) -> ValidationReport:
    """Rank the examples, which have `names`. The first `frame_count` images are the user's."""
    if len(names) == 1:
        return ValidationReport(1, None, (), ())
    scores, views = sample.compute_raw_scores(scorer), sample.views[sample.is_example]
    examples, negatives = scores[sample.is_example], scores[~sample.is_example]
    order, true_positives = np.argsort(-examples), np.arange(1, len(examples) + 1)
    false_positives = (negatives >= examples[order, None]).sum(axis=1)
    precision = np.maximum.accumulate((true_positives / (true_positives + false_positives))[::-1])
    midpoint = (np.median(negatives) + np.median(examples)) / 2
    is_outlier = examples < min(np.quantile(negatives, 0.9), midpoint)
    is_rare = (np.bincount(views)[views] < SCORING.min_view_examples) | (examples < negatives.max())
    outliers, underrepresented = (
        tuple(dict.fromkeys(names[i] for i in order[::-1] if mask[i]))
        for mask in (is_outlier, is_rare & ~is_outlier)
    )
    false_indices = sample.image_indices[~sample.is_example][negatives >= scorer.threshold]
    false_count = len(set(false_indices[false_indices < frame_count].tolist()))
    miss_count = int((examples < scorer.threshold).sum())
    errors = ErrorCounts(len(names), miss_count, frame_count, false_count)
    return ValidationReport(len(names), float(precision.mean()), outliers, underrepresented, errors)
