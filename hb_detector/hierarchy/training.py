"""Train one class with the hierarchy method, and calibrate its score."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.core.boxes import Array, Box, compute_areas, compute_intersections
from hb_detector.core.errors import LearnError
from hb_detector.core.progress import ProgressCallback
from hb_detector.core.settings import SearchLimits, TrainingSettings
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.training_set import BackgroundImage, TrainingExample, TrainingSet
from hb_detector.hierarchy import examples as preparation
from hb_detector.hierarchy.class_model import (
    MAX_IMAGE_SIZE,
    HierarchyModel,
    PartCountTrial,
    ValidationReport,
)
from hb_detector.hierarchy.examples import ExampleFeatures, describe_example
from hb_detector.hierarchy.fitting import compute_evidence
from hb_detector.hierarchy.growth import TreeTrainer, prune_parents
from hb_detector.hierarchy.search import SEARCH, HierarchySearch
from hb_detector.hierarchy.tree import Tree, compute_extent, compute_offsets
from hb_detector.hierarchy.voting import InstanceFitter


@dataclass(frozen=True)
class TrainingConfig:
    """Tuning constants of training, and of calibration (see `_estimate_threshold`)."""

    part_counts: tuple[int, ...] = (1, 2, 3, 4, 6)  # values of P that validation compares
    round_count: int = 3  # growth rounds of each trial, and again of the best
    max_trial_examples: int = 64  # of which a quarter are held out
    min_example_count: int = 4  # with fewer examples, warped copies are added
    warp_count: int = 8  # those copies
    warp_std: float = 0.08  # of each element of a warp's matrix
    min_feature_count: int = 8  # in a usable example
    max_negatives: int = 100  # images in the supervised ranking
    context_prior_count: int = 1000  # weight of the background's mixture weights, in features
    min_size_factor: float = 0.6  # default min_size, as a fraction of the smallest example
    frame_count: int = 12  # calibration frames, of both training images and clutter
    quantile: float = 0.75  # of their maxima, as the highest may be an unlabelled object
    max_overlap: float = 0.2  # of a false positive with an object, as a fraction of the smaller
    background_min_size: int = 32  # pixels; lower bound of min_size in training images
    clutter_min_size: int = 64  # pixels; min_size in clutter
    background_factor: float = 1.15  # threshold over the false evidence in training images
    clutter_factor: float = 1.75  # threshold over that in clutter
    median_factor: float = 0.12  # threshold over the median evidence, against similar objects
    min_threshold: float = 30.0  # evidence that a few features can reach


TRAINING = TrainingConfig()
_log = logging.getLogger('hb_detector')


def train_class(
    training_set: TrainingSet,
    training_sets: Sequence[TrainingSet],
    settings: TrainingSettings,
    progress: ProgressCallback,
) -> HierarchyModel:
    """Rank the examples, validate each part count, then train the best on every example."""
    rng = np.random.default_rng(settings.seed)
    usable = _describe_examples(training_set, progress)
    negatives = _describe_negatives(training_set, training_sets, rng)
    positives = [example.features.descriptors[example.is_inside] for example in usable]
    first = preparation.rank_examples(positives, negatives, rng)[0]
    originals = [usable[first], *(usable[i] for i in rng.permutation(len(usable)) if i != first)]
    warp_count = TRAINING.warp_count if len(usable) < TRAINING.min_example_count else 0
    warps = np.eye(2) + rng.normal(0, TRAINING.warp_std, (warp_count, 2, 2))
    copies = [describe_example(usable[i % len(usable)].source, w) for i, w in enumerate(warps)]
    examples = originals + copies

    part_counts = TRAINING.part_counts if settings.parts is None else (int(settings.parts),)
    stage, step_count, results = f'Learning {training_set.label}', len(part_counts) + 1, []
    progress(stage, 0, step_count)
    for part_count in part_counts:
        results.append(_run_trial(examples[: TRAINING.max_trial_examples], part_count, settings))
        progress(stage, len(results), step_count)
    _, trainer, held_out = max(results, key=lambda result: result[0].log_likelihood_ratio)
    trainer.grow_tree(examples, TRAINING.round_count)
    trainer.update_tree(examples)

    tree, positions = prune_parents(trainer.tree), np.array(trainer.instances)[:, -1]
    box = _estimate_box(tree, examples, positions)
    relative_size = float(np.median([example.source.relative_size for example in usable]))
    trials = tuple(trial for trial, _, _ in results)
    report = ValidationReport(len(usable), usable[first].source.name, bool(negatives), trials, 0, 0)
    model = HierarchyModel(
        label=training_set.label,
        category_id=training_set.category_id,
        background=preparation.load_background_model(),
        tree=tree,
        box=box,
        context_weights=_fit_context_weights(originals),
        image_size=min(round(examples[0].size / relative_size), MAX_IMAGE_SIZE),
        median_evidence=max(float(np.median(held_out)), 0.0),
        evidence_threshold=math.inf,
        search_limits=_compute_search_limits(originals, box),
        mean_image=preparation.compute_mean_image(originals, positions[: len(originals)], box),
        validation_report=report,
    )
    threshold = _estimate_threshold(model, training_set.background_images, rng)
    if not copies:
        detected_count = int((held_out >= threshold).sum())
        report = replace(report, held_out_count=len(held_out), detected_count=detected_count)
    progress(stage, step_count, step_count)
    return replace(model, evidence_threshold=threshold, validation_report=report)


def _describe_examples(
    training_set: TrainingSet, progress: ProgressCallback
) -> list[ExampleFeatures]:
    """Return the features of the examples that have enough texture."""
    label, min_count, usable = training_set.label, TRAINING.min_feature_count, []
    for done_count, source in enumerate(training_set.examples, 1):
        example = describe_example(source)
        if example.is_inside.sum() >= min_count:
            usable.append(example)
        else:
            _log.warning('Skipped an example in %s: under %d features.', source.name, min_count)
        progress(f'Describing {label}', done_count, len(training_set.examples))
    if not usable:
        raise LearnError(
            f'No example of {label} has enough texture for a hierarchy ({min_count} features). '
            'Use sharper images, or label bounding boxes and use the method bundles.'
        )
    if len({example.source.is_loose for example in usable}) > 1:
        raise LearnError(f'Only some examples of {label} have bounding boxes. Label all or none.')
    return usable


def _describe_negatives(
    positive_set: TrainingSet, training_sets: Sequence[TrainingSet], rng: np.random.Generator
) -> list[Array]:
    """Return the descriptors of other classes' examples, and of images with no labels."""
    sources = [e for other in training_sets if other is not positive_set for e in other.examples]
    sources += [
        TrainingExample(frame, Box(0, 0, frame.width, frame.height), 0, 1, '', is_loose=True)
        for frame, labels, *_ in positive_set.background_images
        if not labels
    ]
    sample = rng.permutation(len(sources))[: TRAINING.max_negatives]
    examples = (describe_example(sources[i]) for i in sample)
    return [e.features.descriptors[e.is_inside] for e in examples if e.is_inside.any()]


def _run_trial(
    examples: list[ExampleFeatures], part_count: int, settings: TrainingSettings
) -> tuple[PartCountTrial, TreeTrainer, Array]:
    """Train on three quarters of `examples`. The array is the evidence of the remainder."""
    split = len(examples) - len(examples) // 4
    trainer = TreeTrainer(examples[0], part_count, settings.seed)
    trainer.grow_tree(examples[:split], TRAINING.round_count)
    tree = trainer.tree
    fits = [trainer.fit_example(InstanceFitter(tree, e.features), e) for e in examples[split:]]
    trial = PartCountTrial(len(tree.part_offsets), float(np.mean([fit.objective for fit in fits])))
    return trial, trainer, np.array([compute_evidence(tree, fit) for fit in fits])


def _estimate_box(tree: Tree, examples: list[ExampleFeatures], positions: Array) -> Array:
    """Return the median box relative to the object, or without boxes, the classes' extent."""
    if examples[0].source.is_loose:
        return compute_extent(tree.mean_positions, tree.presence_probabilities**2)
    centres = compute_offsets(positions, np.zeros(3))[:, :2]
    sides = np.array([example.box[2:] for example in examples]) * np.exp(-positions[:, 2:])
    return np.median(np.hstack([centres, sides]), axis=0)


def _fit_context_weights(examples: list[ExampleFeatures]) -> Array:
    """Refit the background's mixture weights to whole images. Boxed examples have no context."""
    background = preparation.load_background_model()
    descriptors = np.concatenate([example.features.descriptors for example in examples])
    components = background.score_components(descriptors).argmax(axis=1)
    observed = np.bincount(components, minlength=len(background.weights))
    prior = TRAINING.context_prior_count * background.weights
    counts = observed * examples[0].source.is_loose + prior
    return np.log(counts / counts.sum() / background.weights)


def _compute_search_limits(examples: list[ExampleFeatures], box: Array) -> SearchLimits:
    factor = TRAINING.min_size_factor * (math.sqrt(box[2:].prod()) / examples[0].size)
    size = min(example.source.size for example in examples)
    relative_size = min(example.source.relative_size for example in examples)
    return SearchLimits(factor * size, factor * relative_size, SEARCH.rotation_tolerance)


def _estimate_threshold(
    model: HierarchyModel, images: Sequence[BackgroundImage], rng: np.random.Generator
) -> float:
    """Return the evidence that scores 0.5: above that of false positives, by a margin."""
    background_maxima = [0.0]
    for i in rng.permutation(len(images))[: TRAINING.frame_count]:
        frame, labels, scale, _ = images[i]
        objects = [label.box for label in labels if label.name == model.label or label.ignore]
        size = min(scale * model.search_limits.min_size, math.sqrt(frame.width * frame.height) / 2)
        min_size = max(size, TRAINING.background_min_size)
        background_maxima.append(_find_false_evidence(model, frame, min_size, objects))
    frames = (FrameFeatures(render_clutter(rng)) for _ in range(TRAINING.frame_count))
    clutter_maxima = [_find_false_evidence(model, f, TRAINING.clutter_min_size, []) for f in frames]
    return max(
        TRAINING.background_factor * float(np.quantile(background_maxima, TRAINING.quantile)),
        TRAINING.clutter_factor * float(np.quantile(clutter_maxima, TRAINING.quantile)),
        TRAINING.median_factor * model.median_evidence,
        TRAINING.min_threshold,
    )


def _find_false_evidence(
    model: HierarchyModel, frame: FrameFeatures, min_size: float, objects: list[Box]
) -> float:
    """Return the highest evidence in `frame` outside `objects`."""
    max_evidence = 0.0
    for candidate in HierarchySearch(model, min_size, None, None).find_candidates(frame):
        cx, cy, w, h = candidate.box
        intersections = compute_intersections((cx - w / 2, cy - h / 2, w, h), objects)[0]
        if (intersections < TRAINING.max_overlap * np.minimum(w * h, compute_areas(objects))).all():
            max_evidence = max(max_evidence, candidate.evidence)
    return max_evidence
