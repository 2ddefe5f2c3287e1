"""Train a class's views: their parts and templates."""

import math

import cv2
import numpy as np

from hb_detector.bundles import shape_fitting
from hb_detector.bundles.composition import CompositionSettings, compose_shapes
from hb_detector.bundles.config import PARSING, TRAINING
from hb_detector.bundles.proposals import Candidates
from hb_detector.bundles.shape_fitting import ExampleBundles, ShapeMatches
from hb_detector.bundles.views import View, ViewSet, transform_bundles
from hb_detector.core.boxes import Array
from hb_detector.core.errors import LearnError
from hb_detector.core.progress import ProgressCallback
from hb_detector.core.settings import TrainingSettings
from hb_detector.features.hog import CELL_SIZE
from hb_detector.features.hog_bundles import X, Y, find_bundles
from hb_detector.features.pyramid import Pyramid
from hb_detector.features.training_set import TrainingSet
from hb_detector.templates.statistics import load_background_statistics
from hb_detector.templates.training import train_coarse_templates, train_fine_template
from hb_detector.templates.view_clustering import cluster_views
from hb_detector.templates.windows import MARGIN_CELLS, Window


class ViewTrainer:
    """Clusters the examples of a training set into views, and trains each view."""

    def __init__(
        self,
        training_set: TrainingSet,
        settings: TrainingSettings,
        random: np.random.Generator,
        max_count: int,
    ) -> None:
        self._label, self._settings, self._random = training_set.label, settings, random
        self._frames = [example.frame for example in training_set.examples]
        self._pca = load_background_statistics().hog_pca
        labels = np.array([example.box for example in training_set.examples])
        pyramids = [frame.pyramid for frame in self._frames]
        self._clusters, self._boxes, similarities = cluster_views(pyramids, labels, max_count)
        self._ranking = np.argsort(-similarities, kind='stable')  # the most typical example first

    def train_views(self, progress: ProgressCallback) -> tuple[ViewSet, Candidates]:
        """Return the views, and each example's box, view and held-out template score."""
        count = len(self._boxes)
        examples = Candidates(self._boxes, np.zeros(count, np.intp), np.zeros(count))
        if self._settings.paper:
            views = self._train_paper_views(examples)
        else:
            views = self._train_template_views(examples, progress)
        if not views:
            raise LearnError(
                f'The bounding boxes of {self._label!r} contain too few edges to learn parts. '
                'Check that they lie on the object and include its outline.'
            )
        return ViewSet(tuple(views), self._pca), examples

    def _train_paper_views(self, out: Candidates) -> list[View]:
        """Make a view of each composed model, as the paper does. Assign the examples in `out`."""
        windows = [self._fit_window(np.array([i])) for i in range(len(self._boxes))]
        bundles = [self._extract_bundles(i, window) for i, window in enumerate(windows)]
        models = self._compose_models([bundles[i] for i in self._sample_examples(self._ranking)])
        views, scores = [], []
        for shape in map(shape_fitting.add_reference_pairs, models):
            scores.append(ExampleBundles(bundles).match_shape(shape).scores)
            members = np.flatnonzero(scores[-1] >= TRAINING.min_member_score * scores[-1].max())
            window = self._fit_window(members)
            image = self._compute_mean_image(members, window)
            views.append(View(window, shape, image, len(members), None, None))
        if views:
            out.views[:] = np.argmax(scores, axis=0)
        return views

    def _train_template_views(self, out: Candidates, progress: ProgressCallback) -> list[View]:
        """Make a view of each cluster that has parts. Assign and score its examples in `out`."""
        views, cluster_count = list[View](), int(self._clusters.max()) + 1
        for cluster in range(cluster_count):
            members = self._ranking[self._clusters[self._ranking] == cluster]
            if result := self._train_template_view(members):
                out.views[members], out.scores[members] = len(views), result[1]
                views.append(result[0])
            progress(f'Learning the views of {self._label}', cluster + 1, cluster_count)
        return views

    def _train_template_view(self, members: Array) -> tuple[View, Array] | None:
        window, part_examples = self._fit_window(members), self._sample_examples(members)
        for use_mask in (True, False):  # a wrong foreground mask leaves too few parts
            bundles = [self._extract_bundles(i, window, use_mask) for i in part_examples]
            models = self._compose_models(bundles)
            if models and len(models[0].shape.part_layout) >= 2 * TRAINING.min_part_count:
                break
        if not models:
            return None
        shape = shape_fitting.estimate_shape_distribution(ExampleBundles(bundles), models[0])
        others = self._random.permutation(np.setdiff1d(self._ranking, members))
        indices = np.concatenate([members, others[: TRAINING.other_view_count]])
        weights = np.ones(len(indices), np.float32)
        weights[len(members) :] = TRAINING.other_view_weight
        pyramids = [self._frames[i].pyramid for i in indices]
        arguments = pyramids, self._boxes[indices], weights, window.columns / window.rows
        fine, fine_scores = train_fine_template(*arguments, self._random)
        coarse, coarse_scores = train_coarse_templates(*arguments)
        image = self._compute_mean_image(members, window)
        scores = (fine_scores + coarse_scores)[: len(members)] / 2
        return View(window, shape, image, len(members), fine, coarse), scores

    def _fit_window(self, members: Array) -> Window:
        log_ratios = np.log(np.abs(self._boxes[members, 2]) / self._boxes[members, 3])
        return Window.from_aspect_ratio(math.exp(np.median(log_ratios)), PARSING.object_size)

    def _sample_examples(self, ranking: Array) -> Array:
        """Select part examples evenly from the top of `ranking`. A lower eta widens the range."""
        count = min(self._settings.effective_part_examples, len(ranking))
        end = min(count / self._settings.effective_eta, len(ranking))
        return ranking[(np.arange(count) * end / count).astype(int)]

    def _extract_bundles(self, index: int, window: Window, use_mask: bool = False) -> Array:
        """Return the bundles in an example's box, on an object of size 1 centred on the origin."""
        pyramid, boxes = self._frames[index].pyramid, self._boxes[[index]]
        bundles = find_bundles(window.extract_hog(pyramid, boxes, self._pca.mean)[0])
        offsets = np.abs(bundles[:, [X, Y]] - (window.centre.real, window.centre.imag))
        max_offsets = window.columns / 2 + 0.5, window.rows / 2 + 0.5
        bundles = bundles[(offsets <= max_offsets).all(axis=1)]
        if use_mask:
            bundles = _select_foreground(bundles, self._extract_image(index, window))
        return transform_bundles(bundles, 1 / window.size, -window.centre / window.size)

    def _compose_models(self, bundles: list[Array]) -> list[ShapeMatches]:
        """Compose models. Given too few parts, lower eta, then use only the first example."""
        eta, method = self._settings.effective_eta, self._settings.clustering
        limits = TRAINING.paper_model_limits if self._settings.paper else TRAINING.model_limits
        for factor in TRAINING.eta_factors:
            settings = CompositionSettings(eta * factor, method, *limits)
            models = compose_shapes(ExampleBundles(bundles), settings)
            if models and len(models[0].shape.part_layout) >= TRAINING.min_part_count:
                break
        settings = CompositionSettings(1, method, 1, 1, 0)
        return models or compose_shapes(ExampleBundles(bundles[:1]), settings)

    def _extract_image(self, index: int, window: Window) -> Array:
        """Return an example's window and margin in BGR."""
        frame, planes = self._frames[index], [self._frames[index].pyramid] * 3
        if frame.colour_image is not None:
            planes = [Pyramid.from_image(plane) for plane in cv2.split(frame.colour_image)]
        width, height = window.columns * CELL_SIZE, window.rows * CELL_SIZE
        margins, boxes = 2 * MARGIN_CELLS * CELL_SIZE, self._boxes[[index]]
        padded = width + margins, height + margins
        return np.dstack([p.extract_windows(boxes, (width, height), padded)[0] for p in planes])

    def _compute_mean_image(self, members: Array, window: Window) -> Array:
        return np.mean([self._extract_image(i, window) for i in members], axis=0).astype(np.uint8)


def _select_foreground(bundles: Array, image: Array) -> Array:
    """Return the bundles near colours that are specific to the box, or all if too few are."""
    bin_count, margin = TRAINING.colour_bin_count, MARGIN_CELLS * CELL_SIZE
    bins = (image // (256 // bin_count)) @ bin_count ** np.arange(3)
    inside = np.bincount(bins[margin:-margin, margin:-margin].ravel(), minlength=bin_count**3)
    outside = np.bincount(bins.ravel(), minlength=bin_count**3) - inside
    probabilities = inside / (inside + (outside + 1) * inside.sum() / outside.sum())
    mask = cv2.blur(probabilities[bins], (3, 3)) > TRAINING.min_foreground_probability
    dilated = cv2.dilate(mask.astype(np.uint8), np.ones((CELL_SIZE + 3, CELL_SIZE + 3), np.uint8))
    x, y = (bundles[:, [X, Y]] * CELL_SIZE).astype(np.intp).T
    selected = bundles[dilated[y, x] > 0]
    return selected if len(selected) >= TRAINING.min_foreground_fraction * len(bundles) else bundles
