"""Score and align boxes with the views' fine templates, and detect occlusion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.jit import inline_kernel, kernel
from hb_detector.features.pyramid import Pyramid, extract_hog_windows
from hb_detector.features.simd import LANES, allocate_aligned, load, matmul_into, reduce_sum, splat
from hb_detector.templates import windows
from hb_detector.templates.config import TEMPLATE
from hb_detector.templates.windows import BORDER_CELLS, MARGIN_CELLS, HogPca, Window

_MAX_BOX_DELTA = TEMPLATE.max_box_delta
_OCCLUSION_RADIUS, _OCCLUSION_LOG_ODDS = TEMPLATE.occlusion_radius, TEMPLATE.occlusion_log_odds


@dataclass(frozen=True, eq=False)
class Template:
    """Linear functions of a window's flattened features."""

    window: Window
    weights: Array  # (length,) of the score, in stds of generic background
    regression_weights: Array  # (length + 1, 5) of the box delta to the object, with the bias last


class PackedTemplates(NamedTuple):
    """The templates of V views, in the layout that the kernels read."""

    grids: Array  # (V, 3) columns, rows, and the index of the first cell in `weights`
    weights: Array  # (cells, 6, 16) of the box delta and the score
    biases: Array  # (V, 5) of the box delta
    centred_projection: Array  # of the `HogPca`
    hog_mean: Array

    @classmethod
    def from_templates(cls, templates: Sequence[Template], pca: HogPca) -> 'PackedTemplates':
        """Pack one template per view."""
        matrices = [np.column_stack([t.regression_weights[:-1], t.weights]) for t in templates]
        starts = np.cumsum([0, *map(len, matrices)]) // LANES
        weights = allocate_aligned(starts[-1] * 6 * LANES, np.float32).reshape(-1, 6, LANES)
        weights[:] = np.concatenate(matrices).reshape(-1, LANES, 6).transpose(0, 2, 1)
        sides = [(t.window.columns, t.window.rows) for t in templates]
        grids = np.column_stack([sides, starts[:-1]])
        biases = np.array([t.regression_weights[-1] for t in templates], float)
        return cls(grids, weights, biases, pca.centred_projection, pca.mean)


@kernel
def _extract_features(templates: PackedTemplates, view: int, pyramid: Pyramid, box: Array) -> Array:
    """Return the (rows, columns, 16) features of a (1, 5) box in the window of `view`."""
    w, h = templates.grids[view, 0], templates.grids[view, 1]
    padded = w + 2 * MARGIN_CELLS, h + 2 * MARGIN_CELLS
    cells = extract_hog_windows(pyramid, box, float(w), float(h), *padded, templates.hog_mean)[0]
    columns, rows = padded[0] - 2 * BORDER_CELLS, padded[1] - 2 * BORDER_CELLS
    out = allocate_aligned(rows * columns * LANES, np.float32).reshape(rows, columns, LANES)
    for y in range(rows):
        matmul_into(cells[y + BORDER_CELLS, BORDER_CELLS:], templates.centred_projection, out[y])
    return out


@kernel
def align_boxes(
    templates: PackedTemplates, pyramid: Pyramid, boxes: Array, views: Array
) -> tuple[Array, Array]:
    """Return the (n,) scores of (n, 5) boxes, and the boxes after one regression step."""
    scores, deltas, weights = np.empty(len(boxes)), np.empty((len(boxes), 5)), templates.weights
    for i, view in enumerate(views):
        features = _extract_features(templates, view, pyramid, boxes[i : i + 1])
        x = y = w = h = angle = score = splat(0)
        for cell in range(features.size // LANES):
            value = load(features, cell * LANES)
            offset = (templates.grids[view, 2] + cell) * 6 * LANES
            x += value * load(weights, offset)
            y += value * load(weights, offset + LANES)
            w += value * load(weights, offset + 2 * LANES)
            h += value * load(weights, offset + 3 * LANES)
            angle += value * load(weights, offset + 4 * LANES)
            score += value * load(weights, offset + 5 * LANES)
        scores[i] = reduce_sum(score)
        for k, products in enumerate((x, y, w, h, angle)):
            delta = reduce_sum(products) + templates.biases[view, k]
            deltas[i, k] = min(max(delta, -_MAX_BOX_DELTA), _MAX_BOX_DELTA)
    return scores, windows.apply_box_deltas(boxes, deltas)


@inline_kernel
def _get_patch_range(position: float, side: int) -> range:
    centre = int(min(max(position * (side - 2) + side / 2, 0), side - 1))
    return range(max(centre - _OCCLUSION_RADIUS, 0), min(centre + _OCCLUSION_RADIUS + 1, side))


@kernel
def detect_occlusion(
    templates: PackedTemplates, view: int, pyramid: Pyramid, box: Array, points: Array
) -> Array:
    """Return which of (n,) complex points, in box sides from the centre of `box`, are occluded.

    This is a likelihood ratio test of the score of the patch around each point: background,
    against the score that the whole window predicts. `box` has shape (1, 5).
    """
    features = _extract_features(templates, view, pyramid, box)
    rows, columns = features.shape[:2]
    scores, energies = np.empty(rows * columns), np.empty(rows * columns)
    total_score = total_energy = 0.0
    for cell in range(rows * columns):
        weight = load(templates.weights, ((templates.grids[view, 2] + cell) * 6 + 5) * LANES)
        scores[cell] = reduce_sum(weight * load(features, cell * LANES))
        energies[cell] = reduce_sum(weight * weight)
        total_score, total_energy = total_score + scores[cell], total_energy + energies[cell]
    total_score, is_occluded = max(total_score, 0), np.empty(len(points), np.bool_)
    for i, point in enumerate(points):
        score = energy = 0.0
        for y in _get_patch_range(point.imag, rows):
            for x in _get_patch_range(point.real, columns):
                score, energy = score + scores[y * columns + x], energy + energies[y * columns + x]
        expected_score = total_score * energy / (total_energy + 1e-12)
        is_occluded[i] = total_score * (expected_score / 2 - score) > _OCCLUSION_LOG_ODDS
    return is_occluded
