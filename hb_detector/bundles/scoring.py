"""Fuse the cues and the box prior into one calibrated score.

A raw score is in stds of a template score on generic background. Each other cue is standardised
on the hard negatives, then weighted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hb_detector.bundles.config import SCORING
from hb_detector.core.boxes import Array, wrap_angles
from hb_detector.features.jit import inline_kernel, kernel

CUE_NAMES = ('template', 'parts', 'prototypes', 'words', 'colour')
TEMPLATE, PARTS, PROTOTYPES, WORDS, COLOUR = range(5)  # colour is NaN in a grey frame

_SIZE_WEIGHT, _SMALL_SIZE_COST = SCORING.size_weight, SCORING.small_size_cost
_ROTATION_COST = SCORING.rotation_cost
_wrap_angle = inline_kernel(wrap_angles)


class PackedPrior(NamedTuple):
    """`BoxPriors` for one search, in the layout that the kernels read."""

    min_size: float
    log_min_scale: float
    max_scale: float
    max_rotation: float
    mirror_log_odds: float


@dataclass(frozen=True)
class BoxPriors:
    """The prior distribution of boxes. Scales are multiples of the smallest size searched."""

    min_typical_scale: float
    max_typical_scale: float
    max_typical_rotation: float  # in radians
    mirrored_fraction: float  # of the examples, relative to their view

    def pack(self, min_size: float, max_rotation: float) -> PackedPrior:
        """Return the prior for a search from `min_size` pixels and up to `max_rotation` radians."""
        if max_rotation < math.pi:
            max_rotation = max(self.max_typical_rotation, max_rotation - SCORING.rotation_margin)
        odds = self.mirrored_fraction / (1 - self.mirrored_fraction)
        scales = math.log(self.min_typical_scale), float(self.max_typical_scale)
        log_odds = SCORING.mirror_weight * math.log(odds)
        return PackedPrior(float(min_size), *scales, float(max_rotation), log_odds)


@kernel
def compute_prior_scores(boxes: Array, prior: PackedPrior) -> Array:
    """Return the prior's term of the raw score for each of (n, 5) boxes."""
    out = np.empty(len(boxes))
    for i in range(len(boxes)):
        scale = math.sqrt(abs(boxes[i, 2] * boxes[i, 3])) / prior.min_size
        log_scale = math.log(min(scale, prior.max_scale))
        cost = _SMALL_SIZE_COST * max(prior.log_min_scale - log_scale, 0)
        cost += _ROTATION_COST * max(abs(_wrap_angle(boxes[i, 4])) - prior.max_rotation, 0)
        mirror_cost = max(prior.mirror_log_odds * np.sign(boxes[i, 2]), 0)
        out[i] = _SIZE_WEIGHT * log_scale - cost - mirror_cost
    return out


@dataclass(frozen=True, eq=False)
class Scorer:
    """Maps cues to a score from 0 to 1, where 0.5 separates objects from background."""

    weights: Array  # (5,) per unit of each cue
    offsets: Array  # (views, 5) the cues' values on background
    max_contributions: Array  # (5,) upper bounds of the weighted cues
    threshold: float  # the raw score that maps to 0.5
    scale: float  # threshold + scale maps to 0.75

    def compute_raw_score(self, view: int, cues: Sequence[float], prior_score: float) -> float:
        """Return the raw score of one window's five cues. NaN cues are omitted."""
        total = sum(
            min((cue - offset) * weight, limit)
            for cue, (offset, weight, limit) in zip(cues, self._coefficients[view], strict=True)
            if not math.isnan(cue)
        )
        return min(total, cues[TEMPLATE] + float(self.max_increase[view])) + prior_score

    @cached_property
    def _coefficients(self) -> list[list[list[float]]]:
        columns = np.broadcast_arrays(self.offsets, self.weights, self.max_contributions)
        return np.stack(columns, axis=2).tolist()

    @cached_property
    def max_increase(self) -> Array:
        """(views,) upper bound of the raw score minus the template and prior scores.

        Appearance may confirm a shape but not replace it, so the search can skip most windows.
        """
        if self.weights[TEMPLATE] == 0:
            return np.full(len(self.offsets), math.inf)
        return SCORING.max_increase - self.offsets[:, TEMPLATE]

    def calibrate(self, raw_score: float) -> float:
        """Apply a Cauchy CDF, whose heavy tails keep confident detections distinguishable."""
        return 0.5 + math.atan((raw_score - self.threshold) / self.scale) / math.pi

    def invert_calibration(self, score: float) -> float:
        """Return the raw score that `calibrate` maps to `score`."""
        return self.threshold + self.scale * math.tan((score - 0.5) * math.pi)
