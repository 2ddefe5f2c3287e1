"""EM for the instances and the model parameters together.

It maximises the instances' objectives (see `fitting`) plus the log of conjugate priors, which keep
a class with few matches from collapsing onto them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.jit import kernel
from hb_detector.hierarchy.fitting import InstanceFit, fit_instance
from hb_detector.hierarchy.tree import DENSITY, FeatureMatches, LocalFeatures, Tree

EmExample = tuple[LocalFeatures, FeatureMatches]
VariancePrior = tuple[Array | float, float]  # the mode, and its weight in observations


@dataclass(frozen=True)
class PriorConfig:
    """The conjugate priors."""

    descriptor: VariancePrior = (0.7, 15)  # Sigma_a
    feature_offset: VariancePrior = (np.array([3.0, 3.0, 0.18]) ** 2, 5)  # Sigma_dx
    part_offset: VariancePrior = (np.array([3.0, 3.0, 0.06]) ** 2, 5)  # part given object
    present_count: float = 0.2  # pseudocount for pi_k, in images
    absent_count: float = 2.0  # pseudocount for 1 - pi_k
    parent_count: float = 0.02  # pseudocount for tau_pk, so that a class can change parent
    damping: float = 1e-3  # weight of a mean's previous value, for classes with no match


PRIORS = PriorConfig()


def run_em(
    tree: Tree, examples: Sequence[EmExample], instances: Sequence[Array], step_count: int
) -> tuple[Tree, list[InstanceFit]]:
    """Update the model `step_count` times from one initial instance per example."""
    fits = _fit_instances(tree, examples, instances)
    for _ in range(step_count):
        tree = _estimate_tree(tree, examples, fits)
        fits = _fit_instances(tree, examples, [fit.instance for fit in fits])
    return tree, fits


def _fit_instances(
    tree: Tree, examples: Sequence[EmExample], instances: Sequence[Array]
) -> list[InstanceFit]:
    """Rescore each example's matches with `tree`, and take one EM step for its instance."""
    precisions = 1 / tree.descriptor_variances
    log_peaks = 0.5 * np.log(precisions).sum(axis=1)
    fits = []
    for (features, matches), instance in zip(examples, instances, strict=True):
        errors = _compute_errors(features.descriptors, tree.descriptor_means, precisions, matches)
        log_densities = DENSITY.exponent * (log_peaks[matches.classes] - 0.5 * errors)
        log_ratios = log_densities - features.background_log_densities[matches.features]
        rescored = matches._replace(log_ratios=log_ratios)
        fits.append(fit_instance(tree, features.positions, rescored, instance, 1))
    return fits


@kernel
def _compute_errors(
    descriptors: Array, means: Array, precisions: Array, matches: FeatureMatches
) -> Array:
    """Return the squared Mahalanobis distance of each match's descriptor from its class mean."""
    errors = np.empty(len(matches.features))
    for m in range(len(errors)):
        descriptor, k, total = descriptors[matches.features[m]], matches.classes[m], 0.0
        for d in range(len(descriptor)):
            total += (descriptor[d] - means[k, d]) ** 2 * precisions[k, d]
        errors[m] = total
    return errors


def _estimate_tree(tree: Tree, examples: Sequence[EmExample], fits: list[InstanceFit]) -> Tree:
    """The M step: return the MAP parameters, given the instances and posteriors."""
    part_indices, ones = np.arange(len(tree.part_offsets)), np.ones((len(tree.part_offsets), 1))
    descriptor_sums = np.zeros((3, *tree.descriptor_means.shape))
    feature_sums = np.zeros((4, *tree.feature_offsets.shape))
    part_sums = np.zeros((4, len(part_indices), 1, 3))
    for (features, _), (instance, _, indices, posteriors, _) in zip(examples, fits, strict=True):
        _add_descriptors(descriptor_sums, features.descriptors, indices, posteriors)
        _add_offsets(feature_sums, instance[:-1], features.positions, indices, posteriors)
        _add_offsets(part_sums, instance[-1:], instance, part_indices, ones)
    parts = _fit_slope(part_sums[:, :, 0], tree.part_offsets, PRIORS.part_offset)
    offsets = _fit_slope(feature_sums, tree.feature_offsets, PRIORS.feature_offset)
    appearance = _fit_slope(descriptor_sums[[0, 0, 1, 2]], tree.descriptor_means, PRIORS.descriptor)
    counts = feature_sums[0, :, :, 0]
    image_count = len(fits) + PRIORS.present_count + PRIORS.absent_count
    presence = (counts.sum(axis=1) + PRIORS.present_count) / image_count
    parent_counts = counts + PRIORS.parent_count
    parents = parent_counts / parent_counts.sum(axis=1, keepdims=True)
    return Tree(
        parts[0], np.sqrt(parts[1]), presence, parents, offsets[0], np.sqrt(offsets[1]), *appearance
    )


def _fit_slope(sums: Array, previous: Array, prior: VariancePrior) -> tuple[Array, Array]:
    """Fit v = slope * u + noise from weighted sums. Return the slope and the noise variance."""
    (count, uu, uv, vv), (prior_variance, prior_count) = sums, prior
    slope = (uv + PRIORS.damping * previous) / (uu + PRIORS.damping)
    squared_error = vv - 2 * slope * uv + slope**2 * uu
    return slope, (squared_error + prior_count * prior_variance) / (count + prior_count)


@kernel
def _add_descriptors(sums: Array, descriptors: Array, indices: Array, weights: Array) -> None:
    """Accumulate the weighted sums of 1, a and a^2."""
    for k in range(len(indices)):
        weight = weights[k].sum()
        if weight > 0:
            for d in range(descriptors.shape[1]):
                value = float(descriptors[indices[k], d])
                sums[0, k, d] += weight
                sums[1, k, d] += weight * value
                sums[2, k, d] += weight * value * value


@kernel
def _add_offsets(
    sums: Array, parents: Array, positions: Array, indices: Array, weights: Array
) -> None:
    """Accumulate the weighted sums of 1, uu, uv and vv, for the residuals v - offset * u."""
    for k in range(len(indices)):
        for p in range(len(parents)):
            if weights[k, p] > 0:
                child = positions[indices[k]]
                inverse_scale = np.exp(-child[2])
                scale_ratio = np.exp(parents[p, 2]) * inverse_scale
                for axis in range(3):
                    u = scale_ratio if axis < 2 else 1.0
                    v = (child[axis] - parents[p, axis]) * (inverse_scale if axis < 2 else 1.0)
                    for i, term in enumerate((1.0, u * u, u * v, v * v)):
                        sums[i, k, p, axis] += weights[k, p] * term
