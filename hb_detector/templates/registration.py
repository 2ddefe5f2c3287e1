"""Register rotated examples with each other, and fit a view's oriented box to their labels.

On an asymmetric object, the centre and size of the upright box depend on the rotation. Oriented
boxes derived from such labels are offset from each other, which splits one view into several.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from hb_detector.core.boxes import Array, compute_box_sizes
from hb_detector.features.pyramid import Pyramid
from hb_detector.templates import windows
from hb_detector.templates.config import CLUSTERING
from hb_detector.templates.training import Whitener, extract_features, normalise_rows

_GRID = list(itertools.product((0, -1, 1), repeat=2))  # zero first, so that a tie keeps the box
_TRANSLATIONS = np.array([(x, y, 0, 0, 0) for x, y in _GRID])
_SCALES_AND_ROTATIONS = np.array([(0, 0, scale, scale, angle) for scale, angle in _GRID])


def register_examples(pyramids: Sequence[Pyramid], boxes: Array) -> Array:
    """Return (n, 5) boxes of one aspect ratio, each moved to match the mean of the others."""
    boxes = _equalise_aspect_ratios(boxes)
    aspect_ratio = abs(boxes[0, 2]) / boxes[0, 3]
    window = windows.Window.from_aspect_ratio(aspect_ratio, CLUSTERING.registration_size)
    whitener = Whitener(np.ones((window.rows + 2, window.columns + 2), bool))

    def compute_descriptors(pyramid: Pyramid, trials: Array) -> Array:
        return normalise_rows(whitener.whiten(extract_features(window, pyramid, trials)))

    descriptors = np.concatenate(list(map(compute_descriptors, pyramids, boxes[:, None])))
    for step in CLUSTERING.registration_steps:
        for deltas in (step * _TRANSLATIONS, step * _SCALES_AND_ROTATIONS):
            for i, pyramid in enumerate(pyramids):
                trials = windows.apply_box_deltas(np.tile(boxes[i], (len(deltas), 1)), deltas)
                candidates = compute_descriptors(pyramid, trials)
                best = (candidates @ (descriptors.sum(axis=0) - descriptors[i])).argmax()
                boxes[i], descriptors[i] = trials[best], candidates[best]
    return boxes


def fit_to_upright_boxes(boxes: Array, labels: Array) -> Array:
    """Return (n, 5) registered boxes after the common delta that best fits (n, 4) `labels`."""
    boxes = _equalise_aspect_ratios(boxes)

    def apply_delta(delta: Array) -> Array:
        return windows.apply_box_deltas(boxes, np.tile([*delta, 0], (len(boxes), 1)))

    def compute_residuals(delta: Array) -> Array:
        upright_boxes = windows.compute_upright_boxes(apply_delta(delta))
        errors = (upright_boxes - labels) / np.tile(labels[:, 2:], 2)
        corner_errors = [errors[:, :2], errors[:, :2] + errors[:, 2:]]
        return np.append(corner_errors, CLUSTERING.box_fit_ridge * delta)

    return apply_delta(least_squares(compute_residuals, np.zeros(4)).x)


def _equalise_aspect_ratios(boxes: Array) -> Array:
    """Return the boxes with unchanged areas and the median aspect ratio."""
    sizes = compute_box_sizes(boxes)
    width_factor = np.median(np.abs(boxes[:, 2]) / sizes)
    widths = np.sign(boxes[:, 2]) * sizes * width_factor
    return np.column_stack([boxes[:, :2], widths, sizes / width_factor, boxes[:, 4]])
