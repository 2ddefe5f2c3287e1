"""Cluster examples into views, and estimate each one's rotation and mirroring within its view.

A transform index is `is_mirrored * ROTATION_COUNT + rotation_index`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import OUTLINE_NORM, Array, wrap_angles
from hb_detector.features.pyramid import Pyramid
from hb_detector.features.simd import LANES
from hb_detector.templates import training
from hb_detector.templates.config import CLUSTERING
from hb_detector.templates.registration import fit_to_upright_boxes, register_examples
from hb_detector.templates.windows import ROTATION_COUNT, ROTATION_STEP


class ViewClustering(NamedTuple):
    """The assignment of n examples to views."""

    views: Array  # (n,)
    boxes: Array  # (n, 5)
    similarities: Array  # (n,) cosine to the mean of the view's other examples


class _KMeansFit(NamedTuple):
    objective: float
    views: Array  # (n,)
    transforms: Array  # (n,)
    similarities: Array  # (n, 2 * ROTATION_COUNT) to the assigned view, under each transform


def cluster_views(
    pyramids: Sequence[Pyramid], labels: Array, max_view_count: int = CLUSTERING.max_view_count
) -> ViewClustering:
    """Cluster n examples, given their (n, 4) upright boxes.

    Those do not determine a rotated object's aspect ratio, so examples at arbitrary rotations are
    aligned to a common orientation and clustered again. They are also registered if that yields
    one rigid view: registration to a mean of different views degrades the boxes.
    """
    centres = labels[:, :2] + labels[:, 2:] / 2
    boxes = np.column_stack([centres, labels[:, 2:], np.zeros(len(labels))])
    clustering = _cluster_boxes(pyramids, boxes, max_view_count)
    if estimate_rotation_range(clustering.boxes) < math.pi:
        return clustering
    aligned = _cluster_boxes(pyramids, boxes, 1).boxes
    clustering = _cluster_boxes(pyramids, register_examples(pyramids, aligned), max_view_count)
    is_rigid = clustering.similarities.mean() >= CLUSTERING.min_rigid_similarity
    if is_rigid and not clustering.views.any():
        return clustering._replace(boxes=fit_to_upright_boxes(clustering.boxes, labels))
    return _cluster_boxes(pyramids, aligned, max_view_count)


def estimate_rotation_range(boxes: Array) -> float:
    """Return a robust bound on the absolute angles of (n, 5) boxes, or pi if they are arbitrary."""
    angle = float(np.quantile(np.abs(wrap_angles(boxes[:, 4])), CLUSTERING.rotation_quantile))
    return angle if angle < CLUSTERING.max_rotation_range else math.pi


def _cluster_boxes(pyramids: Sequence[Pyramid], boxes: Array, max_count: int) -> ViewClustering:
    """Cluster the boxes, ignoring their mirroring, and orient the views consistently."""
    boxes = np.column_stack([boxes[:, :2], np.abs(boxes[:, 2]), boxes[:, 3:]])
    descriptors, indices = _compute_descriptors(pyramids, boxes), np.arange(len(boxes))
    _, views, transforms, similarities = _select_view_count(descriptors, max_count)
    views = np.unique(views, return_inverse=True)[1]
    flipped = (1 - transforms // ROTATION_COUNT) * ROTATION_COUNT + -transforms % ROTATION_COUNT
    reference = np.zeros(descriptors.shape[2])  # the sum of the larger views
    for view in np.argsort(-np.bincount(views), kind='stable'):
        members = views == view
        plain = descriptors[indices, transforms][members].sum(axis=0)
        mirrored = descriptors[indices, flipped][members].sum(axis=0)
        if reference.any():
            flip = mirrored @ reference > plain @ reference
        else:
            flip = (transforms[members] >= ROTATION_COUNT).mean() > 0.5
        reference += mirrored if flip else plain
        boxes[members] = _orient_boxes(
            boxes[members], transforms[members], similarities[members], flip
        )
    return ViewClustering(views, boxes, similarities[indices, transforms])


def _compute_descriptors(pyramids: Sequence[Pyramid], boxes: Array) -> Array:
    """Return (n, 2 * ROTATION_COUNT, length) unit vectors: each box under each transform."""
    side = CLUSTERING.box_diagonal
    maps = np.empty((len(boxes), 2, ROTATION_COUNT, side, side, LANES), np.float32)
    for out, pyramid, box in zip(maps, pyramids, boxes, strict=True):
        cell_size = math.hypot(box[2], box[3]) / side
        out[:] = training.compute_rotated_maps(pyramid, box, cell_size, side)
        out *= training.make_box_masks(box[2] / cell_size, box[3] / cell_size, side)[..., None]
    disc = np.hypot(*np.indices((side, side)) - side // 2) < side / 2 + 0.4
    whitener = training.Whitener(disc, CLUSTERING.covariance_ridge)
    rows = training.normalise_rows(whitener.whiten(maps.reshape(-1, side, side, LANES)))
    return rows.reshape(len(boxes), 2 * ROTATION_COUNT, -1)


def _select_view_count(descriptors: Array, max_count: int) -> _KMeansFit:
    """Add seed examples greedily, and return the fit with the best leave-one-out objective."""
    count, _, length = descriptors.shape
    similarities = (descriptors.reshape(-1, length) @ descriptors[:, 0].T).reshape(count, -1, count)
    costs = _compute_transform_costs(np.zeros(6, int), count)  # assumes upright examples
    affinities = (similarities - costs[:, None]).max(axis=1)
    np.fill_diagonal(affinities, np.sort(affinities, axis=1)[:, -min(2, count)])
    seeds, fits = list[int](), []
    while len(seeds) < min(max_count, count):
        seed_affinities = affinities[:, seeds].max(axis=1, initial=-1)[:, None]
        gains = np.maximum(affinities, seed_affinities).sum(axis=0)
        gains[seeds] = -np.inf
        seeds.append(int(gains.argmax()))
        fits.append(_run_kmeans(descriptors, similarities[:, :, seeds], costs))
    return max(fits, key=lambda fit: fit.objective)


def _compute_transform_costs(transforms: Array, example_count: int) -> Array:
    """Return a cost per transform from the smoothed frequency of its rotation in `transforms`."""
    counts = np.bincount(transforms % ROTATION_COUNT, minlength=ROTATION_COUNT) + 0.1
    counts += np.roll(counts[::-1], 1)
    counts += 0.1 * (np.roll(counts, 1) + np.roll(counts, -1))
    weight = CLUSTERING.rotation_cost + CLUSTERING.small_sample_cost / example_count
    costs = weight * np.log(counts.max() / counts)
    return np.concatenate([costs, costs + CLUSTERING.mirror_cost])


def _run_kmeans(descriptors: Array, similarities: Array, costs: Array) -> _KMeansFit:
    """Optimise views and transforms, from (n, transforms, k) similarities to k seed examples."""
    count, transform_count, k = similarities.shape
    indices = np.arange(count)
    transforms, views = np.zeros((2, count), np.intp)
    for iteration in range(CLUSTERING.iteration_count + 1):
        # Alternate between even and odd examples, because simultaneous updates oscillate.
        active = indices[(iteration - 1) % 2 :: 2] if iteration else indices
        best = (similarities - costs[:, None]).reshape(count, -1).argmax(axis=1)
        transforms[active], views[active] = np.divmod(best[active], k)
        if iteration:
            costs = _compute_transform_costs(np.append(transforms, [0] * 4), count)
        aligned = descriptors[indices, transforms]
        sums = np.stack([aligned[views == view].sum(axis=0) for view in range(k)])
        products = (descriptors.reshape(-1, descriptors.shape[2]) @ sums.T).reshape(count, -1, k)
        similarities = products / (np.linalg.norm(sums, axis=1) + 1e-6)
        held_out = products[indices, :, views] - (descriptors @ aligned[..., None])[..., 0]
        held_out /= np.linalg.norm(sums[views] - aligned, axis=1)[:, None] + 1e-6
        singletons = np.bincount(views, minlength=k)[views] == 1
        is_current = np.arange(transform_count) == transforms[singletons, None]
        held_out[singletons] = CLUSTERING.singleton_similarity * is_current
        similarities[indices, :, views] = held_out
    mean_score = (held_out[indices, transforms] - costs[transforms]).mean()
    objective = float(mean_score - CLUSTERING.view_cost * len(set(views)))
    return _KMeansFit(objective, views, transforms, held_out)


def _orient_boxes(boxes: Array, transforms: Array, similarities: Array, flip: bool) -> Array:
    """Apply one view's transforms to its boxes, so that its median example is upright."""
    is_mirrored, rotations = np.divmod(transforms, ROTATION_COUNT)
    neighbours = is_mirrored * ROTATION_COUNT + np.add.outer((-1, 0, 1), rotations) % ROTATION_COUNT
    before, peak, after = similarities[np.arange(len(boxes)), neighbours]
    offsets = np.clip((after - before) / (2 * np.abs(2 * peak - before - after) + 1e-6), -0.5, 0.5)
    signs, angles = 1 - 2 * is_mirrored, (rotations + offsets) * ROTATION_STEP
    if flip:
        signs, angles = -signs, -angles
    if abs(np.exp(1j * angles).mean()) > 0.5:
        costs = np.abs(np.angle(np.exp(1j * (angles[:, None] - angles)))).sum(axis=1)
    else:  # arbitrary rotations have no median, so take the most elongated box
        costs = boxes[:, 2] * boxes[:, 3] / (boxes[:, 2:4] ** 2).sum(axis=1)
    angles = wrap_angles(-signs * (angles - angles[costs.argmin()]))
    w, h = _estimate_object_sides(boxes[:, 2:4], angles).T
    return np.column_stack([boxes[:, :2], signs * w, h, boxes[:, 4] + angles])


def _estimate_object_sides(upright_sides: Array, angles: Array) -> Array:
    """Invert `compute_upright_size`. Near its singularity at 45 degrees, shrink to the mean."""
    diagonal = np.linalg.norm(upright_sides, axis=1, keepdims=True)
    powers = (upright_sides / diagonal) ** OUTLINE_NORM
    cos, sin = np.abs(np.cos(angles)) ** OUTLINE_NORM, np.abs(np.sin(angles)) ** OUTLINE_NORM
    total, difference, gain = powers.sum(axis=1) / (cos + sin), powers @ [1, -1], cos - sin
    mean_difference, prior_weight = (gain @ difference) / (gain @ gain + 1e-6), 0.5 * (1 - gain**2)
    difference = (gain * difference + prior_weight * mean_difference) / (gain**2 + prior_weight)
    difference = np.clip(difference, -0.97 * total, 0.97 * total)
    powers = np.column_stack([total + difference, total - difference]) / 2
    return diagonal * powers ** (1 / OUTLINE_NORM)
