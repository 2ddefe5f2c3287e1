"""Voting, EM and growth on features sampled from a known tree."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from hb_detector.features.training_set import TrainingExample
from hb_detector.hierarchy.em import PRIORS, run_em
from hb_detector.hierarchy.examples import ExampleFeatures, rank_examples
from hb_detector.hierarchy.fitting import fit_instance
from hb_detector.hierarchy.growth import TreeTrainer, prune_parents
from hb_detector.hierarchy.tree import (
    DENSITY,
    DESCRIPTOR_LENGTH,
    BackgroundModel,
    LocalFeatures,
    Tree,
    apply_offsets,
)
from hb_detector.hierarchy.voting import InstanceFitter

PARTS = np.array([[-60.0, 10, 0.2], [0, -30, 0.2], [60, 20, 0.2]])
CLASSES_PER_PART = 20
NORMAL_BACKGROUND = BackgroundModel(
    None, None, np.ones(1), np.zeros((1, DESCRIPTOR_LENGTH)), np.ones((1, DESCRIPTOR_LENGTH))
)
SCALE_RANGE = 120, -0.7, 0.7  # size, low and high log scale


@pytest.fixture(scope='module')
def true_tree():
    rng, parents = np.random.default_rng(0), np.repeat(np.arange(3), CLASSES_PER_PART)
    offsets = rng.uniform(-1, 1, (len(parents), 1, 3)) * (15, 15, 0.3)
    return Tree(
        part_offsets=PARTS,
        part_stds=np.tile([4.0, 4.0, 0.04], (3, 1)),
        presence_probabilities=rng.uniform(0.6, 0.95, len(parents)),
        parent_probabilities=np.eye(3)[parents],
        feature_offsets=offsets.repeat(3, axis=1),
        feature_stds=np.tile([1.0, 1.0, 0.08], (len(parents), 3, 1)),
        descriptor_means=rng.normal(0, 1.2, (len(parents), DESCRIPTOR_LENGTH)),
        descriptor_variances=np.full((len(parents), DESCRIPTOR_LENGTH), 0.2),
    )


def sample_positions(rng, centres, stds):
    errors = rng.normal(0, stds)
    scales = centres[:, 2] + errors[:, 2]
    return np.column_stack([centres[:, :2] + errors[:, :2] * np.exp(scales)[:, None], scales])


def sample_features(tree, rng, *objects, occluded_part=None):
    """Sample objects from the model, among clutter. Return the features and each object's parts."""
    positions = [rng.uniform((-250, -200, -0.3), (250, 200, 1), (150, 3))]
    descriptors, all_parts = [rng.normal(size=(150, DESCRIPTOR_LENGTH))], []
    for position in objects:
        parts = sample_positions(
            rng, apply_offsets(np.array(position), tree.part_offsets), tree.part_stds
        )
        is_present = (
            rng.random(len(tree.presence_probabilities)) < tree.presence_probabilities
        ) & (tree.parent_indices != occluded_part)
        centres = apply_offsets(parts[tree.parent_indices], tree.feature_offsets[:, 0])
        positions.append(sample_positions(rng, centres, tree.feature_stds[:, 0])[is_present])
        descriptors.append(
            rng.normal(tree.descriptor_means, np.sqrt(tree.descriptor_variances))[is_present]
        )
        all_parts.append(parts)
    descriptors = np.vstack(descriptors).astype(np.float32)
    background = NORMAL_BACKGROUND.score_components(descriptors).max(axis=1)
    return LocalFeatures(np.vstack(positions), descriptors, background), all_parts


def sample_examples(tree, count, seed):
    """Return examples with no boxes, with the object at a random position."""
    rng, examples = np.random.default_rng(seed), []
    source = TrainingExample(None, None, 0, 1, '', is_loose=True)
    for _ in range(count):
        features, _ = sample_features(tree, rng, rng.uniform(-1, 1, 3) * (90, 70, 0.2))
        is_inside, box = np.ones(len(features.positions), bool), np.array([0.0, 0, 200, 200])
        examples.append(ExampleFeatures(source, None, box, features, is_inside))
    return examples


def compute_log_prior(tree):
    def score_variances(variances, mode, weight):
        return -0.5 * weight * (np.log(variances) + mode / variances).sum()

    return (
        DENSITY.exponent * score_variances(tree.descriptor_variances, *PRIORS.descriptor)
        + score_variances(tree.feature_stds**2, *PRIORS.feature_offset)
        + score_variances(tree.part_stds**2, *PRIORS.part_offset)
        + PRIORS.present_count * np.log(tree.presence_probabilities).sum()
        + PRIORS.absent_count * np.log1p(-tree.presence_probabilities).sum()
        + PRIORS.parent_count * np.log(tree.parent_probabilities).sum()
    )


def test_objective_equals_slides_density(true_tree):
    rng = np.random.default_rng(1)
    tree = replace(
        true_tree,
        parent_probabilities=rng.dirichlet(np.ones(3), len(true_tree.presence_probabilities)),
    )
    features, (parts,) = sample_features(true_tree, rng, (0, 0, 0.1))
    instance = np.vstack([parts, (1, 2, 0.1)])

    def compute_density(children, centres, stds):
        errors = (children - centres) / np.exp(children[..., 2:] * (1, 1, 0))
        return norm.pdf(errors, 0, stds).prod(axis=-1)

    descriptors, positions = features.descriptors[:, None], features.positions[:, None, None]
    log_densities = norm.logpdf(
        descriptors, tree.descriptor_means, np.sqrt(tree.descriptor_variances)
    ).sum(axis=2)
    log_ratios = DENSITY.exponent * (log_densities - norm.logpdf(descriptors).sum(axis=2))
    position_densities = (
        tree.parent_probabilities
        * compute_density(positions, apply_offsets(parts, tree.feature_offsets), tree.feature_stds)
    ).sum(axis=2)
    ratios = (
        (log_ratios > DENSITY.min_log_ratio)
        * np.exp(log_ratios)
        * position_densities
        / DENSITY.background
    )
    expected = np.log(
        1 - tree.presence_probabilities + tree.presence_probabilities * ratios.max(axis=0)
    ).sum()
    expected += np.log(
        compute_density(parts, apply_offsets(instance[-1], PARTS), tree.part_stds)
    ).sum()
    fit = fit_instance(
        tree, features.positions, InstanceFitter(tree, features).matches, instance, 0
    )
    assert fit.objective == pytest.approx(expected, rel=1e-5)
    is_matched = ratios.max(axis=0) > 0
    assert (fit.feature_indices[is_matched] == ratios.argmax(axis=0)[is_matched]).all()


@pytest.mark.parametrize('seed', range(8))
def test_instance_em_never_decreases_objective(true_tree, seed):
    rng = np.random.default_rng(seed)
    features, _ = sample_features(true_tree, rng, (0, 0, 0))
    matches = InstanceFitter(true_tree, features).matches
    initial = true_tree.make_mean_instance(rng.normal(0, (2, 2, 0.04))) + rng.normal(
        0, (1, 1, 0.1), (4, 3)
    )
    objectives = [
        fit_instance(true_tree, features.positions, matches, initial, n).objective
        for n in range(12)
    ]
    assert np.diff(objectives).min() > -1e-8
    assert objectives[-1] > objectives[0] + 10


@pytest.mark.parametrize('part_count', [1, 3, 5])
def test_model_em_never_decreases_objective(true_tree, part_count):
    examples = sample_examples(true_tree, 10, part_count)
    tree, em_examples, instances = TreeTrainer(examples[0], part_count, 0).tree, [], []
    for example in examples:
        fitter = InstanceFitter(tree, example.features)
        fits = map(fitter.fit_proposal, itertools.islice(fitter.propose_instances(*SCALE_RANGE), 4))
        em_examples.append((example.features, fitter.matches))
        instances.append(max(fits, key=lambda fit: fit.objective).instance)
    objectives = []
    for step_count in range(20):
        trained, fits = run_em(tree, em_examples, instances, step_count)
        objectives.append(sum(fit.objective for fit in fits) + compute_log_prior(trained))
    assert np.diff(objectives).min() > -1e-6
    assert objectives[-1] > objectives[0] + 100


def test_training_recovers_true_tree(true_tree):
    examples = sample_examples(true_tree, 40, 2)
    trainer = TreeTrainer(examples[0], 3, 0)
    trainer.grow_tree(examples, 4)
    tree = prune_parents(trainer.tree)
    frequent = tree.select_classes(np.flatnonzero(tree.presence_probabilities > 0.3))
    nearest = np.linalg.norm(
        frequent.descriptor_means[:, None] - true_tree.descriptor_means, axis=2
    ).argmin(axis=1)
    assert len(set(nearest)) == 3 * CLASSES_PER_PART >= len(nearest) - 2
    assert np.abs(frequent.descriptor_means - true_tree.descriptor_means[nearest]).mean() < 0.1
    assert (
        np.abs(frequent.presence_probabilities - true_tree.presence_probabilities[nearest]).mean()
        < 0.08
    )
    assert (frequent.parent_indices == true_tree.parent_indices[nearest]).all()
    assert (frequent.parent_probabilities.max(axis=1) > 0.9).all()
    actual, expected = (
        a[:, :2] - a[:, :2].mean(axis=0)
        for a in (frequent.mean_positions, true_tree.mean_positions[nearest])
    )
    assert np.abs(actual * expected.std() / actual.std() - expected).max() < 3


def test_em_reassigns_class_to_true_parent(true_tree):
    rng = np.random.default_rng(3)
    misassigned, parents = (
        np.arange(0, 3 * CLASSES_PER_PART, 7),
        true_tree.parent_probabilities.copy(),
    )
    parents[misassigned] = np.roll(parents[misassigned], 1, axis=1)
    offsets = (true_tree.mean_positions[:, None] - PARTS) * np.exp(-PARTS[:, 2:] * (1, 1, 0))
    tree = replace(true_tree, parent_probabilities=0.85 * parents + 0.05, feature_offsets=offsets)
    em_examples, instances = [], []
    for _ in range(30):
        features, (parts,) = sample_features(true_tree, rng, (0, 0, 0))
        matches = InstanceFitter(tree, features).matches
        em_examples.append((features, matches))
        instances.append(np.vstack([parts, np.zeros(3)]))
    trained, _ = run_em(tree, em_examples, instances, 15)
    assert (tree.parent_indices != true_tree.parent_indices).sum() == len(misassigned)
    assert (trained.parent_indices == true_tree.parent_indices).all()


def test_voting_and_em_locate_parts_of_each_instance(true_tree):
    objects = [(-140, -90, -0.4), (60, 70, 0.4), (150, -120, 0)]
    features, true_parts = sample_features(true_tree, np.random.default_rng(4), *objects)
    fitter = InstanceFitter(true_tree, features)
    fits = [
        fitter.fit_proposal(proposal)
        for proposal in itertools.islice(fitter.propose_instances(*SCALE_RANGE), 6)
    ]
    for parts in true_parts:
        assert min(np.abs(fit.instance[:-1] - parts).max() for fit in fits) < 1.5


def test_missing_part_gets_mean_offset(true_tree):
    features, _ = sample_features(true_tree, np.random.default_rng(5), (20, 10, 0), occluded_part=1)
    proposal = next(InstanceFitter(true_tree, features).propose_instances(*SCALE_RANGE))
    assert math.dist(proposal[-1, :2], (20, 10)) < 12
    assert proposal[1] == pytest.approx(true_tree.make_mean_instance(proposal[-1])[1])


@pytest.mark.filterwarnings('error::FutureWarning')
def test_supervised_and_unsupervised_rankings_prefer_different_words():
    rng = np.random.default_rng(6)
    words = rng.normal(size=(90, DESCRIPTOR_LENGTH)).astype(np.float32)
    common, specific, filler = words[:30], words[30:60], words[60:]

    def make_image(*groups):
        return np.vstack([*groups, filler, filler])

    # Common words occur once in most images, of any class. Specific ones repeat, in positives.
    positives = [make_image(common[i : i + 20], *[specific[i : i + 20]] * 2) for i in range(8)]
    positives += [make_image(common), make_image(specific, specific)]
    negatives = [make_image(common) for _ in range(8)]
    assert rank_examples(positives, [], rng)[0] == 8
    assert rank_examples(positives, negatives, rng)[0] == 9
