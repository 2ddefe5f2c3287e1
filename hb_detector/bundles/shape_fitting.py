"""Match a shape to training examples, and estimate its means, reference pairs and variances."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hb_detector.bundles.config import PARSING, SHAPE
from hb_detector.bundles.two_fan import MISSING, SearchRange, compute_relations, find_best_parse
from hb_detector.bundles.views import Shape, get_centres, transform_bundles
from hb_detector.core.boxes import Array
from hb_detector.features.hog_bundles import HEIGHT, THETA, UNIFORM, WIDTH, X, Y


class ShapeMatches(NamedTuple):
    """A shape's best parse in each of n examples."""

    shape: Shape
    matches: Array  # (n, M) bundle indices, all MISSING where the reference pair fails equation 7
    gains: Array  # (n, M)

    @property
    def is_visible(self) -> Array:
        """(n, M) mask of the matched parts."""
        return self.matches != MISSING

    @property
    def support(self) -> int:
        """The number of examples with a parse."""
        return int(self.is_visible.any(axis=1).sum())

    @property
    def scores(self) -> Array:
        """(n,) log-likelihood ratios against the background."""
        return self.gains.sum(axis=1)

    def select_parts(self, parts: list[int]) -> 'ShapeMatches':
        """Return the model restricted to `parts`, whose first two are the reference pair."""
        shape = Shape.from_fixed_stds(self.shape.part_layout[parts])
        return ShapeMatches(shape, self.matches[:, parts], self.gains[:, parts])


class ExampleBundles(NamedTuple):
    """The bundles z^t of each example t, with its box centred on the origin and of size 1."""

    bundles: list[Array]
    max_rotation: float = PARSING.max_rotation  # between examples, in radians

    def match_shape(self, shape: Shape) -> ShapeMatches:
        """Solve equation 5 in each example."""
        limits = SearchRange.from_window(1.0, 0j, self.max_rotation)
        size = (len(self.bundles), len(shape.part_layout))
        matches, gains = np.full(size, MISSING), np.zeros(size)
        for i, bundles in enumerate(self.bundles):
            best = find_best_parse(bundles, shape.fans, limits)
            if len(best.scores) and best.gains[0, shape.reference_pairs[best.fans[0], 1]] > 0:
                matches[i], gains[i] = best.matches[0], best.gains[0]
        return ShapeMatches(shape, matches, gains)

    def rotate_to_shape(self, model: ShapeMatches) -> dict[int, Array]:
        """Return the bundles of the matched examples by index, rotated to the shape's frame."""
        shrinkage = self.max_rotation**2 / (self.max_rotation**2 + 9 * SHAPE.rotation_noise**2)
        rotated = {}
        for i in np.flatnonzero(model.is_visible.any(axis=1)).tolist():
            _, (factor,) = model.shape.fit_similarity(self.bundles[i], model.matches[i : i + 1])
            rotation = np.exp(-1j * shrinkage * np.angle(factor))
            rotated[i] = transform_bundles(self.bundles[i], rotation)
        return rotated

    def fit_means(self, model: ShapeMatches) -> Shape:
        """Return the shape with each part at the mean of its matched bundles (mu of equation 3)."""
        layout, is_visible = model.shape.part_layout.copy(), model.is_visible
        sums, orientations = np.zeros(layout.shape), np.zeros(len(layout), complex)
        for i, bundles in self.rotate_to_shape(model).items():
            matched = bundles[model.matches[i, is_visible[i]]]
            sums[is_visible[i]] += matched
            orientations[is_visible[i]] += np.exp(2j * matched[:, THETA])
        counts = is_visible.sum(axis=0)
        for column in (X, Y, HEIGHT, WIDTH):
            layout[counts > 0, column] = sums[counts > 0, column] / counts[counts > 0]
        layout[counts > 0, THETA] = np.angle(orientations[counts > 0]) / 2 % math.pi
        return replace(model.shape, part_layout=layout)

    def refine_model(self, model: ShapeMatches) -> ShapeMatches:
        """Re-estimate the means, and match again."""
        return self.match_shape(self.fit_means(model))


def estimate_shape_distribution(examples: ExampleBundles, model: ShapeMatches) -> Shape:
    """Add reference pairs to a composed model, and estimate sigma of equation 3 for each."""
    shape = add_reference_pairs(model)
    pairs, prior_stds = shape.reference_pairs, _compute_prior_stds(shape)
    model = examples.match_shape(replace(shape, relation_stds=prior_stds))
    shape = examples.fit_means(model)
    squares = SHAPE.prior_weight * prior_stds**2
    counts = np.full(shape.max_part_scores.shape, float(SHAPE.prior_weight))
    for bundles, matches in zip(examples.bundles, model.matches, strict=True):
        is_visible = matches != MISSING
        for k, (first, second) in enumerate(matches[pairs].tolist()):
            if MISSING not in (first, second) and first != second:
                errors = compute_relations(bundles, first, second)[matches] - shape.fans.means[k]
                errors[:, 1:3] = (errors[:, 1:3] + math.pi / 2) % math.pi - math.pi / 2
                squares[k, is_visible] += np.minimum(errors**2, 9 * prior_stds[k] ** 2)[is_visible]
                counts[k, is_visible] += 1
    stds = np.sqrt(squares / counts[..., None])
    visibility = (model.is_visible.sum(axis=0) + 2) / (model.support + 4)
    log_ratios = np.log(prior_stds / stds).sum(axis=2) + np.log(visibility / (1 - visibility))
    max_scores = np.clip(shape.max_part_scores + 0.5 * log_ratios, *SHAPE.part_score_range)
    return Shape(shape.part_layout, pairs, stds, max_scores)


def add_reference_pairs(model: ShapeMatches) -> Shape:
    """Return the shape with more pairs: distant, often matched edges that share few parts."""
    layout = model.shape.part_layout
    pairs = np.stack(np.triu_indices(len(layout), 1), axis=1)
    is_reversed = layout[pairs[:, 1], HEIGHT] > layout[pairs[:, 0], HEIGHT]
    pairs[is_reversed] = pairs[is_reversed, ::-1]  # the longer part first
    baselines = np.abs(np.diff(get_centres(layout)[pairs], axis=1))[:, 0]
    mean_gains = model.gains.mean(axis=0)
    mean_gains[0] = mean_gains[1]  # the reference pair has a single gain
    part_scores = mean_gains * (layout[:, UNIFORM] == 0) * layout[:, HEIGHT] ** 0.25
    scores = part_scores[pairs].prod(axis=1) * np.sqrt(baselines)
    scores[baselines < SHAPE.min_baseline] = 0
    selected, scores[0] = [np.array([0, 1])], 0
    while len(selected) < SHAPE.max_pair_count and scores.max() > 0:
        scores[np.isin(pairs, selected[-1]).any(axis=1)] *= SHAPE.shared_part_factor
        selected.append(pairs[scores.argmax()])
        scores[scores.argmax()] = 0
    return Shape.from_fixed_stds(layout, np.array(selected))


def _compute_prior_stds(shape: Shape) -> Array:
    """Return (K, M, 5) stds that give each part the same position tolerance under every pair."""
    means, ends = shape.fans.means, get_centres(shape.part_layout)[shape.reference_pairs]
    stds, (slope, intercept) = np.empty(means.shape), SHAPE.prior_size_std
    stds[..., 0] = SHAPE.prior_position_std / np.abs(ends[:, 1:] - ends[:, :1])
    stds[..., 1] = np.minimum(stds[..., 0] / (means[..., 0] + 1e-6), 1)
    stds[..., 2] = SHAPE.prior_theta_std
    stds[..., 3:] = slope * means[..., 3:] + intercept
    stds[np.arange(len(means)), shape.reference_pairs[:, 1], 1] = SHAPE.prior_baseline_std
    return stds
