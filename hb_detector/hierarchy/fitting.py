"""Fit one instance to an image by EM, with the model parameters fixed.

The objective is the log ratio of the slides' density p_k to the background's,

    sum_k log(1 - pi_k + pi_k max_f N(a_f | a_k) sum_p tau_pk N(x_f | x_p + dx_pk) / p_background),

plus the log densities of the part positions given the object's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.hierarchy.tree import INVERSE_STD, LOG_PEAK, OFFSET, FeatureMatches, Tree


@dataclass(frozen=True)
class FittingConfig:
    """Tuning constants of instance fitting."""

    step_count: int = 3  # EM steps per instance
    gate: float = 5.0  # matches beyond so many standard deviations from a proposal are ignored


FITTING = FittingConfig()
_GATE = FITTING.gate
NO_FEATURE = -1
_Vector = tuple[float, float, float]
_Node = tuple[float, float, float, float]  # x, y, log scale, scale
_Children = tuple[Array, Array, Array, Array]  # links, positions, indices into those, weights


class InstanceFit(NamedTuple):
    """A fitted instance with its feature assignments."""

    instance: Array
    objective: float
    feature_indices: Array  # (K,) the most probable feature of each class, or NO_FEATURE
    posteriors: Array  # (K, P) the probability that this feature belongs to each part
    gains: Array  # (K,) each class's term of the objective


def fit_instance(
    tree: Tree, positions: Array, matches: FeatureMatches, initial: Array, step_count: int
) -> InstanceFit:
    """Run EM from the instance `initial`, for features at (F, 3) `positions`."""
    instance = initial.copy()
    inputs = tree.links, tree.presence_probabilities, positions, matches, instance
    indices, posteriors, gains = _run_e_step(*inputs)
    for _ in range(step_count):
        _run_m_step(tree.links, tree.part_links, positions, indices, posteriors, instance)
        indices, posteriors, gains = _run_e_step(*inputs)
    objective = gains.sum() + _score_parts(tree.part_links, instance)
    return InstanceFit(instance, float(objective), indices, posteriors, gains)


def compute_evidence(tree: Tree, fit: InstanceFit) -> float:
    """Return the log likelihood that an instance's features gain over absent ones.

    A feature that several classes selected counts once, or a few chance matches in the background
    could outscore an object.
    """
    gains = fit.gains - np.log1p(-tree.presence_probabilities)
    is_matched = fit.feature_indices != NO_FEATURE
    feature_gains = np.zeros(fit.feature_indices.max() + 1)
    np.maximum.at(feature_gains, fit.feature_indices[is_matched], gains[is_matched])
    return float(feature_gains.sum())


@inline_kernel
def _get_node(positions: Array, i: int) -> _Node:
    return positions[i, 0], positions[i, 1], positions[i, 2], math.exp(positions[i, 2])


@inner_kernel
def _compute_residuals(link: Array, parent: _Node, child: _Node) -> _Vector:
    """Return the child's deviation from its mean position, in standard deviations."""
    return (
        (child[0] - parent[0] - parent[3] * link[OFFSET]) / child[3] * link[INVERSE_STD],
        (child[1] - parent[1] - parent[3] * link[OFFSET + 1]) / child[3] * link[INVERSE_STD + 1],
        (child[2] - parent[2] - link[OFFSET + 2]) * link[INVERSE_STD + 2],
    )


@inner_kernel
def _compute_squared_error(link: Array, parent: _Node, child: _Node) -> float:
    ex, ey, es = _compute_residuals(link, parent, child)
    return ex * ex + ey * ey + es * es


@kernel
def _score_parts(links: Array, instance: Array) -> float:
    total, root = 0.0, _get_node(instance, len(links))
    for p in range(len(links)):
        error = _compute_squared_error(links[p], root, _get_node(instance, p))
        total += links[p, LOG_PEAK] - 0.5 * error
    return total


@kernel
def gate_matches(
    links: Array, parents: Array, positions: Array, matches: FeatureMatches, instance: Array
) -> FeatureMatches:
    """Return the matches whose features are near their class's position in `instance`."""
    features, classes, log_ratios = matches
    parts = [_get_node(instance, p) for p in range(len(instance))]
    kept, count = np.empty(len(features), np.intp), 0
    previous, child = NO_FEATURE, parts[0]
    for m in range(len(features)):
        if features[m] != previous:
            previous, child = features[m], _get_node(positions, features[m])
        k, kept[count] = classes[m], m
        count += _compute_squared_error(links[k, parents[k]], parts[parents[k]], child) < _GATE**2
    kept = kept[:count]
    return FeatureMatches(features[kept], classes[kept], log_ratios[kept])


@kernel
def _run_e_step(
    links: Array, presence: Array, positions: Array, matches: FeatureMatches, instance: Array
) -> tuple[Array, Array, Array]:
    """Return the `feature_indices`, `posteriors` and `gains` of an instance."""
    features, classes, log_ratios = matches
    parts = [_get_node(instance, p) for p in range(links.shape[1])]
    max_ratios, gains, terms = np.zeros(len(links)), np.empty(len(links)), np.empty(len(parts))
    indices, posteriors = np.full(len(links), NO_FEATURE), np.zeros(links.shape[:2])
    for m in range(len(features)):
        k, child, ratio = classes[m], _get_node(positions, features[m]), 0.0
        for p in range(len(parts)):
            terms[p] = 0.0
            if links[k, p, LOG_PEAK] > -np.inf:
                error = _compute_squared_error(links[k, p], parts[p], child)
                log_density = links[k, p, LOG_PEAK] - 0.5 * error
                terms[p] = math.exp(min(log_ratios[m] + log_density, 500.0))
            ratio += terms[p]
        if ratio > max_ratios[k]:
            max_ratios[k], indices[k] = ratio, features[m]
            for p in range(len(parts)):
                posteriors[k, p] = terms[p]
    for k in range(len(presence)):
        mixture = 1 - presence[k] + presence[k] * max_ratios[k]
        gains[k] = math.log(mixture)
        for p in range(len(parts)):
            posteriors[k, p] *= presence[k] / mixture
    return indices, posteriors, gains


@kernel
def _run_m_step(
    links: Array, part_links: Array, positions: Array, indices: Array, weights: Array, out: Array
) -> None:
    """In the instance `out`, fit each part to its features, then the object to its parts."""
    root = len(part_links)
    for p in range(root):
        features = links[:, p], positions, indices, weights[:, p]
        _update_node(out, p, features, part_links[p : p + 1])
    ones = np.ones((root, 1))[:, 0]  # strided, so that both calls compile to one signature
    _update_node(out, root, (part_links[:, ::1], out, np.arange(root), ones), part_links[:0])


@kernel
def _update_node(instance: Array, index: int, children: _Children, parent_links: Array) -> None:
    """Take a Gauss-Newton step with backtracking. `parent_links` has one row, or none."""
    old, root = _get_node(instance, index), _get_node(instance, len(instance) - 1)
    cost, step = _solve_gauss_newton(old, root, children, parent_links)
    for length in (1.0, 0.5, 0.2):
        log_scale = old[2] + length * step[2]
        new = old[0] + length * step[0], old[1] + length * step[1], log_scale, math.exp(log_scale)
        if _solve_gauss_newton(new, root, children, parent_links)[0] <= cost:
            instance[index, 0], instance[index, 1], instance[index, 2] = new[:3]
            return


@inner_kernel
def _solve_gauss_newton(
    node: _Node, root: _Node, children: _Children, parent_links: Array
) -> tuple[float, _Vector]:
    """Return a node's weighted squared residuals e, and the step from their Jacobian j."""
    links, positions, indices, weights = children
    cost = xx = yy = ss = xs = ys = gx = gy = gs = 0.0
    for i in range(len(indices) + len(parent_links)):
        if i >= len(indices):
            weight, link = 1.0, parent_links[0]
            ex, ey, es = _compute_residuals(link, root, node)
            jx, jy = link[INVERSE_STD] / node[3], link[INVERSE_STD + 1] / node[3]
            jxs, jys, js = -ex, -ey, link[INVERSE_STD + 2]
        elif weights[i] > 0:
            weight, link, child = weights[i], links[i], _get_node(positions, indices[i])
            ex, ey, es = _compute_residuals(link, node, child)
            jx, jy = -link[INVERSE_STD] / child[3], -link[INVERSE_STD + 1] / child[3]
            jxs, jys = jx * node[3] * link[OFFSET], jy * node[3] * link[OFFSET + 1]
            js = -link[INVERSE_STD + 2]
        else:
            continue
        cost += weight * (ex * ex + ey * ey + es * es)
        xx, yy = xx + weight * jx * jx, yy + weight * jy * jy
        xs, ys = xs + weight * jx * jxs, ys + weight * jy * jys
        ss += weight * (jxs * jxs + jys * jys + js * js)
        gx, gy = gx - weight * jx * ex, gy - weight * jy * ey
        gs -= weight * (jxs * ex + jys * ey + js * es)
    ds = (gs - xs * gx / xx - ys * gy / yy) / (ss - xs * xs / xx - ys * ys / yy)
    return cost, ((gx - xs * ds) / xx, (gy - ys * ds) / yy, ds)
