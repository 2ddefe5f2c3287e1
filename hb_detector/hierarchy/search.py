"""Inference for one class: detect every instance, or compute an image's likelihood ratio."""

import cmath
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from hb_detector.core.annotations import Detection, Part
from hb_detector.core.boxes import Array, OrientedBox, clip_box
from hb_detector.core.settings import resolve_min_size
from hb_detector.features.frame import FrameFeatures, resize_frame
from hb_detector.features.interest_points import LOG_SCALE_STEP
from hb_detector.features.nms import suppress_overlaps
from hb_detector.hierarchy.class_model import HierarchyModel
from hb_detector.hierarchy.fitting import NO_FEATURE, InstanceFit, compute_evidence
from hb_detector.hierarchy.tree import Tree, transform_boxes
from hb_detector.hierarchy.voting import InstanceFitter


@dataclass(frozen=True)
class SearchConfig:
    """Tuning constants of detection and classification."""

    min_part_features: float = 1.5  # a part with fewer features is missing
    min_part_score: float = 0.1  # likewise, as a fraction of its mean feature count
    rotation_tolerance: float = math.radians(20)  # each way, of one upright search
    rotation_step: float = math.radians(30)  # between searches
    min_feature_scale: float = 1.75  # the smallest object may lack finer features of the model
    min_level: int = -3  # pyramid level; a frame is at most doubled
    max_rejections: int = 10  # consecutive proposals with no new object that end a search
    size_tolerance: float = 1.25  # factor by which a detection may exceed the size limits
    duplicate_tolerance: float = 0.15  # difference between duplicate boxes, in box sides
    score_exponent: int = 4  # maps evidence over its threshold to the score's odds
    classify_levels: tuple[int, int] = (-5, 3)  # object scales, relative to the training images
    classify_proposals: int = 8  # fitted per image
    context_weight: int = 100  # the feature count that an image is normalised to
    max_cost: int = 300  # bound on the log likelihood that classification subtracts


SEARCH = SearchConfig()


class Candidate(NamedTuple):
    """A fitted instance, in the coordinates of the rotated frame."""

    positions: Array  # (F, 3) of the frame's features
    fit: InstanceFit
    box: Array  # (cx, cy, w, h)
    evidence: float


class HierarchySearch:
    """One class's detector. Limits are in pixels and radians; None selects the model's."""

    def __init__(
        self,
        model: HierarchyModel,
        min_size: float | None,
        max_size: float | None,
        max_rotation: float | None,
    ) -> None:
        self._model, self._min_size, self._max_size = model, min_size, max_size or math.inf
        limit = model.search_limits.max_rotation if max_rotation is None else max_rotation
        step = SEARCH.rotation_step
        count = max(math.ceil((limit - SEARCH.rotation_tolerance) / step - 1e-6), 0)
        self._rotations = [i * step for i in range(-count, count + 1) if i * step > 0.1 - math.pi]

    def warm_up(self, frame: FrameFeatures) -> None:
        """Run every kernel once, whatever `frame` shows."""
        features = self._model.background.extract_features(frame, 3).select_rows(np.arange(2))
        features.background_log_densities[:] -= 1e3  # so that every feature matches
        fitter = InstanceFitter(self._model.tree, features)
        next(fitter.propose_instances(self._model.size, 0, 0), None)
        fitter.fit_proposal(self._model.tree.make_mean_instance(np.zeros(3)))
        suppress_overlaps(np.ones((1, 4)), np.ones(1))

    def detect_objects(self, frame: FrameFeatures, threshold: float) -> list[Detection]:
        """Return the detections that score at least `threshold`."""
        model = self._model
        detections = [
            _build_detection(model, candidate, rotation, frame)
            for rotation in self._rotations
            for candidate in _explain_away(model, self.find_candidates(frame, rotation))
            if _compute_score(model, candidate) >= threshold
        ]
        detections = [detection for detection in detections if min(detection.box[2:]) >= 1]
        boxes = np.reshape([detection.box for detection in detections], (-1, 4))
        scores = np.array([detection.score for detection in detections])
        kept = (detections[i] for i in suppress_overlaps(boxes, scores))
        # Oversized objects are dropped only after NMS, or their fragments would be reported.
        max_size = SEARCH.size_tolerance * self._max_size
        return [d for d in kept if d.oriented_box.w * d.oriented_box.h <= max_size * max_size]

    def find_candidates(self, frame: FrameFeatures, rotation: float = 0.0) -> Iterator[Candidate]:
        """Fit proposals in `frame` rotated by `rotation` radians, until no new objects appear."""
        model, tolerance = self._model, SEARCH.size_tolerance
        default_min_size = model.search_limits.get_min_size(frame.width, frame.height)
        min_size = resolve_min_size(self._min_size, self._max_size, default_min_size)
        max_size = tolerance * math.sqrt(frame.width * frame.height)
        low, high = math.log(min_size / model.size), math.log(max_size / model.size)
        level = round((low + math.log(SEARCH.min_feature_scale)) / LOG_SCALE_STEP)
        features = model.background.extract_features(frame, max(level, SEARCH.min_level), rotation)
        fitter = InstanceFitter(model.tree, features)
        accepted, rejection_count = np.empty((0, 4)), 0
        for proposal in fitter.propose_instances(model.size, low, high):
            if _is_duplicate(transform_boxes(proposal[-1], model.box), accepted):
                continue
            fit, rejection_count = fitter.fit_proposal(proposal), rejection_count + 1
            box = transform_boxes(fit.instance[-1], model.box)
            if min_size / tolerance <= math.sqrt(box[2:].prod()) <= max_size * tolerance:
                evidence = compute_evidence(model.tree, fit)
                yield Candidate(features.positions, fit, box, evidence)
                if evidence >= model.evidence_threshold and not _is_duplicate(box, accepted):
                    accepted, rejection_count = np.vstack([accepted, box]), 0
            if rejection_count >= SEARCH.max_rejections:
                return


def _is_duplicate(box: Array, others: Array) -> bool:
    tolerances = SEARCH.duplicate_tolerance * others[:, [2, 3, 2, 3]]
    return bool((np.abs(box - others) < tolerances).all(axis=1).any())


def _explain_away(model: HierarchyModel, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Remove from each candidate's evidence the features inside a stronger accepted box."""
    accepted = np.empty((0, 4))
    for positions, fit, box, evidence in sorted(candidates, key=lambda c: -c.evidence):
        if len(accepted):
            distances = np.abs(positions[fit.feature_indices, None, :2] - accepted[:, :2])
            is_explained = (distances < accepted[:, 2:] / 2).all(axis=2).any(axis=1)
            remaining = np.where(is_explained, NO_FEATURE, fit.feature_indices)
            evidence = compute_evidence(model.tree, fit._replace(feature_indices=remaining))
        if evidence >= model.evidence_threshold:
            accepted = np.vstack([accepted, box])
        yield Candidate(positions, fit, box, evidence)


def _compute_score(model: HierarchyModel, candidate: Candidate) -> float:
    odds = (candidate.evidence / model.evidence_threshold) ** SEARCH.score_exponent
    return odds / (1 + odds)


def _build_detection(
    model: HierarchyModel, candidate: Candidate, rotation: float, frame: FrameFeatures
) -> Detection:
    tree, fit = model.tree, candidate.fit
    angle = math.remainder(rotation + _estimate_rotation(tree, candidate), 2 * math.pi)

    def unrotate_box(box: Array) -> OrientedBox:
        cx, cy, w, h = box.tolist()
        centre = complex(cx, cy) * cmath.exp(-1j * rotation)
        return OrientedBox(centre.real, centre.imag, w, h, angle)

    counts = fit.posteriors.sum(axis=0)
    mean_counts = tree.presence_probabilities @ tree.parent_probabilities
    scores = np.minimum(counts / np.maximum(mean_counts, 1), 1)
    is_visible = (counts >= SEARCH.min_part_features) & (scores >= SEARCH.min_part_score)
    part_boxes = transform_boxes(fit.instance[:-1], tree.part_boxes)
    parts = [Part(p, unrotate_box(box), float(scores[p])) for p, box in enumerate(part_boxes)]
    oriented_box = unrotate_box(candidate.box)
    return Detection(
        label=model.label,
        score=_compute_score(model, candidate),
        box=clip_box(oriented_box.upright(), frame.width, frame.height),
        view=0,
        oriented_box=oriented_box,
        parts=tuple(part for part in parts if is_visible[part.index]),
        missing_parts=tuple(np.flatnonzero(~is_visible).tolist()),
        category_id=model.category_id,
    )


def _estimate_rotation(tree: Tree, candidate: Candidate) -> float:
    """Return the counter-clockwise angle that best aligns the classes with their features."""
    classes = np.flatnonzero(candidate.fit.posteriors.sum(axis=1) > 0.5)
    if len(classes) < 3:
        return 0.0
    expected = tree.mean_positions[classes, :2] @ (1, 1j)
    actual = candidate.positions[candidate.fit.feature_indices[classes], :2] @ (1, 1j)
    return cmath.phase(np.vdot(actual - actual.mean(), expected - expected.mean()))


def compute_log_likelihood_ratio(model: HierarchyModel, frame: FrameFeatures) -> float:
    """Return the best evidence, minus the model's cost, plus a context term, at a standard area."""
    features = model.background.extract_features(frame.get_cached(resize_to_area, model.image_size))
    fitter = InstanceFitter(model.tree, features)
    low, high = (level * LOG_SCALE_STEP for level in SEARCH.classify_levels)
    proposals = islice(fitter.propose_instances(model.size, low, high), SEARCH.classify_proposals)
    fits = map(fitter.fit_proposal, proposals)
    evidence = max((compute_evidence(model.tree, fit) for fit in fits), default=0.0)
    # The density's constant, -sum_k log(1 - pi_k), treats absences as independent and so rejects
    # any atypical example. This cost replaces it, and is bounded for rigid classes.
    cost = model.median_evidence * SEARCH.max_cost / (model.median_evidence + SEARCH.max_cost)
    components = model.background.score_components(features.descriptors).argmax(axis=1)
    context = float(model.context_weights[components].sum())
    return evidence - cost + SEARCH.context_weight * context / max(len(components), 1)


def resize_to_area(frame: FrameFeatures, size: float) -> FrameFeatures:
    """Return `frame` in grey, with an area of `size` squared pixels."""
    return FrameFeatures(resize_frame(frame, size / math.sqrt(frame.width * frame.height)))
