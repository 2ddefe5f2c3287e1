"""Grow a tree from the slides' "Model Initialization": alternate EM with class selection."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from sklearn.cluster import KMeans

from hb_detector.core.boxes import Array
from hb_detector.features.jit import kernel
from hb_detector.hierarchy.em import PRIORS, run_em
from hb_detector.hierarchy.examples import ExampleFeatures
from hb_detector.hierarchy.fitting import InstanceFit
from hb_detector.hierarchy.tree import LOG_PEAK, Tree, apply_offsets, compute_offsets
from hb_detector.hierarchy.voting import InstanceFitter


@dataclass(frozen=True)
class GrowthConfig:
    """Tuning constants of tree growth."""

    initial_presence: float = 0.2  # pi_k of a new class
    other_parent_weight: float = 0.1  # its tau_pk for other parts, relative to the nearest
    min_parent_probability: float = 0.1  # lower tau_pk are pruned after training
    best_match_weight: float = 0.01  # of a class's best match, which is usually its own source
    min_unique_gain: float = 0.2  # fraction of a class's gain that no other class may explain
    saturation_gain: float = 30.0  # an image's gain at which further gain counts half
    max_class_count: int = 600  # classes kept
    new_class_count: int = 1200  # classes added per round
    source_count: int = 12  # examples that they are drawn from
    em_step_count: int = 2  # per round
    recluster_round: int = 2  # the round in which the parts are clustered again
    max_log_scale: float = 0.5  # of the object in an unboxed image, relative to the first
    max_proposals: int = 2  # fitted per unboxed image
    relocation_factor: float = 2.0  # gain ratio needed to leave the first image's position


GROWTH = GrowthConfig()


class TreeTrainer:
    """Trains one tree. The examples of each call must start with those of the previous call."""

    def __init__(self, first: ExampleFeatures, part_count: int, seed: int) -> None:
        self._seed, self._rng, self._round_count = seed, np.random.default_rng(seed), 0
        positions, descriptors, _ = first.features.select_rows(first.is_inside)
        instance = _cluster_parts(positions, np.ones(len(positions)), part_count, seed)
        self.tree = _create_classes(positions, descriptors, instance)
        self.instances: list[Array] = []  # one per example
        self._explained: list[Array] = []  # per example, indices of features assigned to a class
        self._default_position = instance[-1]  # of the object, relative to the box's centre

    def grow_tree(self, examples: Sequence[ExampleFeatures], round_count: int) -> None:
        """Update the tree, then add classes and update it again `round_count` times."""
        self.update_tree(examples)
        for _ in range(round_count):
            self._round_count += 1
            if self._round_count == GROWTH.recluster_round:
                self._recluster_parts()
            self._add_classes(examples)
            self.update_tree(examples)

    def update_tree(self, examples: Sequence[ExampleFeatures]) -> None:
        """Locate the object in every example, run EM, and select the useful classes."""
        em_examples, instances = [], []
        for i, example in enumerate(examples):
            fitter = InstanceFitter(self.tree, example.features)
            instances.append(self.fit_example(fitter, example, self.instances[i : i + 1]).instance)
            em_examples.append((example.features, fitter.select_matches(instances[-1])))
        tree, fits = run_em(self.tree, em_examples, instances, GROWTH.em_step_count)
        kept = _choose_classes(fits)
        self.tree, self.instances = tree.select_classes(kept), [fit.instance for fit in fits]
        self._explained = [f.feature_indices[kept[f.posteriors[kept].sum(1) > 0.5]] for f in fits]

    def fit_example(
        self, fitter: InstanceFitter, example: ExampleFeatures, previous: Sequence[Array] = ()
    ) -> InstanceFit:
        """Fit the object from its box. Without a box, also try `previous` instances and voting."""
        tree, limit = self.tree, GROWTH.max_log_scale
        default = fitter.fit_proposal(tree.make_mean_instance(self._default_position))
        if not example.source.is_loose:
            return default
        voted = islice(fitter.propose_instances(example.size, -limit, limit), GROWTH.max_proposals)
        proposals = [*previous, *voted] or [tree.make_mean_instance(np.zeros(3))]
        best = max(map(fitter.fit_proposal, proposals), key=lambda fit: fit.objective)
        # The objective of a mean instance with no features.
        baseline = np.log1p(-tree.presence_probabilities).sum() + tree.part_links[:, LOG_PEAK].sum()
        min_gain = GROWTH.relocation_factor * (default.objective - baseline)
        return best if best.objective - baseline > min_gain else default

    def _recluster_parts(self) -> None:
        """Cluster the classes again, weighted by pi_k, as some initial parts lie on background."""
        old, presence = self.tree, self.tree.presence_probabilities
        instance = _cluster_parts(old.mean_positions, presence, len(old.part_offsets), self._seed)
        new = _create_classes(old.mean_positions, old.descriptor_means, instance)
        self.tree = replace(
            new, presence_probabilities=presence, descriptor_variances=old.descriptor_variances
        )
        self._default_position = apply_offsets(self._default_position, instance[-1])
        positions = (apply_offsets(previous[-1], instance[-1]) for previous in self.instances)
        self.instances = list(map(self.tree.make_mean_instance, positions))

    def _add_classes(self, examples: Sequence[ExampleFeatures]) -> None:
        """Create classes from features that no class explained in the last update."""
        sources = self._rng.permutation(len(examples))[: GROWTH.source_count]
        for i in sources:
            unexplained = np.setdiff1d(np.flatnonzero(examples[i].is_inside), self._explained[i])
            sample = self._rng.permutation(unexplained)[: GROWTH.new_class_count // len(sources)]
            positions, descriptors, _ = examples[i].features.select_rows(sample)
            new = _create_classes(positions, descriptors, self.instances[i])
            self.tree = self.tree.append_classes(new)


def prune_parents(tree: Tree) -> Tree:
    """Make tau_pk sparse. Every class keeps its most probable parent."""
    parents = tree.parent_probabilities
    thresholds = np.minimum(GROWTH.min_parent_probability, parents.max(axis=1, keepdims=True))
    parents = np.where(parents < thresholds, 0, parents)
    return replace(tree, parent_probabilities=parents / parents.sum(axis=1, keepdims=True))


def _cluster_parts(positions: Array, weights: Array, part_count: int, seed: int) -> Array:
    """Return an instance with a part on each k-means cluster, and the object at their mean."""
    part_count = min(part_count, len(np.unique(positions[:, :2], axis=0)))
    kmeans = KMeans(part_count, n_init=3, random_state=seed % 2**32)
    clusters = kmeans.fit_predict(positions[:, :2], sample_weight=weights)
    log_scales = [np.median(positions[clusters == part, 2]) for part in range(part_count)]
    parts = np.array(sorted(np.column_stack([kmeans.cluster_centers_, log_scales]).tolist()))
    return np.vstack([parts, (*parts[:, :2].mean(axis=0), 0)])


def _create_classes(positions: Array, descriptors: Array, instance: Array) -> Tree:
    """Return a tree with one class per feature, assigned mostly to the nearest part."""
    parts, positions = instance[:-1], positions[:, None]
    nearest = np.linalg.norm((positions - parts)[..., :2], axis=2).argmin(axis=1)
    parents = np.where(nearest[:, None] == np.arange(len(parts)), 1, GROWTH.other_parent_weight)
    return Tree(
        part_offsets=compute_offsets(instance[-1], parts),
        part_stds=np.full(parts.shape, np.sqrt(PRIORS.part_offset[0])),
        presence_probabilities=np.full(len(positions), GROWTH.initial_presence),
        parent_probabilities=parents / parents.sum(axis=1, keepdims=True),
        feature_offsets=compute_offsets(parts, positions),
        feature_stds=np.full((*parents.shape, 3), np.sqrt(PRIORS.feature_offset[0])),
        descriptor_means=descriptors.astype(float),
        descriptor_variances=np.full(descriptors.shape, PRIORS.descriptor[0]),
    )


def _choose_classes(fits: Sequence[InstanceFit]) -> Array:
    """Return the sorted indices of classes that together explain all the images."""
    gains = np.maximum(np.column_stack([fit.gains for fit in fits]), 0)
    features = np.maximum(np.column_stack([fit.feature_indices for fit in fits]), 0)
    gains[np.arange(len(gains)), gains.argmax(axis=1)] *= GROWTH.best_match_weight
    max_count = min(GROWTH.max_class_count, len(gains))
    kept = _solve_set_cover(
        gains, features, max_count, GROWTH.saturation_gain, GROWTH.min_unique_gain
    )
    return np.sort(kept) if len(kept) else np.arange(max_count)


@kernel
def _solve_set_cover(
    gains: Array, features: Array, max_count: int, saturation: float, min_unique: float
) -> Array:
    """Lazy greedy set cover. A feature counts once, and each image has diminishing returns."""
    class_count, image_count = gains.shape
    covered, totals = np.zeros((image_count, features.max() + 1)), np.full(image_count, saturation)
    bounds, selected, count = np.full(class_count, np.inf), np.empty(max_count, np.intp), 0
    while count < max_count:
        k, score, unique_gain = bounds.argmax(), 0.0, 0.0
        if bounds[k] <= 0:
            break
        for i in range(image_count):
            added = max(gains[k, i] - covered[i, features[k, i]], 0)
            score, unique_gain = score + added / totals[i], unique_gain + added
        if unique_gain < min_unique * gains[k].sum():
            score = 0.0
        if score < bounds[k]:  # scores only decrease, so stale ones remain upper bounds
            bounds[k] = score
            continue
        for i in range(image_count):
            added = max(gains[k, i] - covered[i, features[k, i]], 0)
            covered[i, features[k, i]] += added
            totals[i] += added
        bounds[k], selected[count] = 0, k
        count += 1
    return selected[:count]
