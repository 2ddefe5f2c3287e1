"""Give a box its view, oriented box and parse, by aligning a class's templates with it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hb_detector.bundles.class_model import BundlesModel
from hb_detector.bundles.parsing import WindowParse, parse_window
from hb_detector.bundles.scoring import PARTS, TEMPLATE, compute_prior_scores
from hb_detector.core.boxes import Array, compute_box_sizes, compute_iou
from hb_detector.features.frame import FrameFeatures
from hb_detector.network.images import uncentre_boxes
from hb_detector.templates.alignment import align_boxes
from hb_detector.templates.windows import ROTATION_COUNT, ROTATION_STEP, compute_upright_boxes


@dataclass(frozen=True)
class MatchingParameters:
    """The search over views, mirror images and rotations. Counts grow with each quarter turn."""

    hypothesis_count: int = 24  # those whose aspect ratio is nearest to the box's
    rotation_cost: float = 0.3  # per radian, against the log of that ratio
    refined_count: int = 3  # hypotheses that are aligned a second time
    min_iou: float = 0.55  # with the box, below which an alignment step is undone


PARAMETERS = MatchingParameters()


class Match(NamedTuple):
    """The best explanation of a box. Scores are in stds of a template's on background."""

    view: int
    window: Array  # (5,) the oriented box in which `parse` lies
    parse: WindowParse
    template_score: float
    parse_score: float


class BoxMatcher:
    """Matches one class, within `max_rotation` radians of upright."""

    def __init__(self, model: BundlesModel, max_rotation: float) -> None:
        self._model, self._prior = model, model.priors.pack(1, max_rotation)
        self._count_factor = 1 + int(max_rotation / (math.pi / 2))
        step_count = math.ceil(max_rotation / ROTATION_STEP - 0.5)
        steps = range(max(-step_count, 1 - ROTATION_COUNT // 2), step_count + 1)
        rows = [
            (view, 0, 0, sign * w, h, step * ROTATION_STEP)
            for view, (w, h) in enumerate(model.view_set.unit_sides)
            for sign in (1, -1)
            for step in steps
        ]
        self._views, self._shapes = (
            np.array(rows)[:, 0].astype(np.intp),
            np.array(rows)[:, 1:].copy(),
        )
        upright = compute_upright_boxes(self._shapes)
        self._sizes, self._log_aspects = (
            compute_box_sizes(upright),
            np.log(upright[:, 2] / upright[:, 3]),
        )
        self._costs = (
            PARAMETERS.rotation_cost * np.abs(self._shapes[:, 4]) * (max_rotation < math.pi)
        )

    def match(self, frame: FrameFeatures, box: Array) -> Match:
        """Match the (cx, cy, w, h) `box`."""
        view_set, scorer = self._model.view_set, self._model.scorer
        costs = np.abs(self._log_aspects - math.log(box[2] / box[3])) + self._costs
        rows = np.argsort(costs, kind='stable')[: PARAMETERS.hypothesis_count * self._count_factor]
        windows, views = self._shapes[rows], self._views[rows]
        windows[:, :2] = box[:2]
        windows[:, 2:4] *= (compute_box_sizes(box) / self._sizes[rows])[:, None]
        for count in (PARAMETERS.refined_count * self._count_factor, 1):
            scores, moved = align_boxes(view_set.templates, frame.pyramid, windows, views)
            scores -= scorer.offsets[views, TEMPLATE]
            ious = compute_iou(compute_upright_boxes(moved), uncentre_boxes(box))
            best = np.argsort(-scores - compute_prior_scores(windows, self._prior))[:count]
            windows, views = np.where(ious >= PARAMETERS.min_iou, moved, windows)[best], views[best]
        view = int(views[0])
        parse = parse_window(view_set, frame.pyramid, view, windows[0])
        parse_score = (parse.score - scorer.offsets[view, PARTS]) * scorer.weights[PARTS]
        return Match(view, windows[0], parse, float(scores[best[0]]), float(parse_score))
