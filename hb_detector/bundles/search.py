"""Detect one class in a frame: propose, parse and score windows, then apply NMS."""

import math
from typing import Any, NamedTuple

import numpy as np

from hb_detector.bundles import parsing, proposals
from hb_detector.bundles.class_model import BundlesModel
from hb_detector.bundles.config import SEARCH
from hb_detector.bundles.proposals import Candidates, select_candidates
from hb_detector.bundles.scoring import PackedPrior, compute_prior_scores
from hb_detector.core.annotations import Detection
from hb_detector.core.boxes import Array, Box, OrientedBox, clip_box, compute_iou
from hb_detector.core.settings import DEFAULT_THRESHOLD, resolve_min_size
from hb_detector.features.frame import FrameFeatures, PyramidLevel, get_level_indices
from hb_detector.features.nms import VOTING_IOU, is_overlapping, suppress_overlaps
from hb_detector.templates.windows import compute_upright_boxes


class _Window(NamedTuple):
    """One aligned candidate. Windows sort by `max_score`."""

    max_score: float  # upper bound of the calibrated score
    batch_index: int
    box: Array
    upright_box: list[float]
    view: int
    template_score: float
    prior_score: float


class _ScoredWindow(NamedTuple):
    score: float
    clipped_box: Box
    window: _Window
    parse: parsing.WindowParse
    voters: list[_Window]  # the windows that may take part in box voting


class BundlesSearch:
    """One class's detector. Limits are in pixels and radians; None selects the default."""

    def __init__(
        self,
        model: BundlesModel,
        min_size: float | None,
        max_size: float | None,
        max_rotation: float | None,
    ) -> None:
        self._model, self._min_size, self._max_size = model, min_size, max_size or math.inf
        default_rotation = model.search_limits.max_rotation
        self._max_rotation = default_rotation if max_rotation is None else max_rotation
        self._proposer = proposals.create_proposer(model.view_set, self._max_rotation)
        sizes = SEARCH.batch_sizes if model.view_set.has_templates else SEARCH.paper_batch_sizes
        factor = max(self._max_rotation / SEARCH.base_rotation, 1) ** 0.5
        self._batch_sizes = round(sizes[0] * factor), round(sizes[1] * factor)

    def _get_min_size(self, frame: FrameFeatures) -> float:
        default = self._model.search_limits.get_min_size(frame.width, frame.height)
        return resolve_min_size(self._min_size, self._max_size, default)

    def get_level_indices(self, frame: FrameFeatures) -> range:
        """Return the pyramid levels to search."""
        return get_level_indices(frame, self._get_min_size(frame), self._max_size)

    def warm_up(self, frame: FrameFeatures) -> None:
        """Run every kernel, regardless of the limits and of the content of `frame`."""
        self.propose(PyramidLevel(frame, get_level_indices(frame, frame.height / 2, math.inf)[0]))
        boxes = np.array([[frame.width / 2, frame.height / 2, frame.width, frame.height, 0]], float)
        candidates = Candidates(boxes, np.zeros(1, np.intp), np.zeros(1))
        view_set, prior = self._model.view_set, self._model.priors.pack(frame.height, 0)
        batch = select_candidates(view_set, frame, candidates, prior, (1, 1))
        self._score_window(frame, self._rank_windows(batch, prior)[0], 0, is_first=True)
        view = view_set.views[0]
        parsing.map_bundles_to_frame(view.window, view.shape.part_layout, boxes[0])
        suppress_overlaps(compute_upright_boxes(boxes), candidates.scores)

    def propose(self, level: PyramidLevel) -> Candidates:
        """Return the candidates on one level."""
        return self._proposer.propose(level, SEARCH.scan_effort)

    def verify(
        self, frame: FrameFeatures, groups: list[Candidates], threshold: float
    ) -> list[Detection]:
        """Score the best candidates, and further batches while detections fill them."""
        model, remaining = self._model, proposals.concatenate_candidates(groups)
        default_size = model.search_limits.get_min_size(frame.width, frame.height)
        prior = model.priors.pack(min(self._get_min_size(frame), default_size), self._max_rotation)
        min_score = min(threshold, DEFAULT_THRESHOLD)
        min_scores = model.scorer.invert_calibration(min_score) - model.scorer.max_increase
        results: list[_ScoredWindow] = []
        while len(remaining.boxes):
            batch = select_candidates(
                model.view_set, frame, remaining, prior, self._batch_sizes, min_scores
            )
            windows = self._rank_windows(batch, prior)
            scored = self._score_batch(frame, windows, min_score)
            results += scored
            objects = [result.clipped_box for result in scored if result.score >= DEFAULT_THRESHOLD]
            if not _is_crowded(batch, objects):
                break
            is_explained = _find_overlapping(remaining, objects)
            if not is_explained.any():
                break
            remaining = remaining.take(np.flatnonzero(~is_explained))
        results = [result for result in _suppress_windows(results) if result.score >= threshold]
        return [self._build_detection(frame, result) for result in results]

    def _rank_windows(self, batch: Candidates, prior: PackedPrior) -> list[_Window]:
        """Return the windows of `batch`, by descending upper bound of their score."""
        scorer, prior_scores = self._model.scorer, compute_prior_scores(batch.boxes, prior)
        bounds = batch.scores + prior_scores + scorer.max_increase[batch.views]
        columns = compute_upright_boxes(batch.boxes), batch.views, batch.scores, prior_scores
        max_scores, fields = map(scorer.calibrate, bounds.tolist()), map(np.ndarray.tolist, columns)
        windows = map(_Window, max_scores, range(len(bounds)), batch.boxes, *fields)
        return sorted(windows, reverse=True)

    def _score_batch(
        self, frame: FrameFeatures, windows: list[_Window], min_score: float
    ) -> list[_ScoredWindow]:
        """Score the windows within the size limits, unless NMS would certainly remove them."""
        min_size = self._get_min_size(frame) / SEARCH.size_tolerance
        max_size = self._max_size * SEARCH.size_tolerance
        voters = windows if self._model.view_set.has_templates else []
        results: list[_ScoredWindow] = []
        for window in windows:
            if window.max_score < min_score:
                break
            box = clip_box(window.upright_box, frame.width, frame.height)
            size = math.sqrt(abs(window.box[2] * window.box[3]))
            if not (min_size <= size <= max_size and min(box.w, box.h) >= 1):
                continue
            better_boxes = (r.clipped_box for r in results if r.score >= window.max_score)
            if any(is_overlapping(other, box) for other in better_boxes):
                continue
            score, parse = self._score_window(frame, window, min_score, window is windows[0])
            if parse and len(parse.best.scores) and score >= min_score:
                results.append(_ScoredWindow(score, box, window, parse, voters))
        return _suppress_windows(results)

    def _score_window(
        self, frame: FrameFeatures, window: _Window, min_score: float, is_first: bool
    ) -> tuple[float, parsing.WindowParse | None]:
        """Return the score and parse, or no parse if a perfect one would not reach `min_score`."""
        view_set, appearance = self._model.view_set, self._model.appearance
        scorer = self._model.scorer

        def compute_parse() -> Any:
            return parsing.parse_window(view_set, frame.pyramid, window.view, window.box)

        def compute_appearance() -> Any:
            histograms = appearance.vocabulary.compute_histograms(frame, window.box[None])
            return appearance.compute_cues(*histograms)[0].tolist()

        def compute_score(parts_score: float) -> float:
            cues = [window.template_score, parts_score, *appearance_cues]
            return scorer.calibrate(scorer.compute_raw_score(window.view, cues, window.prior_score))

        if is_first and frame.thread_pool.thread_count > 1:  # parse speculatively, in parallel
            jobs = [compute_parse, compute_appearance]
            parse, appearance_cues = frame.thread_pool.map(lambda job: job(), jobs)
        else:
            appearance_cues = compute_appearance()
            if compute_score(math.inf) < min_score:
                return 0.0, None
            parse = compute_parse()
        return compute_score(parse.score), parse

    def _build_detection(self, frame: FrameFeatures, result: _ScoredWindow) -> Detection:
        window, oriented_box = result.window, _compute_voted_box(result)
        view = self._model.view_set.views[window.view]
        parts, missing_parts = parsing.extract_parts(view, result.parse, window.box)
        upright_box = compute_upright_boxes(np.array([oriented_box]))[0].tolist()
        return Detection(
            label=self._model.label,
            score=result.score,
            box=clip_box(upright_box, frame.width, frame.height),
            view=2 * window.view + int(window.box[2] < 0),
            oriented_box=oriented_box,
            parts=parts,
            missing_parts=missing_parts,
            category_id=self._model.category_id,
        )


def _compute_voted_box(result: _ScoredWindow) -> OrientedBox:
    """Translate and scale a window's box to the mean of the upright boxes on the same object."""
    window, boxes = result.window, [result.window.upright_box]
    min_score = min(result.score, DEFAULT_THRESHOLD)  # independent of the detection threshold
    others = (v.upright_box for v in result.voters if v is not window and v.max_score >= min_score)
    boxes += [box for box in others if is_overlapping(box, boxes[0], VOTING_IOU, math.inf)]
    mean_box = [sum(column) / len(boxes) for column in zip(*boxes, strict=True)]
    return fit_oriented_box(window.box, mean_box)


def fit_oriented_box(oriented_box: Array, upright_box: list[float]) -> OrientedBox:
    """Translate and scale a (5,) box so that its object fills `upright_box`."""
    (x, y, w, h), (_, _, width, height, angle) = upright_box, oriented_box.tolist()
    _, _, own_w, own_h = compute_upright_boxes(oriented_box[None])[0].tolist()
    x_scale, y_scale, weight = w / own_w, h / own_h, math.cos(angle) ** 2
    width *= x_scale**weight * y_scale ** (1 - weight)
    height *= y_scale**weight * x_scale ** (1 - weight)
    return OrientedBox(x + w / 2, y + h / 2, abs(width), height, math.remainder(angle, math.tau))


def _suppress_windows(results: list[_ScoredWindow]) -> list[_ScoredWindow]:
    if len(results) < 2:
        return results
    boxes, scores = [r.clipped_box for r in results], [r.score for r in results]
    return [results[i] for i in suppress_overlaps(np.array(boxes), np.array(scores)).tolist()]


def _is_crowded(batch: Candidates, objects: list[Box]) -> bool:
    """Return whether `objects` fill so much of `batch` that they may have displaced others."""
    fraction = float(_find_overlapping(batch, objects).mean()) if len(objects) >= 2 else 0
    return len(objects) >= SEARCH.crowd_count or fraction >= SEARCH.crowd_fraction


def _find_overlapping(candidates: Candidates, objects: list[Box]) -> Array:
    ious = compute_iou(compute_upright_boxes(candidates.boxes), objects)
    return ious.max(axis=1) > SEARCH.crowd_iou
