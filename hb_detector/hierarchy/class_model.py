"""One trained class of the hierarchy method, and the validation of its arrays."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hb_detector.core.arrays import check_array, check_bounds, check_range, check_search_limits
from hb_detector.core.boxes import Array
from hb_detector.core.settings import MAX_HIERARCHY_PARTS, SearchLimits
from hb_detector.features.interest_points import SIFT_LENGTH
from hb_detector.hierarchy.tree import DESCRIPTOR_LENGTH, BackgroundModel, Tree

MAX_IMAGE_SIZE = 1280
_MAX_GAUSSIAN_COUNT = 10_000
_MAX_BOX_SIDE = 2000
_RECOMMENDED_EXAMPLE_COUNT = 10


@dataclass(frozen=True)
class PartCountTrial:
    """The validation result of one part count."""

    part_count: int
    log_likelihood_ratio: float  # mean over the held-out examples


@dataclass(frozen=True)
class ValidationReport:
    """Statistics of a training run."""

    example_count: int
    initial_example: str  # name of the example that initialised the tree
    supervised_ranking: bool  # whether the ranking had negative images
    trials: tuple[PartCountTrial, ...]
    held_out_count: int
    detected_count: int  # held-out examples that reached the default threshold


@dataclass(frozen=True, eq=False)
class HierarchyModel:
    """One class's tree, box and calibration. Lengths are in model pixels, at scale 1."""

    label: str
    category_id: int
    background: BackgroundModel
    tree: Tree
    box: Array  # (cx, cy, w, h) relative to the object's position
    context_weights: Array  # (M,) log ratios of the training images' mixture weights to generic
    image_size: float  # square root of the median training image's area
    median_evidence: float  # of the held-out examples
    evidence_threshold: float  # the evidence that scores 0.5
    search_limits: SearchLimits
    mean_image: Array | None  # grey, centred on the box; None without the crops file
    validation_report: ValidationReport

    @property
    def size(self) -> float:
        """The square root of the box's area."""
        return math.sqrt(self.box[2] * self.box[3])

    def format_summary(self) -> str:
        """Return the model's structure, its validation results and the recommended next step."""
        report = self.validation_report
        class_count, part_count = self.tree.parent_probabilities.shape
        ranking = 'supervised' if report.supervised_ranking else 'unsupervised'
        lines = [
            f'{self.label}: a hierarchy of {part_count} part{"s" * (part_count > 1)} '
            f'and {class_count} feature classes',
            f'Initialised from {report.initial_example}, the best of {report.example_count} by '
            f'the {ranking} ranking.',
        ]
        if len(report.trials) > 1:
            ratios = (f'{t.part_count}: {t.log_likelihood_ratio:.0f}' for t in report.trials)
            lines.append(f'Held-out log likelihood ratio by part count: {", ".join(ratios)}.')
        if report.held_out_count:
            detected = f'{report.detected_count} of {report.held_out_count}'
            lines.append(f'Recognised {detected} held-out examples.')
        else:
            lines.append('Too few examples to hold any out; validated on warped copies.')
        if report.example_count < _RECOMMENDED_EXAMPLE_COUNT:
            hint = f'add {_RECOMMENDED_EXAMPLE_COUNT - report.example_count} or more examples'
        elif 2 * report.detected_count < report.held_out_count:
            hint = 'label bounding boxes and use --method bundles, which needs no texture'
        else:
            hint = 'test it on other images, and add those where it fails'
        return '\n  '.join([*lines, f'Next: {hint}.'])


def validate_hierarchy_model(model: HierarchyModel) -> None:
    """Raise ValueError unless every array has a dtype, shape and range that is safe to search."""
    tree, background = model.tree, model.background
    (k, p), (m,), d = tree.parent_probabilities.shape, background.weights.shape, DESCRIPTOR_LENGTH
    check_range(max(k, m) <= _MAX_GAUSSIAN_COUNT and p <= MAX_HIERARCHY_PARTS, f'K, P, M {k, p, m}')
    _check_field(background, 'whitening_offset', -1e3, 1e3, d, dtype=np.float32)
    _check_field(background, 'whitening_matrix', -1e3, 1e3, SIFT_LENGTH, d, dtype=np.float32)
    _check_field(background, 'weights', 1e-30, 1, m)
    _check_field(background, 'means', -1e3, 1e3, m, d)
    _check_field(background, 'variances', 1e-6, 1e3, m, d)
    _check_field(tree, 'part_offsets', (-1e4, -1e4, -10), (1e4, 1e4, 10), p, 3)
    _check_field(tree, 'part_stds', 1e-3, 1e3, p, 3)
    _check_field(tree, 'presence_probabilities', 1e-9, 1 - 1e-9, k)
    _check_field(tree, 'parent_probabilities', 0, 1, k, p)
    _check_field(tree, 'feature_offsets', (-1e4, -1e4, -10), (1e4, 1e4, 10), k, p, 3)
    _check_field(tree, 'feature_stds', 1e-3, 1e3, k, p, 3)
    _check_field(tree, 'descriptor_means', -1e3, 1e3, k, d)
    _check_field(tree, 'descriptor_variances', 1e-6, 1e3, k, d)
    _check_field(model, 'context_weights', -1e3, 1e3, m)
    _check_field(model, 'box', (-1e4, -1e4, 1, 1), (1e4, 1e4, _MAX_BOX_SIDE, _MAX_BOX_SIDE), 4)
    check_range(tree.parent_probabilities.max(axis=1).min() > 0, 'parent_probabilities')
    check_bounds('image_size', model.image_size, 1, MAX_IMAGE_SIZE)
    check_bounds('evidence_threshold', model.evidence_threshold, 1e-3, 1e9)
    check_bounds('median_evidence', model.median_evidence, 0, 1e9)
    check_search_limits(model.search_limits)
    if model.mean_image is not None:
        height, width = model.mean_image.shape
        check_array(model.mean_image, np.uint8, height, width)


def _check_field(
    owner: object, name: str, low: Any, high: Any, *shape: int, dtype: type = np.float64
) -> None:
    array = getattr(owner, name)
    check_array(array, dtype, *shape)
    check_bounds(name, array, low, high)
