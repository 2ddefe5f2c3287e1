"""Propose candidate boxes on each pyramid level, then select and align the best."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hb_detector.bundles.config import PARSING, SEARCH
from hb_detector.bundles.scoring import PackedPrior, compute_prior_scores
from hb_detector.bundles.two_fan import SearchRange, TwoFans, find_all_parses
from hb_detector.bundles.views import ViewSet
from hb_detector.core.boxes import Array
from hb_detector.features.frame import FrameFeatures, PyramidLevel, compute_level_hog
from hb_detector.features.hog_bundles import X, Y, find_bundles
from hb_detector.features.jit import kernel
from hb_detector.features.nms import suppress_non_maxima
from hb_detector.templates.alignment import align_boxes
from hb_detector.templates.scan import FilterBank, scan_level
from hb_detector.templates.windows import ROTATION_COUNT, ROTATION_STEP, compute_upright_boxes

_NMS_SCORE_MARGIN = SEARCH.nms_score_margin
# The prior weight, score factor and slack of `_select_best`, before and after alignment.
_COARSE_STAGE = SEARCH.coarse_prior_weight, SEARCH.max_score_factor, SEARCH.coarse_slack
_ALIGNED_STAGE = 1.0, 1.0, SEARCH.aligned_slack


class Candidates(NamedTuple):
    """n candidate objects."""

    boxes: Array  # (n, 5) oriented
    views: Array  # (n,) indices into the class's views
    scores: Array  # (n,) of the templates or, under the paper's preset, of the parses

    def take(self, indices: Array) -> 'Candidates':
        """Return the candidates at `indices`."""
        return Candidates(self.boxes.take(indices, 0), self.views[indices], self.scores[indices])


_NO_CANDIDATES = Candidates(np.empty((0, 5)), np.empty(0, np.intp), np.empty(0))


def concatenate_candidates(groups: Iterable[Candidates]) -> Candidates:
    """Concatenate zero or more groups."""
    return Candidates(*map(np.concatenate, zip(_NO_CANDIDATES, *groups, strict=True)))


class TemplateProposer:
    """Scans with each view's coarse templates, mirrored and at each rotation in range."""

    def __init__(self, view_set: ViewSet, max_rotation: float) -> None:
        max_index = math.ceil(max_rotation / ROTATION_STEP - 0.5)
        rotations = range(max(-max_index, 1 - ROTATION_COUNT // 2), max_index + 1)
        sides = view_set.unit_sides
        entries = [
            (view.coarse_templates[mirror, rotation], (sign * w, h, rotation * ROTATION_STEP), i)
            for i, (view, (w, h)) in enumerate(zip(view_set.views, sides, strict=True))
            if view.coarse_templates is not None
            for mirror, sign in enumerate((1, -1))
            for rotation in rotations
        ]
        templates, shapes, views = zip(*entries, strict=True)
        self._bank = FilterBank.from_templates(templates, np.array(shapes), np.array(views))
        self._pca = view_set.hog_pca

    def propose(self, level: PyramidLevel, effort: float) -> Candidates:
        """Return the peaks on `level`."""
        return Candidates(*scan_level(level, self._pca, self._bank, effort))


class TwoFanProposer:
    """Parses whole levels with each view's two-fans, as the paper does (equations 5 and 6)."""

    def __init__(self, view_set: ViewSet, max_rotation: float) -> None:
        self._shapes = [
            (i, shape, view_set.unit_sides[i] * (sign, 1))
            for i, view in enumerate(view_set.views)
            for sign, shape in ((1, view.shape), (-1, view.shape.mirror()))
        ]
        size, factor = PARSING.object_size, PARSING.level_scale_factor
        self._limits = SearchRange(size / factor, size * factor, max_rotation)

    def propose(self, level: PyramidLevel, effort: float) -> Candidates:
        """Return the parses on `level`. The search is exact, so `effort` has no effect."""
        if level.index % 2:  # two-fans are scale invariant, so every second level suffices
            return _NO_CANDIDATES
        cell_size, groups = level.object_size / PARSING.object_size, []
        bundles = find_bundles(compute_level_hog(level.pyramid, cell_size))
        bundles[:, [X, Y]] -= 1  # the level's border
        for view, shape, unit_sides in self._shapes:
            tables = (table[: PARSING.level_fan_count] for table in shape.fans[1:])
            fans = TwoFans(shape.part_layout, *tables)
            min_score = PARSING.min_score_fraction * shape.max_score
            scores, _, matches, _ = find_all_parses(bundles, fans, self._limits, min_score)
            centres, factors = (cell_size * z for z in shape.fit_similarity(bundles, matches))
            sides = np.abs(factors)[:, None] * unit_sides
            boxes = np.column_stack([centres.real, centres.imag, sides, -np.angle(factors)])
            views = np.full(len(boxes), view)
            groups.append(Candidates(boxes, views, shape.normalise_scores(scores)))
        return concatenate_candidates(groups)


Proposer = TemplateProposer | TwoFanProposer


def create_proposer(view_set: ViewSet, max_rotation: float) -> Proposer:
    """Return the proposer for objects rotated by up to `max_rotation` radians."""
    return (TemplateProposer if view_set.has_templates else TwoFanProposer)(view_set, max_rotation)


def select_candidates(
    view_set: ViewSet,
    frame: FrameFeatures,
    proposals: Candidates,
    prior: PackedPrior,
    batch_sizes: tuple[int, int],
    min_scores: Array | None = None,
) -> Candidates:
    """Align the best `batch_sizes[0]` proposals, and align the best `batch_sizes[1]` again.

    Prune those whose template and prior scores are unlikely to reach (views,) `min_scores`.
    """
    min_scores = np.full(len(view_set.views), -np.inf) if min_scores is None else min_scores
    best = _select_best(proposals, prior, batch_sizes[0], min_scores, _COARSE_STAGE)
    coarse = proposals.take(best)
    aligned = _align_candidates(view_set, frame, coarse)
    best = _select_best(aligned, prior, batch_sizes[1], min_scores, _ALIGNED_STAGE)
    return _align_candidates(view_set, frame, aligned._replace(scores=coarse.scores).take(best))


def _align_candidates(view_set: ViewSet, frame: FrameFeatures, coarse: Candidates) -> Candidates:
    """Apply one regression step, and average the coarse and fine scores, if there are templates."""
    if not (view_set.has_templates and len(coarse.views)):
        return coarse

    def align_chunk(chunk: slice) -> Candidates:
        boxes, views, scores = coarse.boxes[chunk], coarse.views[chunk], coarse.scores[chunk]
        fine_scores, boxes = align_boxes(view_set.templates, frame.pyramid, boxes, views)
        scores = np.minimum((scores + fine_scores) / 2, SEARCH.max_score_factor * scores)
        return Candidates(boxes, views, scores)

    chunks = frame.thread_pool.split_range(len(coarse.views), SEARCH.min_boxes_per_thread)
    groups = frame.thread_pool.map(align_chunk, chunks)
    return concatenate_candidates(groups) if len(groups) > 1 else groups[0]


@kernel
def _select_best(
    candidates: Candidates,
    prior: PackedPrior,
    max_count: int,
    min_scores: Array,
    stage: tuple[float, float, float],
) -> Array:
    """Return the indices that survive NMS and pruning. Views with close scores may overlap."""
    (boxes, views, scores), (prior_weight, score_factor, slack) = candidates, stage
    prior_scores, upright_boxes = compute_prior_scores(boxes, prior), compute_upright_boxes(boxes)
    totals, group_ids, count = np.empty(len(boxes)), np.empty(len(boxes), np.intp), 0
    for i in range(len(boxes)):
        totals[i] = scores[i] + prior_weight * prior_scores[i]
        group_ids[i] = 2 * views[i] + (boxes[i, 2] < 0)
    best = suppress_non_maxima(upright_boxes, totals, group_ids, _NMS_SCORE_MARGIN, max_count)
    for i in best:
        best[count] = i
        count += score_factor * scores[i] + prior_scores[i] + slack >= min_scores[views[i]]
    return best[:count]
