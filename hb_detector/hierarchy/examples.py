"""Extract the features of training examples against the background model, and rank them."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from hb_detector.core.boxes import Array, to_oriented_box
from hb_detector.features.frame import FrameFeatures, resize_frame
from hb_detector.features.training_set import TrainingExample
from hb_detector.hierarchy.tree import BackgroundModel, LocalFeatures

BACKGROUND_MODEL_PATH = Path(__file__).with_name('generic.npz')


@dataclass(frozen=True)
class ExampleConfig:
    """Tuning constants of example preparation and ranking. Sizes are square roots of areas."""

    box_size: int = 112  # model pixels, which are those of the finest features
    image_size: int = 200  # likewise, of an image with no box
    margin: float = 0.2  # fraction of the box's size; features this far outside it are kept
    word_count: int = 500  # length of a signature S
    informative_count: int = 30  # words that the ranking counts
    sample_count: int = 10_000  # descriptors that k-means is fitted to
    inverse_regularisation: float = 0.1  # C, of the supervised ranking's logistic regression


EXAMPLES = ExampleConfig()


class ExampleFeatures(NamedTuple):
    """An example at the standard size. Feature positions are relative to its box's centre."""

    source: TrainingExample
    image: Array  # grey
    box: Array  # (cx, cy, w, h) in `image`
    features: LocalFeatures
    is_inside: Array  # (F,) mask of the features in the box

    @property
    def size(self) -> float:
        """The square root of the box's area."""
        return math.sqrt(self.box[2:].prod())


def describe_example(example: TrainingExample, warp: Array | None = None) -> ExampleFeatures:
    """Extract an example's features, after applying the (2, 2) `warp` about its centre."""
    size = EXAMPLES.image_size if example.is_loose else EXAMPLES.box_size
    scale = size / math.sqrt(example.box.w * example.box.h)
    image = resize_frame(example.frame, scale)
    box = scale * np.array(to_oriented_box(example.box)[:4])
    if warp is not None:
        matrix = np.column_stack([warp, (box[:2] - 0.5) - warp @ (box[:2] - 0.5)])
        image = cv2.warpAffine(image, matrix, image.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
    features = load_background_model().extract_features(FrameFeatures(image))
    features = features._replace(positions=features.positions - np.append(box[:2], 0))
    distances = (np.abs(features.positions[:, :2]) - box[2:] / 2).max(axis=1)
    is_near = distances < EXAMPLES.margin * size
    is_inside = distances[is_near] < 0
    return ExampleFeatures(example, image, box, features.select_rows(is_near), is_inside)


def compute_mean_image(examples: list[ExampleFeatures], positions: Array, box: Array) -> Array:
    """Average the images around `box`, which is relative to the (n, 3) object `positions`."""
    size = np.ceil(box[2:] + 2 * EXAMPLES.margin * math.sqrt(box[2:].prod())).astype(int)
    total, flags = np.zeros(size[::-1]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for example, position in zip(examples, positions, strict=True):
        scale = math.exp(position[2])
        corner = example.box[:2] + position[:2] + scale * (box[:2] - size / 2 + 0.5) - 0.5
        matrix = np.column_stack([scale * np.eye(2), corner])
        total += cv2.warpAffine(
            example.image, matrix, total.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
    return np.rint(total / len(examples)).astype(np.uint8)


@functools.cache
def load_background_model() -> BackgroundModel:
    """Return the installed background model, which scripts/make_background.py fits."""
    with np.load(BACKGROUND_MODEL_PATH) as arrays:
        return BackgroundModel(**arrays)


def rank_examples(
    positives: Sequence[Array], negatives: Sequence[Array], rng: np.random.Generator
) -> Array:
    """Return the indices of `positives`, best first, by the slides' "Ranking the Training Images".

    Each image is an (F, D) array of descriptors. With `negatives`, word selection is supervised.
    """
    descriptors = np.concatenate(positives)
    sample = descriptors[rng.permutation(len(descriptors))[: EXAMPLES.sample_count]]
    # Equal initial centres would split equal descriptors by rounding error alone.
    words = sample[np.sort(np.unique(sample, axis=0, return_index=True)[1])[: EXAMPLES.word_count]]
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', ConvergenceWarning)  # duplicates may leave words unused
        kmeans = KMeans(len(words), init=words, n_init=1, max_iter=8).fit(sample)
    assignments = map(kmeans.predict, [*positives, *negatives])
    signatures = np.array([np.bincount(indices, minlength=len(words)) for indices in assignments])
    is_positive = np.arange(len(signatures)) < len(positives)
    if negatives:
        # Equivalent to the parameter C, which scikit-learn 1.10 deprecates for one that 1.3 lacks.
        weights = np.full(len(signatures), EXAMPLES.inverse_regularisation)
        regression = LogisticRegression(class_weight='balanced', max_iter=1000)
        word_scores = regression.fit(signatures > 0, is_positive, weights).coef_[0]
    else:
        word_scores = (signatures == 1).sum(axis=0)
    informative = np.argsort(-word_scores, kind='stable')[: EXAMPLES.informative_count]
    return np.argsort(-(signatures[is_positive][:, informative] > 0).sum(axis=1), kind='stable')
