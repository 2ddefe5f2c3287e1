"""Detect all classes of a cascade model: parse and score its candidates, which then compete."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hb_detector.bundles.class_model import BundlesModel
from hb_detector.bundles.parsing import extract_parts
from hb_detector.bundles.search import fit_oriented_box
from hb_detector.cascade.candidates import Candidate, CandidateFinder, RotatedFrame
from hb_detector.cascade.matching import BoxMatcher, Match
from hb_detector.cascade.model import Cascade
from hb_detector.cascade.scanning import TemplateScanner
from hb_detector.core.annotations import Detection, Part
from hb_detector.core.boxes import Array, Box, compute_box_sizes
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.nms import is_overlapping
from hb_detector.network import images


@dataclass(frozen=True)
class SearchParameters:
    """The cues of the fusion, and NMS."""

    duplicate_iou: float = 0.55  # of detections of one object
    resolution_range: tuple[int, int] = (24, 60)  # sizes over which HOG cues gain their weight
    template_range: tuple[float, float] = (-3, 8)  # bounds of that cue
    parse_range: tuple[float, float] = (-1, 3)
    nested_overlap: tuple[float, float] = (0.2, 0.85)  # IoU and covered fraction, in one class
    other_class_iou: float = 0.6  # above which two classes claim one object


PARAMETERS = SearchParameters()


class CascadeSearch:
    """A `ModelSearch`. Limits are in pixels and radians; None selects the default."""

    def __init__(
        self,
        cascade: Cascade,
        classes: Sequence[BundlesModel],
        min_size: float | None = None,
        max_size: float | None = None,
        max_rotation: float | None = None,
        thread_count: int = 1,
    ) -> None:
        self._cascade, self._classes = cascade, classes
        rotations = [
            c.search_limits.max_rotation if max_rotation is None else max_rotation for c in classes
        ]
        self.matchers = list(map(BoxMatcher, classes, rotations))
        self._scanners = {
            index: TemplateScanner(classes[index], rotations[index])
            for index, fusion in enumerate(cascade.fusions)
            if fusion.is_scanned
        }
        limits = min_size, max_size, max_rotation
        self.finder = CandidateFinder(cascade, self._scanners, *limits, thread_count)

    def warm_up(self, frame: FrameFeatures) -> None:
        """Run every kernel once."""
        self.verify(frame, self.propose(frame), 0)
        for scanner in self._scanners.values():
            scanner.scan_frame(frame, frame.height / 4, math.inf)
        candidate = Candidate(np.array([0.5, 0.5, 1, 1]) * frame.height, 0, 0, 0, 0)
        self._build_detection(candidate, self.matchers[0].match(frame, candidate.box), 0)
        self._classes[0].build_diagrams()  # maps parts to pixels, which an empty parse does not

    def propose(self, frame: FrameFeatures) -> list[RotatedFrame]:
        """Run the proposal head, and the scans."""
        return self.finder.propose(frame)

    def verify(
        self, frame: FrameFeatures, proposals: list[RotatedFrame], threshold: float
    ) -> list[Detection]:
        """Return the detections that score at least `threshold`, one for each object."""
        detections = []
        for candidate in self.finder.find_candidates(frame, proposals):
            fusion = self._cascade.fusions[candidate.class_index]
            if fusion.compute_score(compute_cues(candidate, math.inf, math.inf)) < threshold:
                continue
            match = self.matchers[candidate.class_index].match(frame, candidate.box)
            cues = compute_cues(candidate, match.template_score, match.parse_score)
            if (score := fusion.compute_score(cues)) >= threshold:
                detections.append(self._build_detection(candidate, match, score))
        return suppress_competitors(detections)

    def _build_detection(self, candidate: Candidate, match: Match, score: float) -> Detection:
        model = self._classes[candidate.class_index]
        view, box = model.view_set.views[match.view], images.uncentre_boxes(candidate.box).tolist()
        parts: tuple[Part, ...] = ()
        missing_parts = tuple(range(len(view.shape.part_layout)))
        if len(match.parse.best.scores):
            parts, missing_parts = extract_parts(view, match.parse, match.window)
        return Detection(
            label=model.label,
            score=score,
            box=Box(*box),
            view=2 * match.view + int(match.window[2] < 0),
            oriented_box=fit_oriented_box(match.window, box),
            parts=parts,
            missing_parts=missing_parts,
            category_id=model.category_id,
        )


def compute_cues(candidate: Candidate, template_score: float, parse_score: float) -> Array:
    """Return the fusion's inputs, in the order of CUE_NAMES."""
    resolution = np.interp(compute_box_sizes(candidate.box), PARAMETERS.resolution_range, (0, 1))
    template = resolution * np.clip(template_score, *PARAMETERS.template_range)
    parse = resolution * np.clip(parse_score, *PARAMETERS.parse_range)
    logits = candidate.verifier_logit, candidate.proposer_logit
    return np.array([*logits, template, parse, resolution, 1, candidate.similarity])


def _is_same_object(first: Detection, second: Detection) -> bool:
    """A much smaller box inside another is a different object, such as one further away."""
    overlaps = partial(is_overlapping, first.box, second.box)
    if first.label != second.label:
        return overlaps(PARAMETERS.other_class_iou, math.inf)
    min_iou, coverage = PARAMETERS.nested_overlap
    return overlaps(min_iou, math.inf) and overlaps(PARAMETERS.duplicate_iou, coverage)


def suppress_competitors(
    detections: list[Detection],
    is_same_object: Callable[[Detection, Detection], bool] = _is_same_object,
) -> list[Detection]:
    """Keep the best detection of each object, by default whatever its class, best first."""
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        if not any(is_same_object(detection, other) for other in kept):
            kept.append(detection)
    return kept
