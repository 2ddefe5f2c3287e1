"""Compositional learning (section 4): grow two-part models one part at a time."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.cluster import DBSCAN, AffinityPropagation
from sklearn.metrics.pairwise import euclidean_distances

from hb_detector.bundles.config import COMPOSITION, PARSING, SHAPE
from hb_detector.bundles.shape_fitting import ExampleBundles, ShapeMatches
from hb_detector.bundles.views import Shape, get_centres
from hb_detector.core.boxes import Array
from hb_detector.features.hog_bundles import HEIGHT, THETA, UNIFORM, WIDTH


class CompositionSettings(NamedTuple):
    """The parameters of one search over models."""

    eta: float  # fraction of the examples in which each part must satisfy equation 7
    clustering: str  # 'affinity' or 'dbscan'
    root_count: int  # two-part models that are grown
    max_model_count: int  # upper bound of T_O
    max_lost_fraction: float  # of the described examples, before growth stops


def compose_shapes(examples: ExampleBundles, settings: CompositionSettings) -> list[ShapeMatches]:
    """Return zero or more models of the examples, the best first."""
    count = len(examples.bundles)
    min_support = max(math.ceil(settings.eta * count - 1e-9), min(count, 2))
    roots = _find_root_models(examples, settings, min_support)
    if not roots:
        return []
    pools = [_build_part_pool(examples, root, settings.clustering) for root in roots]
    models = _grow_models(pools, min_support, settings.max_lost_fraction)
    return _prune_models(list(map(examples.refine_model, models)), settings.max_model_count)


def _find_medoids(coordinates: list[Array], method: str) -> Array:
    """Cluster points given as complex (n,) columns. Return medoid indices, by cluster size."""
    points = np.stack(coordinates, axis=1)[: COMPOSITION.max_point_count]
    if len(points) < 2:
        return np.arange(len(points))
    squared = euclidean_distances(np.hstack([points.real, points.imag]), squared=True)
    radius = COMPOSITION.cluster_radius
    if method == 'dbscan':
        labels = DBSCAN(radius * 0.6, min_samples=1, metric='precomputed').fit_predict(squared**0.5)
    else:
        estimator = AffinityPropagation(damping=0.6, max_iter=60, convergence_iter=5)
        estimator.set_params(affinity='precomputed', preference=-2 * radius**2, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # model selection rejects unconverged clusters
            labels = estimator.fit_predict(-squared)
    clusters = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    clusters.sort(key=len, reverse=True)
    return np.array([c[squared[np.ix_(c, c)].sum(axis=1).argmin()] for c in clusters])


def _encode_bundles(bundles: Array, rotation: Array | float = 0.0) -> list[Array]:
    """Return theta and f_h as clustering coordinates."""
    orientations = np.exp(2j * (bundles[:, THETA] - rotation)) / (2 * COMPOSITION.orientation_std)
    return [orientations, np.log(bundles[:, HEIGHT]) / COMPOSITION.log_size_std]


def _encode_pairs(pairs: Array, max_rotation: float) -> list[Array]:
    """Return clustering coordinates of (n, 2, 6) pairs, relative to their baselines."""
    first, second = get_centres(pairs).T
    direction, factor = (second - first) / np.abs(second - first), COMPOSITION.pair_std_factor
    positions = [z / direction / (factor * COMPOSITION.position_std) for z in (first, second)]
    angles = np.angle(direction)
    features = [z / factor for i in (0, 1) for z in _encode_bundles(pairs[:, i], angles)]
    return [*positions, direction / max_rotation, *features]


def _list_reference_pairs(bundles: Array) -> Array:
    """Return the (n, 2, 6) pairs of one example's longest edges that are far enough apart."""
    edges, max_count = bundles[bundles[:, UNIFORM] == 0], COMPOSITION.reference_candidate_count
    edges = edges[np.argsort(-edges[:, HEIGHT], kind='stable')][:max_count]
    pairs = edges[np.stack(np.triu_indices(len(edges), 1), axis=1)]
    return pairs[np.abs(get_centres(pairs[:, 1]) - get_centres(pairs[:, 0])) >= SHAPE.min_baseline]


def _find_root_models(
    examples: ExampleBundles, settings: CompositionSettings, min_support: int
) -> list[ShapeMatches]:
    """Cluster pairs of bundles. Keep those that satisfy equation 7 in `min_support` examples."""
    pairs = np.concatenate(list(map(_list_reference_pairs, examples.bundles)))
    batch_size, batch_count = COMPOSITION.max_point_count, 1 + settings.max_model_count // 4
    models, roots = [], list[ShapeMatches]()
    for start in range(0, min(len(pairs), batch_size * batch_count), batch_size):
        batch = pairs[start : start + batch_size]
        medoids = _find_medoids(_encode_pairs(batch, examples.max_rotation), settings.clustering)
        for layout in batch[medoids[: COMPOSITION.max_pair_cluster_count]]:
            model = examples.match_shape(Shape.from_fixed_stds(layout))
            if model.support >= min_support / 2:
                models.append(examples.refine_model(model))
    for model in sorted(models, key=_score_root, reverse=True):
        if model.support >= min_support and not any(_is_duplicate(model, root) for root in roots):
            roots.append(model)
    return roots[: settings.root_count]


def _score_root(model: ShapeMatches) -> float:
    """Weight the total score by the parts' lengths and distance, which constrain the box."""
    layout = model.shape.part_layout
    baseline = abs(get_centres(layout[1]) - get_centres(layout[0]))
    return model.scores.sum() * (baseline * layout[:, HEIGHT].prod()) ** 0.5


def _is_duplicate(model: ShapeMatches, other: ShapeMatches) -> bool:
    is_equal = (np.sort(model.matches, axis=1) == np.sort(other.matches, axis=1)).all(axis=1)
    return (is_equal & model.is_visible[:, 0]).sum() > 0.5 * model.support


def _build_part_pool(examples: ExampleBundles, root: ShapeMatches, method: str) -> ShapeMatches:
    """Cluster the other bundles relative to a reference pair, and match each cluster as a part.

    Parts are independent given the pair, so these matches hold for every descendant of `root`.
    """
    rotated = examples.rotate_to_shape(root)
    order = sorted(rotated, key=lambda i: -root.scores[i])
    others = np.concatenate([np.delete(rotated[i], root.matches[i], axis=0) for i in order])
    positions = get_centres(others) / COMPOSITION.position_std
    widths = np.log(others[:, WIDTH]) / (2 * COMPOSITION.log_size_std)
    coordinates = [positions, *_encode_bundles(others), widths, others[:, UNIFORM] * 10]
    layout = np.vstack([root.shape.part_layout, others[_find_medoids(coordinates, method)]])
    return examples.refine_model(examples.match_shape(Shape.from_fixed_stds(layout)))


def _add_part(pool: ShapeMatches, parts: list[int], min_support: int) -> list[int]:
    """Return `parts` plus the candidate that best explains unused bundles, if any qualifies."""
    is_visible = pool.is_visible
    is_used = (pool.matches[:, :, None] == pool.matches[:, None, parts]).any(axis=2)
    visible_counts = is_visible[:, parts[2:]].sum(axis=1)
    is_same_view = visible_counts >= 0.5 * np.sort(visible_counts)[-min_support]
    max_duplicates = COMPOSITION.max_duplicate_fraction * is_visible.sum(axis=0)
    is_new = is_visible & ~is_used & is_same_view[:, None]
    is_new[:, (is_visible & is_used).sum(axis=0) > max_duplicates] = False
    gains, counts = (pool.gains * is_new).sum(axis=0), is_new.sum(axis=0)
    chance_gains = COMPOSITION.min_gain_fraction * PARSING.max_part_score * counts
    min_gain = COMPOSITION.min_relative_gain * np.sort(pool.gains.sum(axis=0))[-5:].mean()
    scores = gains * np.sqrt(pool.shape.part_layout[:, HEIGHT])
    scores[(counts < min_support) | (gains < np.maximum(chance_gains, min_gain))] = 0
    return [*parts, int(scores.argmax())] if scores.max() > 0 else parts


def _grow_models(
    pools: list[ShapeMatches], min_support: int, max_lost_fraction: float
) -> list[ShapeMatches]:
    """Add parts breadth first, until no model grows or too few examples remain described."""

    def count_described(level: list[list[int]]) -> int:
        models = map(ShapeMatches.select_parts, pools, level)
        fractions = np.max([model.is_visible.mean(axis=1) for model in models], axis=0)
        return int((fractions >= COMPOSITION.min_visible_fraction).sum())

    level = [[0, 1] for _ in pools]  # each model's parts, as indices into its pool
    min_described = (1 - max_lost_fraction) * count_described(level)
    for _ in range(COMPOSITION.max_part_count - 2):
        children = [_add_part(*model, min_support) for model in zip(pools, level, strict=True)]
        if children == level or count_described(children) < min_described:
            break
        level = children
    return list(map(ShapeMatches.select_parts, pools, level))


def _compute_diameter(layout: Array) -> float:
    half_axes = layout[:, HEIGHT] / 2 * np.exp(1j * layout[:, THETA])
    ends = np.concatenate([get_centres(layout) + half_axes, get_centres(layout) - half_axes])
    return np.abs(ends[:, None] - ends).max()


def _prune_models(models: list[ShapeMatches], max_count: int) -> list[ShapeMatches]:
    """Remove models much smaller than the box, then select a subset by its total score."""
    diameters = np.array([_compute_diameter(model.shape.part_layout) for model in models])
    min_diameter = COMPOSITION.min_extent * min(diameters.max(), math.sqrt(2))
    remaining, selected = np.flatnonzero(diameters >= min_diameter).tolist(), list[int]()
    cost, factor = COMPOSITION.missing_part_cost, 1 + COMPOSITION.min_improvement
    scores = np.array([model.scores - cost * (~model.is_visible).sum(axis=1) for model in models])

    def score_subset(indices: list[int]) -> float:
        return np.maximum(scores[indices].max(axis=0), 0).sum()

    while remaining and len(selected) < max_count:
        best = max(remaining, key=lambda i: score_subset([*selected, i]))
        if selected and score_subset([*selected, best]) <= factor * score_subset(selected):
            break
        selected.append(best)
        remaining.remove(best)
    for index in list(selected):  # later models may have made it redundant
        others = [i for i in selected if i != index]
        if others and score_subset(selected) <= factor * score_subset(others):
            selected = others
    return [models[i] for i in selected]
