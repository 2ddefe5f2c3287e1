"""Propose instances by Hough voting: steps 1 to 4 of the slides' "Instantiating a Model Instance".

The pyramid has one level per object scale. Its cell size is proportional to that scale.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.interest_points import LOG_SCALE_STEP
from hb_detector.features.jit import kernel
from hb_detector.hierarchy.fitting import FITTING, InstanceFit, fit_instance, gate_matches
from hb_detector.hierarchy.tree import FeatureMatches, LocalFeatures, Tree


@dataclass(frozen=True)
class VotingConfig:
    """Tuning constants of Hough voting."""

    cells_per_object: int = 14  # per square root of the object's area
    weight_offset: float = 3.0  # added to w_k, so that a single weak match has no full vote
    scale_radius: float = 1.5  # levels over which a vote decays to 0
    peak_radius: int = 2  # cells, for NMS and for the search for a part's maximum
    min_part_peak: float = 0.25  # as a fraction of the highest part's maximum


VOTING = VotingConfig()
_LOG_SCALE_RADIUS = VOTING.scale_radius * LOG_SCALE_STEP
_SMOOTHING_KERNEL = np.array([0.5, 1, 0.5], np.float32)


class _Level(NamedTuple):
    log_scale: float
    cell_size: float  # pixels
    part_votes: Array  # (P, rows, columns), already shifted by each part's offset
    object_votes: Array  # (rows, columns)


class InstanceFitter:
    """Proposes and fits instances of a tree among the features of one image."""

    def __init__(self, tree: Tree, features: LocalFeatures) -> None:
        self.tree, self.positions = tree, features.positions
        self.matches = tree.match_features(features)

    def propose_instances(self, size: float, low: float, high: float) -> Iterator[Array]:
        """Yield instances of `size` pixels times exp(`low`) to exp(`high`), by descending vote."""
        tree, (features, classes, log_ratios) = self.tree, self.matches
        if not len(features) or low > high:
            return
        origin = np.append(self.positions[:, :2].min(axis=0), 0)
        extent, parents = np.ptp(self.positions[:, :2], axis=0), tree.parent_indices[classes]
        class_totals = np.bincount(classes, log_ratios) + VOTING.weight_offset  # w_k
        positions, weights = self.positions[features] - origin, log_ratios / class_totals[classes]
        votes = np.column_stack([positions, tree.mean_positions[classes], weights])
        levels = []
        for log_scale in np.arange(low, high + LOG_SCALE_STEP / 2, LOG_SCALE_STEP):
            cell_size = size * math.exp(log_scale) / VOTING.cells_per_object
            columns, rows = (extent / cell_size).astype(int) + 2
            part_votes = np.zeros((len(tree.part_offsets), rows, columns), np.float32)
            _cast_votes(votes, parents, log_scale, cell_size, part_votes)
            for plane in part_votes:
                plane[:] = _smooth_votes(plane)
            object_votes = _smooth_votes(np.log1p(part_votes).sum(axis=0))
            levels.append(_Level(log_scale, cell_size, part_votes, object_votes))
        for level, row, column in _find_maxima(levels):
            yield _assign_parts(tree, level, row, column) + origin

    def select_matches(self, instance: Array) -> FeatureMatches:
        """Return the matches that can affect a fit that starts at `instance`."""
        tree = self.tree
        return gate_matches(tree.links, tree.parent_indices, self.positions, self.matches, instance)

    def fit_proposal(self, proposal: Array) -> InstanceFit:
        """Refine an instance by EM."""
        matches = self.select_matches(proposal)
        return fit_instance(self.tree, self.positions, matches, proposal, FITTING.step_count)


def _smooth_votes(votes: Array) -> Array:
    taps = _SMOOTHING_KERNEL
    return cv2.sepFilter2D(votes, -1, taps, taps, borderType=cv2.BORDER_CONSTANT)


@kernel
def _cast_votes(votes: Array, parents: Array, log_scale: float, cell: float, out: Array) -> None:
    """Add (n, 7) votes (feature position, class position, weight) bilinearly to one level."""
    scale, rows, columns = math.exp(log_scale), out.shape[1], out.shape[2]
    for m in range(len(votes)):
        scale_weight = 1 - abs(votes[m, 2] - votes[m, 5] - log_scale) / _LOG_SCALE_RADIUS
        if scale_weight > 0:
            x = (votes[m, 0] - scale * votes[m, 3]) / cell
            y = (votes[m, 1] - scale * votes[m, 4]) / cell
            if 0 <= x < columns - 1 and 0 <= y < rows - 1:
                p, u, v, weight = parents[m], int(x), int(y), scale_weight * votes[m, 6]
                right, lower = x - u, y - v
                out[p, v, u] += weight * (1 - lower) * (1 - right)
                out[p, v, u + 1] += weight * (1 - lower) * right
                out[p, v + 1, u] += weight * lower * (1 - right)
                out[p, v + 1, u + 1] += weight * lower * right


def _find_maxima(levels: list[_Level]) -> Iterator[tuple[_Level, int, int]]:
    """Yield (level, row, column) by descending vote, with NMS between adjacent levels."""
    level_peaks = []
    for i, (*_, votes) in enumerate(levels):
        cells = np.flatnonzero((votes >= cv2.dilate(votes, None)) & (votes > 0))
        level_peaks.append(np.column_stack([votes.flat[cells], np.full(len(cells), i), cells]))
    peaks, kept = np.concatenate(level_peaks), defaultdict[int, list[complex]](list)
    for peak in np.argsort(-peaks[:, 0], kind='stable'):
        i, cell = map(int, peaks[peak, 1:])
        row, column = divmod(cell, levels[i].object_votes.shape[1])
        point = complex(column, row) * levels[i].cell_size
        radius = VOTING.peak_radius * levels[i].cell_size
        if all(abs(point - other) > radius for other in kept[i - 1] + kept[i + 1]):
            kept[i].append(point)
            yield levels[i], row, column


def _assign_parts(tree: Tree, level: _Level, row: int, column: int) -> Array:
    """Put each part on a strong maximum near its mean offset, or else at that offset."""
    cell_size, radius = level.cell_size, VOTING.peak_radius
    position = np.array([column * cell_size, row * cell_size, level.log_scale])
    instance = tree.make_mean_instance(position)
    top, left = max(row - radius, 0), max(column - radius, 0)
    windows = level.part_votes[:, top : row + radius + 1, left : column + radius + 1]
    min_vote = VOTING.min_part_peak * windows.max()
    for part, votes in enumerate(windows):
        v, u = divmod(int(votes.argmax()), votes.shape[1])
        dv, du = top + v - row, left + u - column
        if votes[v, u] >= min_vote and max(abs(dv), abs(du)) < radius:
            instance[part, :2] += du * cell_size, dv * cell_size
    return instance
