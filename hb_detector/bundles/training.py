"""Train one class with the bundles method, mining hard negatives."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hb_detector.augmentation.negatives import render_clutter
from hb_detector.bundles import cue_training, proposals, scoring
from hb_detector.bundles.class_model import BundlesModel
from hb_detector.bundles.config import SCORING, TRAINING
from hb_detector.bundles.parsing import parse_window
from hb_detector.bundles.proposals import Candidates
from hb_detector.bundles.prototypes import Vocabulary
from hb_detector.bundles.scoring import BoxPriors
from hb_detector.bundles.view_training import ViewTrainer
from hb_detector.bundles.views import ViewSet
from hb_detector.core.annotations import Label
from hb_detector.core.boxes import Array, Box, compute_areas, compute_intersections, compute_iou
from hb_detector.core.progress import ProgressCallback
from hb_detector.core.settings import SearchLimits, TrainingSettings
from hb_detector.features.frame import FrameFeatures, PyramidLevel, get_level_indices
from hb_detector.features.training_set import TrainingSet
from hb_detector.templates.config import CLUSTERING
from hb_detector.templates.statistics import load_background_statistics
from hb_detector.templates.view_clustering import estimate_rotation_range
from hb_detector.templates.windows import compute_upright_boxes


class _FrameCandidates(NamedTuple):
    frame: FrameFeatures
    candidates: Candidates
    prior: scoring.PackedPrior


def train_class(
    training_set: TrainingSet,
    settings: TrainingSettings,
    progress: ProgressCallback,
    max_view_count: int = CLUSTERING.max_view_count,
) -> tuple[BundlesModel, float]:
    """Train the views, mine their hard negatives, then fit the appearance model and the scorer.

    Also returns the examples' mean held-out template score, above that of the negatives.
    """
    random, label = np.random.default_rng(settings.seed), training_set.label
    trainer = ViewTrainer(training_set, settings, random, 1 if settings.paper else max_view_count)
    view_set, examples = trainer.train_views(progress)
    factor = TRAINING.paper_min_size_factor if settings.paper else TRAINING.min_size_factor
    limits, priors = _estimate_box_ranges(training_set, examples.boxes, factor)
    groups = []
    for i, example in enumerate(training_set.examples):
        min_size = limits.min_size * math.sqrt(example.box.w * example.box.h) / example.size
        prior = priors.pack(min_size, limits.max_rotation)
        groups.append(_FrameCandidates(example.frame, examples.take(np.array([i])), prior))

    images = list(_list_negative_images(training_set, limits, random))
    count = min(TRAINING.negative_count // len(images), TRAINING.max_negatives_per_image)
    proposer, is_rejected = proposals.create_proposer(view_set, limits.max_rotation), []
    for done, (frame, min_size, labels, hard_negatives) in enumerate(images, 1):
        candidates = _remove_labelled(_propose_negatives(proposer, frame, min_size), labels)
        prior = priors.pack(min_size, limits.max_rotation)
        best = proposals.select_candidates(view_set, frame, candidates, prior, (2 * count, count))
        groups.append(_FrameCandidates(frame, best := _remove_labelled(best, labels), prior))
        ious = compute_iou(compute_upright_boxes(best.boxes), hard_negatives)
        is_rejected += (ious > TRAINING.max_negative_iou).any(axis=1).tolist()
        progress(f'Mining hard negatives for {label}', done, len(images))

    statistics = load_background_statistics()
    vocabulary = Vocabulary(statistics.phow_basis, statistics.phow_words)
    histograms = [vocabulary.compute_histograms(g.frame, g.candidates.boxes) for g in groups]
    words, colours = map(np.concatenate, zip(*histograms, strict=True))
    sample = _build_sample(view_set, groups, len(examples.boxes), is_rejected)
    is_used = np.ones(len(words), bool)
    if view_set.has_templates:
        is_used = ~_find_likely_objects(sample, np.vstack([g.candidates.boxes for g in groups]))
    appearance = cue_training.train_appearance(
        vocabulary, words, colours, sample, is_used, settings.paper
    )
    weights = SCORING.paper_cue_weights if settings.paper else SCORING.cue_weights
    scorer = cue_training.fit_scorer(sample.take(is_used), len(view_set.views), weights)
    names = [example.name for example in training_set.examples]
    report = cue_training.cross_validate(names, sample, scorer, len(training_set.background_images))
    category_id = training_set.category_id
    model = BundlesModel(label, category_id, view_set, appearance, priors, scorer, limits, report)
    return model, float(np.mean(examples.scores - scorer.offsets[examples.views, scoring.TEMPLATE]))


def _estimate_box_ranges(
    training_set: TrainingSet, boxes: Array, min_size_factor: float
) -> tuple[SearchLimits, BoxPriors]:
    sizes, relative_sizes = np.array([(e.size, e.relative_size) for e in training_set.examples]).T
    min_size = min_size_factor * float(sizes.min())
    min_relative_size = min_size_factor * float(relative_sizes.min())
    rotation = estimate_rotation_range(boxes)
    max_rotation = min(rotation + SCORING.rotation_margin, math.pi)
    min_scale = float(np.quantile(sizes, TRAINING.min_scale_quantile)) / min_size
    max_scale = TRAINING.max_scale_factor * float(sizes.max()) / min_size
    mirrored_fraction = float((np.count_nonzero(boxes[:, 2] < 0) + 1) / (len(boxes) + 2))
    priors = BoxPriors(min_scale, max_scale, rotation, mirrored_fraction)
    return SearchLimits(min_size, min_relative_size, max_rotation), priors


def _list_negative_images(
    training_set: TrainingSet, limits: SearchLimits, random: np.random.Generator
) -> Iterator[tuple[FrameFeatures, float, list[Label], Sequence[Box]]]:
    """Yield background images, then clutter, with min_size, class labels and hard negatives."""
    for frame, labels, scale, hard_negatives in training_set.background_images:
        default_size = limits.get_min_size(frame.width, frame.height)
        class_labels = [label for label in labels if label.name == training_set.label]
        yield (
            frame,
            min(max(limits.min_size * scale, 1), default_size),
            class_labels,
            hard_negatives,
        )
    for _ in range(TRAINING.clutter_image_count):
        yield FrameFeatures(render_clutter(random)), TRAINING.clutter_min_size, [], ()


def _propose_negatives(
    proposer: proposals.Proposer, frame: FrameFeatures, min_size: float
) -> Candidates:
    """Return the proposals, and four fixed boxes in case nothing resembles the object."""
    min_size = max(min_size, math.sqrt(frame.width * frame.height) / TRAINING.max_size_ratio)
    indices = get_level_indices(frame, min_size, math.inf)
    groups = [proposer.propose(PyramidLevel(frame, i), TRAINING.scan_effort) for i in indices]
    side, offsets = min(frame.width, frame.height) / 3, (0.2, 0.8)
    boxes = [(x * frame.width, y * frame.height, side, side, 0) for x in offsets for y in offsets]
    groups.append(Candidates(np.array(boxes), np.zeros(4, np.intp), np.zeros(4)))
    return proposals.concatenate_candidates(groups)


def _remove_labelled(candidates: Candidates, labels: list[Label]) -> Candidates:
    """Remove the candidates that overlap a label or lie mostly inside an ignored one."""
    boxes = compute_upright_boxes(candidates.boxes)
    ious = compute_iou(boxes, [label.box for label in labels]).max(axis=1, initial=0)
    ignored_areas = compute_intersections(boxes, [label.box for label in labels if label.ignore])
    is_outside = ignored_areas.max(axis=1, initial=0) < compute_areas(boxes) / 2
    return candidates.take(np.flatnonzero((ious < TRAINING.max_negative_iou) & is_outside))


def _find_likely_objects(sample: cue_training.CueSample, boxes: Array) -> Array:
    """Return which windows, with (n, 5) `boxes`, are on an object that may lack a label.

    Those score like the examples. For each example that scores lower, so do some such objects.
    """
    scores, is_negative = sample.cues[:, scoring.TEMPLATE], ~sample.is_example
    median = float(np.median(scores[is_negative]))
    gap = float(np.median(scores[sample.is_example])) - median
    min_score = median + np.clip(TRAINING.max_negative_fraction * gap, *TRAINING.negative_range)
    recall = max(float(np.mean(scores[sample.is_example] >= min_score)), 0.5)
    upright_boxes, is_likely = compute_upright_boxes(boxes), np.zeros(len(boxes), bool)
    remaining_count, weak_copy_count = 0.0, TRAINING.copy_margin * (1 / recall - 1)
    for index in np.argsort(-scores, kind='stable'):
        if is_negative[index] and not is_likely[index]:
            remaining_count += weak_copy_count if scores[index] >= min_score else -1
            if remaining_count < 0:
                break
            overlaps = compute_iou(upright_boxes[index], upright_boxes)[0] > TRAINING.copy_iou
            is_likely |= overlaps & (sample.image_indices == sample.image_indices[index])
    return is_likely & ~sample.is_rejected


def _build_sample(
    view_set: ViewSet, groups: list[_FrameCandidates], example_count: int, is_rejected: list[bool]
) -> cue_training.CueSample:
    """Compute the template and parts cues. The first `example_count` windows are the examples."""
    parts_scores, prior_scores = [], []
    for frame, (boxes, views, _), prior in groups:
        prior_scores.append(scoring.compute_prior_scores(boxes, prior))
        for view, box in zip(views.tolist(), boxes, strict=True):
            parts_scores.append(parse_window(view_set, frame.pyramid, view, box).score)
    _, views, scores = proposals.concatenate_candidates(group.candidates for group in groups)
    cues = np.zeros((len(views), len(scoring.CUE_NAMES)))
    cues[:, scoring.TEMPLATE], cues[:, scoring.PARTS] = scores, parts_scores
    counts = [len(group.candidates.views) for group in groups]
    image_indices = np.repeat(np.arange(len(groups)) - example_count, counts)
    flags = image_indices < 0, np.array([False] * example_count + is_rejected)
    return cue_training.CueSample(*flags, image_indices, views, cues, np.concatenate(prior_scores))
