"""Propose boxes with a class's templates, which find outlines that the network misses."""

import numpy as np

from hb_detector.bundles import proposals
from hb_detector.bundles.class_model import BundlesModel
from hb_detector.bundles.config import SEARCH
from hb_detector.bundles.scoring import TEMPLATE, compute_prior_scores
from hb_detector.core.boxes import Array
from hb_detector.features.frame import FrameFeatures, PyramidLevel, get_level_indices
from hb_detector.features.nms import suppress_overlaps
from hb_detector.network.images import centre_boxes
from hb_detector.templates.windows import compute_upright_boxes

MIN_SIZE = 64  # in pixels; the cost grows with the inverse square, and the network covers the rest
BATCH_SIZES = 16, 6  # candidates aligned once, and then twice
MAX_BOX_COUNT = 4


class TemplateScanner:
    """Scans for one class, within `max_rotation` radians of upright."""

    def __init__(self, model: BundlesModel, max_rotation: float) -> None:
        self._model, self._max_rotation = model, max_rotation
        self._proposer = proposals.create_proposer(model.view_set, max_rotation)

    def propose(
        self, frame: FrameFeatures, min_size: float, max_size: float
    ) -> tuple[Array, Array]:
        """Scan the sizes within the limits that are worth the time."""
        default_size = self._model.search_limits.get_min_size(frame.width, frame.height)
        typical_size = default_size * self._model.priors.min_typical_scale
        return self.scan_frame(frame, max(min_size, MIN_SIZE, typical_size / 2), max_size)

    def scan_frame(
        self, frame: FrameFeatures, min_size: float, max_size: float
    ) -> tuple[Array, Array]:
        """Return the best few (cx, cy, w, h) boxes, and their scores above the hard negatives'."""
        model = self._model
        levels = (PyramidLevel(frame, i) for i in get_level_indices(frame, min_size, max_size))
        peaks = proposals.concatenate_candidates(
            self._proposer.propose(level, SEARCH.scan_effort) for level in levels
        )
        if not len(peaks.boxes):
            return np.empty((0, 4)), np.empty(0)
        prior = model.priors.pack(model.search_limits.min_size, self._max_rotation)
        best = proposals.select_candidates(model.view_set, frame, peaks, prior, BATCH_SIZES)
        boxes = compute_upright_boxes(best.boxes)
        order = suppress_overlaps(boxes, best.scores + compute_prior_scores(best.boxes, prior))
        scores = best.scores - model.scorer.offsets[best.views, TEMPLATE]
        return centre_boxes(boxes[order[:MAX_BOX_COUNT]]), scores[order[:MAX_BOX_COUNT]]
