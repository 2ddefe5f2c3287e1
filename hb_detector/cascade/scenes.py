"""Keep a bounded sample of whole labelled images, for training the network."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from hb_detector.core.annotations import LabelledImage
from hb_detector.core.arrays import validate_image
from hb_detector.core.boxes import Array, compute_box_sizes
from hb_detector.features.training_set import MIN_BOX_SIDE, Reservoir
from hb_detector.network import images
from hb_detector.network.samples import Scene


@dataclass(frozen=True)
class SceneParameters:
    """Limits on what is kept. A size is the square root of an area, in pixels."""

    scene_count: int = 150  # per class; also of images without objects, and with hard negatives
    size_range: tuple[int, int] = (720, 1440)  # to which a large image is reduced
    min_object_size: int = 64  # that the reduction preserves, within that range
    min_visible_fraction: float = 0.4  # of a box that is inside its image, or it is ignored


PARAMETERS = SceneParameters()


class SceneCollector:
    """Samples the images that pass through `observe`."""

    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._samples: dict[str | None, Reservoir[tuple[int, Scene, list[str]]]]
        self._samples = defaultdict(lambda: Reservoir(PARAMETERS.scene_count, random))

    def observe(self, examples: Iterable[LabelledImage]) -> Iterator[LabelledImage]:
        """Yield `examples` unchanged."""
        for index, example in enumerate(examples):
            scene, names = _create_scene(example)
            keys: list[str | None] = [*sorted(set(filter(None, names)))] or ['']
            for name in keys + [None] * bool(example.hard_negatives):
                self._samples[name].add_item((index, scene, names))
            yield example

    def list_scenes(self, labels: Sequence[str], fold_count: int) -> list[Scene]:
        """Return the scenes, with classes numbered as in `labels`.

        A fold is a contiguous run, because neighbouring frames of a recording are alike.
        """
        items = {item[0]: item for sample in self._samples.values() for item in sample.items}
        class_indices = {label: index for index, label in enumerate(labels)}
        scenes = [
            scene._replace(classes=np.array([class_indices.get(name, -1) for name in names], int))
            for _, scene, names in map(items.__getitem__, sorted(items))
        ]
        has_class = np.array([np.isin(range(len(labels)), scene.classes) for scene in scenes])
        ranks = np.cumsum(has_class.any(1))
        folds = np.maximum(ranks - 1, 0) * fold_count // ranks[-1]
        for column in has_class.T:  # every member must see every class
            if len(class_folds := np.unique(folds[column])) == 1:
                folds[folds == class_folds[0]] = -1
        return [s._replace(fold=fold) for s, fold in zip(scenes, folds.tolist(), strict=True)]


def _create_scene(example: LabelledImage) -> tuple[Scene, list[str]]:
    """Return the reduced image, and its boxes' class names, with '' for those to ignore."""
    image = validate_image(example.image)
    labels = [x for x in example.labels if math.isfinite(sum(x.box)) and min(x.box[2:]) > 0]
    height, width = image.shape[:2]
    boxes: Array = images.centre_boxes(
        np.reshape([label.box for label in labels], (-1, 4)).astype(float)
    )
    boxes, visible = images.clip_boxes(boxes, width, height)
    is_usable = (visible >= PARAMETERS.min_visible_fraction) & (boxes[:, 2:].min(1) >= MIN_BOX_SIDE)
    names = [
        label.name if usable and not label.ignore else ''
        for label, usable, fraction in zip(labels, is_usable, visible, strict=True)
        if fraction > 0
    ]
    needed = PARAMETERS.min_object_size / compute_box_sizes(boxes[is_usable]).min(initial=1e9)
    scale = min(
        float(np.clip(needed, *np.divide(PARAMETERS.size_range, math.sqrt(width * height)))), 1
    )
    sides = max(round(width * scale), 1), max(round(height * scale), 1)
    pyramid = images.ColourPyramid(cv2.resize(image, sides, interpolation=cv2.INTER_AREA))
    rejected = images.centre_boxes(np.reshape(example.hard_negatives, (-1, 4))) * scale
    return Scene(pyramid, boxes[visible > 0] * scale, np.empty(0, int), -1, scale, rejected), names
