"""One trained class of the bundles method, and its validation at load time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hb_detector.bundles.config import SCORING
from hb_detector.bundles.parsing import map_bundles_to_frame
from hb_detector.bundles.prototypes import MAX_WORDS, TILES_PER_SIDE, AppearanceModel
from hb_detector.bundles.scoring import CUE_NAMES, BoxPriors, Scorer
from hb_detector.bundles.views import View, ViewSet, transform_bundles
from hb_detector.core.arrays import check_array, check_bounds, check_range, check_search_limits
from hb_detector.core.boxes import Array, OrientedBox
from hb_detector.core.settings import DEFAULT_THRESHOLD, SearchLimits
from hb_detector.features.colour import COLOUR_HISTOGRAM_LENGTH
from hb_detector.features.hog import CELL_SIZE, HOG_CHANNELS
from hb_detector.features.phow import PHOW_LENGTH
from hb_detector.features.simd import LANES
from hb_detector.templates.windows import BORDER_CELLS, MARGIN_CELLS, ROTATION_COUNT, Window

# Limits on a loaded class, well above what training produces.
_MAX_VIEWS, _MAX_PARTS, _MAX_PAIRS, _MAX_SIDE_CELLS = 64, 128, 64, 100


@dataclass(frozen=True)
class ErrorCounts:
    """A class's held-out errors at the default threshold."""

    object_count: int
    miss_count: int
    frame_count: int
    false_frame_count: int  # frames with a detection where there is no label


@dataclass(frozen=True)
class ValidationReport:
    """The result of cross-validation on the training examples."""

    example_count: int
    cross_validated_ap: float | None  # None for a single example
    outlier_examples: tuple[str, ...]  # those that score like background, in ascending order
    underrepresented_examples: tuple[str, ...]  # those in small views, or below a negative
    error_counts: ErrorCounts | None = None  # absent with too few images to hold any out

    def format_lines(self) -> list[str]:
        """Return the result, the outliers and the next step."""
        ap, count, errors = self.cross_validated_ap, self.example_count, self.error_counts
        if ap is None:
            reason = 'One example' if count == 1 else 'Too few images'
            lines = [f'{reason}, so cross-validation was not possible.']
        else:
            lines = [f'Cross-validated AP {ap:.2f} on {count} examples.']
        if errors:
            lines.append(
                f'At threshold {DEFAULT_THRESHOLD}: missed {errors.miss_count} of '
                f'{errors.object_count} held-out objects; false positives in '
                f'{errors.false_frame_count} of {errors.frame_count} frames.'
            )
        if self.outlier_examples:
            names = _format_names(self.outlier_examples, 5)
            lines.append(f'Outliers that match no view; check their bounding boxes: {names}.')
        if (missing_count := SCORING.min_class_examples - count) > 0:
            hint = f'label {missing_count} or more frames from other viewpoints'
        elif errors and errors.false_frame_count > SCORING.max_false_fraction * errors.frame_count:
            hint = 'check the false positives: label any real object, and reject the others'
        elif self.underrepresented_examples:
            hint = f'label more frames like {_format_names(self.underrepresented_examples, 2)}'
        else:
            hint = 'evaluate it on another recording, and label the frames where it fails'
        return [*lines, f'Next: {hint}.']


def _format_names(names: Sequence[str], max_count: int) -> str:
    suffix = f' and {len(names) - max_count} more' if len(names) > max_count else ''
    return ', '.join(names[:max_count]) + suffix


class ViewDiagram(NamedTuple):
    """A view's parts, in pixels of the mean image of its examples."""

    view: int
    mean_image: Array
    box: OrientedBox
    parts: list[OrientedBox]
    reference_pair: tuple[int, int]
    example_count: int
    is_mirrored: bool


@dataclass(frozen=True, eq=False)
class BundlesModel:
    """One class (the paper's O): its views, appearance model and scorer."""

    label: str
    category_id: int
    view_set: ViewSet
    appearance: AppearanceModel
    priors: BoxPriors
    scorer: Scorer
    search_limits: SearchLimits
    validation_report: ValidationReport

    def build_diagrams(self) -> list[ViewDiagram]:
        """Return a diagram of each view and of its mirror image."""
        diagrams: list[ViewDiagram] = []
        for view in self.view_set.views:
            window, centre = view.window, view.window.centre * CELL_SIZE
            width, height = window.columns * CELL_SIZE, window.rows * CELL_SIZE
            box = OrientedBox(centre.real, centre.imag, width, height, 0)
            bundles = transform_bundles(view.shape.part_layout, window.size, window.centre)
            pair, count = tuple(view.shape.reference_pairs[0].tolist()), view.example_count
            mean_image = view.mean_image
            if mean_image is None:
                mean_image = np.full((round(2 * centre.imag), round(2 * centre.real), 3), 200, 'u1')
            for sign in (1, -1):
                parts = map_bundles_to_frame(window, bundles, np.multiply(box, (1, 1, sign, 1, 1)))
                index, image = len(diagrams), mean_image[:, ::sign].copy()
                diagrams.append(ViewDiagram(index, image, box, parts, pair, count, sign < 0))
        return diagrams

    def format_summary(self) -> str:
        """Return the view and part counts, and the validation report."""
        counts = [len(view.shape.part_layout) for view in self.view_set.views]
        parts = f'{min(counts)} to {max(counts)}' if min(counts) < max(counts) else counts[0]
        views = f'{2 * len(counts)} views ({len(counts)} learned, and each mirrored)'
        heading = f'{self.label}: {views} of {parts} parts'
        return '\n  '.join([heading, *self.validation_report.format_lines()])


def validate_bundles_model(model: BundlesModel) -> None:
    """Raise ValueError unless detection can run safely. The kernels do not check indices."""
    views, appearance, scorer = model.view_set.views, model.appearance, model.scorer
    priors = model.priors
    check_bounds('min_typical_scale', priors.min_typical_scale, 1e-6, 1e6)
    check_bounds('max_typical_scale', priors.max_typical_scale, 1e-6, 1e6)
    check_bounds('max_typical_rotation', priors.max_typical_rotation, 0, math.pi)
    check_bounds('mirrored_fraction', priors.mirrored_fraction, 1e-6, 1 - 1e-6)
    check_search_limits(model.search_limits)
    check_bounds('threshold', scorer.threshold, -1e9, 1e9)
    check_bounds('scale', scorer.scale, 1e-6, 1e6)
    check_bounds('view count', len(views), 1, _MAX_VIEWS)
    check_range(len({view.template is None for view in views}) == 1, 'the views')
    for view in views:
        _validate_view(view)
    check_array(model.view_set.hog_pca.mean, np.float32, HOG_CHANNELS)
    check_array(model.view_set.hog_pca.projection, np.float32, HOG_CHANNELS, LANES)
    word_count, depth = appearance.vocabulary.centroids.shape
    check_range(word_count % LANES == depth % LANES == 0 and word_count <= MAX_WORDS, 'the words')
    check_array(appearance.vocabulary.centroids, np.float32, word_count, depth)
    check_array(appearance.vocabulary.projection, np.float32, PHOW_LENGTH, depth)
    length = word_count * TILES_PER_SIDE**2
    check_array(appearance.prototypes, np.float16, len(appearance.prototypes), length)
    check_array(appearance.background_mean, np.float32, length)
    check_array(appearance.word_weights, np.float32, length)
    check_array(appearance.colour_weights, np.float32, COLOUR_HISTOGRAM_LENGTH)
    check_array(scorer.weights, np.float64, len(CUE_NAMES))
    check_array(scorer.max_contributions, np.float64, len(CUE_NAMES))
    check_array(scorer.offsets, np.float64, len(views), len(CUE_NAMES))


def _validate_view(view: View) -> None:
    _validate_window(view.window)
    shape, pairs = view.shape, view.shape.reference_pairs
    pair_count, part_count = shape.max_part_scores.shape
    check_bounds('part count', part_count, 2, _MAX_PARTS)
    check_bounds('reference pair count', pair_count, 1, _MAX_PAIRS)
    check_array(shape.part_layout, np.float64, part_count, 6)
    check_array(pairs, np.int64, pair_count, 2)
    check_array(shape.relation_stds, np.float64, pair_count, part_count, 5)
    check_array(shape.max_part_scores, np.float64, pair_count, part_count)
    check_range(pairs.min() >= 0 and pairs.max() < part_count, 'reference_pairs')
    check_range(shape.relation_stds.min() > 0, 'relation_stds')
    check_range(shape.max_part_scores.min() > 0, 'max_part_scores')
    if view.mean_image is not None:
        check_array(view.mean_image, np.uint8, *view.mean_image.shape[:2], 3)
    check_range((view.template is None) == (view.coarse_templates is None), 'the templates')
    if view.template is not None and view.coarse_templates is not None:
        length, side = _validate_window(view.template.window), view.coarse_templates.shape[2]
        check_bounds('coarse template side', side, 1, _MAX_SIDE_CELLS)
        check_array(view.template.weights, np.float32, length)
        check_array(view.template.regression_weights, np.float32, length + 1, 5)
        check_array(view.coarse_templates, np.float32, 2, ROTATION_COUNT, side, side, LANES)


def _validate_window(window: Window) -> int:
    """Check the sides of `window`, and return the length of its feature vector."""
    check_bounds('columns', window.columns, 1, _MAX_SIDE_CELLS)
    check_bounds('rows', window.rows, 1, _MAX_SIDE_CELLS)
    margins = 2 * (MARGIN_CELLS - BORDER_CELLS)
    return (window.columns + margins) * (window.rows + margins) * LANES
