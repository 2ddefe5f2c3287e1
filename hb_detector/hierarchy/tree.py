"""The density model: an object, P parts and K feature classes, against a background mixture.

A position is (x, y, log scale). A child's mean position is its parent's plus an offset that scales
with the parent. Its residual is Gaussian, with x and y in units of the child's scale. An instance
is a (P + 1, 3) array: the part positions x_p, then the object's. Boxes are (cx, cy, w, h).
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.interest_points import detect_interest_points
from hb_detector.features.simd import matmul, pad_columns

DESCRIPTOR_LENGTH = 32  # D
OFFSET, INVERSE_STD, LOG_PEAK = 0, 3, 6  # columns of a link: one packed child-parent Gaussian


@dataclass(frozen=True)
class DensityConfig:
    """Tuning constants of the density model."""

    exponent: float = 0.5  # tempers appearance densities, which are overconfident in D dimensions
    min_log_ratio: float = 0.5  # of a match's appearance density to the background's
    background: float = 0.02  # features per unit of area (at their scale) and of log scale
    batch_size: int = 192  # features whose densities fit the CPU cache


DENSITY = DensityConfig()


class LocalFeatures(NamedTuple):
    """The F features of an image."""

    positions: Array  # (F, 3) x_f
    descriptors: Array  # (F, D) float32 a_f
    background_log_densities: Array  # (F,) tempered, of the most probable background component

    def select_rows(self, indices: Array) -> 'LocalFeatures':
        """Return a subset of the features."""
        return LocalFeatures(*(column[indices] for column in self))


class FeatureMatches(NamedTuple):
    """Pairs of a feature and a class with similar appearance, sorted by feature."""

    features: Array  # indices f
    classes: Array  # indices k
    log_ratios: Array  # tempered log of N(a_f | a_k, Sigma_a) / p_background


@dataclass(frozen=True, eq=False)
class BackgroundModel:
    """p_background: a whitening transform of SIFT, and a mixture of M diagonal Gaussians."""

    whitening_offset: Array  # (D,)
    whitening_matrix: Array  # (128, D)
    weights: Array  # (M,)
    means: Array  # (M, D)
    variances: Array  # (M, D)

    @cached_property
    def _gaussians(self) -> Array:
        return _pack_gaussians(self.means, self.variances, self.weights)

    def score_components(self, descriptors: Array) -> Array:
        """Return the (F, M) tempered log densities of (F, D) descriptors, with padded columns."""
        return matmul(_expand_quadratic(descriptors), self._gaussians)

    def extract_features(
        self, frame: FrameFeatures, first_level: int = 0, rotation: float = 0.0
    ) -> LocalFeatures:
        """Detect and whiten the features of `frame` rotated by `rotation` radians."""
        points = detect_interest_points(frame, first_level, rotation)
        whitened = matmul(points.descriptors, self.whitening_matrix) - self.whitening_offset
        return LocalFeatures(points.positions, whitened, self.score_components(whitened).max(1))


@dataclass(frozen=True, eq=False)
class Tree:
    """The model parameters. All but the first two have one row per feature class."""

    part_offsets: Array  # (P, 3) from the object
    part_stds: Array  # (P, 3)
    presence_probabilities: Array  # (K,) pi_k
    parent_probabilities: Array  # (K, P) tau_pk
    feature_offsets: Array  # (K, P, 3) dx_pk
    feature_stds: Array  # (K, P, 3) square root of the diagonal of Sigma_dx
    descriptor_means: Array  # (K, D) a_k
    descriptor_variances: Array  # (K, D) diagonal of Sigma_a

    @cached_property
    def part_links(self) -> Array:
        """(P, 7) links from the parts to the object."""
        return _pack_links(self.part_offsets, self.part_stds, 1.0)

    @cached_property
    def links(self) -> Array:
        """(K, P, 7) links from the classes to the parts, weighted by tau_pk / p_background."""
        weights = self.parent_probabilities / DENSITY.background
        return _pack_links(self.feature_offsets, self.feature_stds, weights)

    @cached_property
    def parent_indices(self) -> Array:
        """(K,) the most probable part of each class."""
        return self.parent_probabilities.argmax(axis=1)

    @cached_property
    def mean_positions(self) -> Array:
        """(K, 3) the mean position of each class, for an object at (0, 0) with scale 1."""
        offsets = self.feature_offsets[np.arange(len(self.parent_indices)), self.parent_indices]
        return apply_offsets(self.part_offsets[self.parent_indices], offsets)

    @cached_property
    def part_boxes(self) -> Array:
        """(P, 4) the box around each part's classes, relative to the part."""
        weights = self.presence_probabilities[:, None] * (self.parent_probabilities > 0.5)
        return np.array(list(map(compute_extent, self.feature_offsets.swapaxes(0, 1), weights.T)))

    @cached_property
    def _gaussians(self) -> Array:
        return _pack_gaussians(self.descriptor_means, self.descriptor_variances, 1.0)

    def match_features(self, features: LocalFeatures) -> FeatureMatches:
        """Compare the appearance of every feature with every class."""
        _, descriptors, background = features
        thresholds = background + np.float32(DENSITY.min_log_ratio)
        terms, column_count = _expand_quadratic(descriptors), self._gaussians.shape[1]
        cells, values = [np.empty(0, np.intp)], [np.empty(0, np.float32)]
        for start in range(0, len(terms), DENSITY.batch_size):
            batch = slice(start, start + DENSITY.batch_size)
            densities = matmul(terms[batch], self._gaussians)
            matched = np.flatnonzero(densities > thresholds[batch, None])
            cells.append(matched + start * column_count)
            values.append(densities.reshape(-1)[matched])
        rows, columns = np.divmod(np.concatenate(cells), column_count)
        log_ratios = np.concatenate(values) - background[rows]
        return FeatureMatches(rows, columns, log_ratios.astype(float))

    def make_mean_instance(self, position: Array) -> Array:
        """Return the instance with the object at `position` and each part at its mean offset."""
        return np.vstack([apply_offsets(position, self.part_offsets), position])

    def select_classes(self, classes: Array) -> 'Tree':
        """Return the tree with a subset of the feature classes."""
        return replace(self, **{name: getattr(self, name)[classes] for name in _CLASS_FIELDS})

    def append_classes(self, other: 'Tree') -> 'Tree':
        """Return the tree extended by the classes of `other`, which has the same parts."""
        arrays = {n: np.concatenate([getattr(self, n), getattr(other, n)]) for n in _CLASS_FIELDS}
        return replace(self, **arrays)


_CLASS_FIELDS = [field.name for field in fields(Tree) if not field.name.startswith('part_')]


def apply_offsets(parents: Array, offsets: Array) -> Array:
    """Return the (..., 3) positions at `offsets` from `parents`."""
    return parents + offsets * np.exp(parents[..., 2:] * (1, 1, 0))


def compute_offsets(parents: Array, children: Array) -> Array:
    """Return the (..., 3) offsets of `children` from `parents`."""
    return (children - parents) * np.exp(-parents[..., 2:] * (1, 1, 0))


def transform_boxes(parents: Array, boxes: Array) -> Array:
    """Convert (..., 4) boxes relative to (..., 3) `parents` to absolute coordinates."""
    return boxes * np.exp(parents[..., 2:]) + parents[..., [0, 1, 0, 1]] * (1, 1, 0, 0)


def compute_extent(positions: Array, weights: Array) -> Array:
    """Return the box whose uniform distribution has the mean and variance of `positions`."""
    weights = (weights + 1e-9) / (weights + 1e-9).sum()
    centre = weights @ positions[:, :2]
    return np.hstack([centre, np.sqrt(12 * weights @ (positions[:, :2] - centre) ** 2 + 1)])


def _pack_links(offsets: Array, stds: Array, weights: Array | float) -> Array:
    with np.errstate(divide='ignore'):
        log_peaks = np.log(weights / stds.prod(axis=-1)) - 1.5 * math.log(2 * math.pi)
    return np.concatenate([offsets, 1 / stds, log_peaks[..., None]], axis=-1)


def _pack_gaussians(means: Array, variances: Array, weights: Array | float) -> Array:
    """Return the matrix that maps (a, a^2, 1) to tempered log densities, up to a constant."""
    constant = np.log(weights) - 0.5 * (means**2 / variances + np.log(variances)).sum(axis=1)
    coefficients = np.vstack([(means / variances).T, -0.5 / variances.T, constant])
    matrix = pad_columns(DENSITY.exponent * coefficients)
    matrix[-1, len(means) :] = -1e9
    return matrix


def _expand_quadratic(descriptors: Array) -> Array:
    return np.hstack([descriptors, descriptors**2, np.ones((len(descriptors), 1), np.float32)])
