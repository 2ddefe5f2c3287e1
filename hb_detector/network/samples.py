"""Labelled scenes, and the random changes of geometry and light that training applies to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from hb_detector.core.boxes import Array, compute_intersections
from hb_detector.network.images import ColourPyramid, uncentre_boxes


@dataclass(frozen=True)
class AugmentationParameters:
    """Distributions of the random changes."""

    mirror_probability: float = 0.4
    reflection_probability: float = 0.4  # beyond the image, so that its border is no evidence
    rotation_std: float = 0.1  # in radians
    any_rotation_probability: float = 0.15  # for a class whose examples are upright
    unchanged_probability: float = 0.12  # of the colours
    grey_probability: float = 0.06
    blur_probability: float = 0.25
    log_saturation_std: float = 0.3
    log_contrast_std: float = 0.3
    log_gain_std: float = 0.25
    log_cast_std: float = 0.08  # of each channel's gain
    offset_std: float = 6.0  # of each channel, in grey levels
    gamma_probability: float = 0.6
    log_gamma_std: float = 0.45
    haze_probability: float = 0.15


AUGMENTATION = AugmentationParameters()


class Scene(NamedTuple):
    """A training image with all of its labels."""

    pyramid: ColourPyramid
    boxes: Array  # (n, 4) as (cx, cy, w, h)
    classes: Array  # (n,) indices; -1 marks a box to ignore
    fold: int  # the ensemble member that does not train on it; -1 for none
    scale: float = 1.0  # of the image, relative to its source
    hard_negatives: Array = np.empty((0, 4))  # detections that a user rejected

    def find_ignored(self, boxes: Array) -> Array:
        """Return which of `boxes` lie mostly inside an ignored box."""
        ignored = uncentre_boxes(self.boxes[self.classes < 0])
        areas = compute_intersections(uncentre_boxes(boxes), ignored).max(axis=1, initial=0)
        return areas > boxes[:, 2:].prod(1) / 2


class ObjectSampler:
    """Draws labelled objects, those of rare classes more often."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        pairs = [(i, j) for i, s in enumerate(scenes) for j in np.flatnonzero(s.classes >= 0)]
        self.scene_indices = np.array([i for i, _ in pairs])
        self.boxes = np.array([scenes[i].boxes[j] for i, j in pairs])
        self.classes = np.array([scenes[i].classes[j] for i, j in pairs])
        weights = np.bincount(self.classes)[self.classes] ** -0.5
        self._probabilities = weights / weights.sum()

    def draw(self, count: int, random: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return the scene indices, boxes and classes of `count` objects."""
        indices = random.choice(len(self.boxes), count, p=self._probabilities)
        return self.scene_indices[indices], self.boxes[indices], self.classes[indices]


def draw_rotations(is_rotated: Array, random: np.random.Generator) -> Array:
    """Return (n, 2, 2) rotations and reflections. `is_rotated` objects occur at any angle."""
    count = len(is_rotated)
    is_free = is_rotated | (random.random(count) < AUGMENTATION.any_rotation_probability)
    # Boxes stay exact under quarter turns, so those are the more frequent.
    stds = np.where(is_free & (random.random(count) < 0.3), 0.4, AUGMENTATION.rotation_std)
    angles = random.normal(0, stds) + is_free * random.integers(4, size=count) * math.pi / 2
    signs = np.where(random.random(count) < AUGMENTATION.mirror_probability, -1, 1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos * signs, -sin, sin * signs, cos], 1).reshape(count, 2, 2)


def draw_colour_changes(count: int, random: np.random.Generator) -> Array:
    """Return a row for `change_colours` for each of `count` images."""
    settings = AUGMENTATION
    is_changed = random.random((count, 1, 1)) >= settings.unchanged_probability

    def draw_factor(std: float, size: int = 1) -> Array:
        return np.exp(random.normal(0, std, (count, size, 1)) * is_changed)

    is_grey = random.random((count, 1, 1)) < settings.grey_probability
    saturation, contrast = (
        draw_factor(settings.log_saturation_std),
        draw_factor(settings.log_contrast_std),
    )
    gain = draw_factor(settings.log_gain_std) * draw_factor(settings.log_cast_std, 3)
    luma = np.tile([0.114, 0.587, 0.299], (3, 1))
    matrices = gain * contrast * (saturation * np.eye(3) + (1 - saturation) * luma)
    # The mean colour keeps its saturation in half of the images, like a tinted medium.
    keeps_mean = random.random((count, 1, 1)) < 0.5
    mean_matrices = np.where(
        keeps_mean, gain * np.eye(3) - matrices, gain * (1 - contrast) * np.eye(3)
    )
    offsets = random.normal(0, settings.offset_std, (count, 3, 1)) * is_changed
    haze = (
        random.uniform(0, 0.5, (count, 1, 1))
        * (random.random((count, 1, 1)) < settings.haze_probability)
        * is_changed
    )
    changes = np.concatenate([matrices, offsets, mean_matrices], 2) * (1 - haze)
    changes[:, :, 3:4] += haze * random.uniform(40, 215, (count, 3, 1))
    changes = np.where(is_grey, luma @ changes, changes)
    blur = random.uniform(0.5, 1.5, (count, 1, 1)) * is_changed
    blur *= random.random((count, 1, 1)) < settings.blur_probability
    gamma = draw_factor(settings.log_gamma_std)
    gamma[random.random(count) >= settings.gamma_probability] = 1
    return np.concatenate([changes, np.repeat(blur, 3, 1), np.repeat(gamma, 3, 1)], 2)


def change_colours(image: Array, change: Array) -> Array:
    """Apply a (3, 9) row: a matrix on pixels, an offset, a matrix on the mean, blur std, gamma."""
    if (gamma := change[0, 8]) != 1:
        image = cv2.LUT(image, np.rint(255 * np.linspace(0, 1, 256) ** gamma).astype(np.uint8))
    if blur_std := change[0, 7]:
        image = cv2.GaussianBlur(image, (5, 5), blur_std)
    matrix = change[:, :4].copy()
    matrix[:, 3] += change[:, 4:7] @ cv2.mean(image)[:3]
    return cv2.transform(image, matrix)
