"""Train fine and coarse templates: linear discriminants against generic background.

After Hariharan, Malik and Ramanan (2012). The background covariance is stationary, so one block
per cell offset defines it for a window of any shape.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from hb_detector.core.boxes import Array, compute_box_sizes
from hb_detector.features.pyramid import Pyramid
from hb_detector.features.simd import LANES
from hb_detector.templates import windows
from hb_detector.templates.alignment import Template
from hb_detector.templates.config import TEMPLATE
from hb_detector.templates.statistics import load_background_statistics
from hb_detector.templates.windows import COARSE_TEMPLATE_SIZE, ROTATION_COUNT, ROTATIONS, Window


def build_covariance(blocks: Array, mask: Array, ridge: float = TEMPLATE.covariance_ridge) -> Array:
    """Return the covariance of the cells in an (h, w) mask, from (2r + 1, 2r + 1, 16, 16) blocks.

    The blocks are tapered linearly with the offset. Truncation would make the matrix indefinite.
    """
    radius = len(blocks) // 2 + 1
    taper = 1 - np.abs(np.arange(-radius, radius + 1, dtype=np.float32)) / radius
    padded = np.pad(blocks, ((1, 1), (1, 1), (0, 0), (0, 0)))
    tapered, cells = padded * np.outer(taper, taper)[..., None, None], np.argwhere(mask)
    offsets = np.clip(cells[None] - cells[:, None] + radius, 0, 2 * radius)
    pair_blocks = tapered[offsets[..., 0], offsets[..., 1]]
    matrix = pair_blocks.transpose(0, 2, 1, 3).reshape(len(cells) * LANES, -1)
    matrix[np.diag_indices(len(matrix))] += ridge * matrix.diagonal().mean()
    return matrix


class Whitener:
    """Maps the cells in an (h, w) mask to a space where background has identity covariance."""

    def __init__(self, mask: Array, ridge: float = TEMPLATE.covariance_ridge) -> None:
        covariance = build_covariance(load_background_statistics().covariance, mask, ridge)
        self._mask = mask
        self._factor = cholesky(covariance.T, overwrite_a=True, check_finite=False)

    def whiten(self, maps: Array) -> Array:
        """Return (n, length) rows for (n, h, w, 16) feature maps."""
        rows = maps[:, self._mask].reshape(len(maps), len(self._factor))
        return solve_triangular(self._factor, rows.T, trans='T', check_finite=False).T

    def fit_discriminant(self, maps: Array, weights: Array) -> tuple[Array, Array]:
        """Return the whitened (1, length) unit mean of n maps, and their leave-one-out scores."""
        reliability = _compute_channel_reliability(maps[:, self._mask], weights)
        rows = self.whiten(maps * reliability) * weights[:, None]
        total = rows.sum(axis=0, keepdims=True)
        others = total - rows if len(rows) > 1 else total
        factor = 1 if len(rows) > 1 else TEMPLATE.single_example_factor
        scores = (normalise_rows(others) * self.whiten(maps)).sum(axis=1)
        return normalise_rows(total), scores * factor

    def compute_weights(self, rows: Array) -> Array:
        """Return the (n, h, w, 16) weights that act on maps as `rows` act on whitened maps."""
        out = np.zeros((len(rows), *self._mask.shape, LANES), np.float32)
        weights = solve_triangular(self._factor, rows.T.astype(np.float32), check_finite=False)
        out[:, self._mask] = weights.T.reshape(len(rows), -1, LANES)
        return out


def _compute_channel_reliability(maps: Array, weights: Array) -> Array:
    """Return each channel's signal fraction in the weighted mean of (n, cells, 16) maps.

    For example, objects of many colours agree on an edge's orientation but not on its polarity.
    """
    weights = weights / weights.sum()
    centred = maps - maps.mean(axis=1, keepdims=True)
    mean, squared_weight = np.tensordot(weights, centred, 1), float(weights @ weights)
    variance = weights @ ((centred - mean) ** 2).mean(axis=1) / max(1 - squared_weight, 1e-6)
    reliability = 1 - squared_weight * variance / ((mean**2).mean(axis=0) + 1e-12)
    return np.clip(reliability, TEMPLATE.min_reliability, 1).astype(np.float32)


def normalise_rows(rows: Array) -> Array:
    """Scale (n, length) rows to unit norm."""
    return rows / (np.sqrt(np.einsum('ij,ij->i', rows, rows))[:, None] + 1e-6)


def extract_features(window: Window, pyramid: Pyramid, boxes: Array) -> Array:
    """Return the (n, rows + 2, columns + 2, 16) feature maps of (n, 5) boxes."""
    pca = load_background_statistics().hog_pca
    return pca.project(window.extract_hog(pyramid, boxes, pca.mean))


def train_fine_template(
    pyramids: Sequence[Pyramid],
    boxes: Array,
    weights: Array,
    aspect_ratio: float,
    random: np.random.Generator,
) -> tuple[Template, Array]:
    """Return a template for n examples with (n, 5) boxes, and their leave-one-out scores.

    Only the examples of weight 1 train the box regression.
    """
    window = Window.from_aspect_ratio(aspect_ratio, TEMPLATE.fine_size)
    maps = np.concatenate([extract_features(window, p, boxes[[i]]) for i, p in enumerate(pyramids)])
    whitener = Whitener(np.ones(maps.shape[1:3], bool))
    mean, scores = whitener.fit_discriminant(maps, weights)

    members, inputs, targets = np.flatnonzero(weights == 1), [], []
    for i in members.tolist():
        jittered = _jitter_box(boxes[i], window, -(-TEMPLATE.jitter_count // len(members)), random)
        inputs.append(extract_features(window, pyramids[i], jittered))
        targets.append(windows.compute_box_deltas(jittered, boxes[i]))
    x = whitener.whiten(np.concatenate(inputs))
    x_mean = x.mean(axis=0)
    x -= x_mean
    gram = x @ x.T + TEMPLATE.regression_ridge * x.shape[1] * np.eye(len(x))
    slopes = np.linalg.solve(gram, np.concatenate(targets)).T.astype(np.float32) @ x
    filters = whitener.compute_weights(np.vstack([mean, slopes])).reshape(6, -1)
    return Template(window, filters[0], np.vstack([filters[1:].T, -slopes @ x_mean])), scores


def _jitter_box(box: Array, window: Window, count: int, random: np.random.Generator) -> Array:
    """Simulate `count` proposals for `box`. Half start from the window's aspect ratio."""
    boxes = np.tile(box, (count, 1))
    unit_sides = np.array([window.columns * np.sign(box[2]), window.rows]) / window.size
    boxes[::2, 2:4] = compute_box_sizes(boxes[::2])[:, None] * unit_sides
    deltas = random.normal(size=(count, 5)) * TEMPLATE.jitter_stds
    deltas[:, :2] *= np.sqrt(window.size / np.array([window.columns, window.rows]))
    deltas[:, 2:4] += random.normal(0, TEMPLATE.scale_jitter_std, (count, 1))
    return windows.apply_box_deltas(boxes, deltas)


def compute_rotated_maps(pyramid: Pyramid, box: Array, cell_size: float, side: int) -> Array:
    """Return (2, ROTATION_COUNT, side, side, 16) features around `box`, in `cell_size` pixel cells.

    They show the object unmirrored and mirrored, rotated counter-clockwise by each of `ROTATIONS`.
    """
    signs = np.repeat([1, -1], ROTATION_COUNT) * np.sign(box[2])
    boxes = np.tile([box[0], box[1], cell_size, cell_size, box[4]], (len(signs), 1))
    boxes[:, 2] *= signs
    boxes[:, 4] -= signs * np.tile(ROTATIONS, 2)
    pca, padded_side = load_background_statistics().hog_pca, side + 2 * windows.BORDER_CELLS
    cells = pyramid.extract_hog_windows(boxes, (1, 1), (padded_side, padded_side), pca.mean)
    return pca.project(cells).reshape(2, ROTATION_COUNT, side, side, LANES)


def make_box_masks(width: float, height: float, side: int) -> Array:
    """Return (ROTATION_COUNT, side, side) masks of a rotated box and its context, in cells."""
    coordinates = np.arange(side) - (side - 1) / 2
    points = (coordinates + 1j * coordinates[:, None]) * np.exp(1j * ROTATIONS)[:, None, None]
    x_distances = np.maximum(np.abs(points.real) - width / 2, 0)
    y_distances = np.maximum(np.abs(points.imag) - height / 2, 0)
    return np.hypot(x_distances, y_distances) <= TEMPLATE.coarse_context


def train_coarse_templates(
    pyramids: Sequence[Pyramid], boxes: Array, weights: Array, aspect_ratio: float
) -> tuple[Array, Array]:
    """Return (2, ROTATION_COUNT, side, side, 16) templates, and n leave-one-out scores."""
    root = math.sqrt(aspect_ratio)
    width, height = COARSE_TEMPLATE_SIZE * root, COARSE_TEMPLATE_SIZE / root
    side = 2 * int(math.hypot(width, height) / 2 + TEMPLATE.coarse_context) + 1
    templates = np.zeros((2, ROTATION_COUNT, side, side, LANES), np.float32)
    upright_maps = np.empty((len(boxes), side, side, LANES), np.float32)
    for i, size in enumerate(compute_box_sizes(boxes)):
        maps = compute_rotated_maps(pyramids[i], boxes[i], size / COARSE_TEMPLATE_SIZE, side)
        templates += weights[i] * maps
        upright_maps[i] = maps[0, 0]
    for rotation, mask in enumerate(make_box_masks(width, height, side)[: ROTATION_COUNT // 2]):
        whitener = Whitener(mask)
        if rotation == 0:
            reliability = _compute_channel_reliability(upright_maps[:, mask], weights)
            _, scores = whitener.fit_discriminant(upright_maps, weights)
        group = templates[:, rotation :: ROTATION_COUNT // 2]  # opposite rotations share a mask
        rows = normalise_rows(whitener.whiten((group * reliability).reshape(4, side, side, LANES)))
        group[:] = whitener.compute_weights(rows).reshape(group.shape)
    return templates, scores
