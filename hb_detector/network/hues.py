"""Find the classes that have one colour, and repaint their objects as negatives."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.network.samples import Scene
from hb_detector.network.verifier import CONTEXT, CROP_SIDE, compute_crop_transforms


@dataclass(frozen=True)
class HueParameters:
    """Chroma is a complex number in grey levels, whose angle in radians is the hue."""

    min_chroma: float = 10.0  # of a coloured class, and of its contrast with its surroundings
    min_agreement: float = 0.8  # mean resultant length of the examples' hues
    min_hue_change: float = 0.8  # of a repainted object, from every coloured class
    hue_tolerance: float = 0.9  # around the class's hue, of the pixels that are repainted


PARAMETERS = HueParameters()


def find_class_hues(scenes: Sequence[Scene], class_count: int) -> Array:
    """Return each class's hue, or NaN if its examples have no colour in common."""
    classes, centres, contrasts = [], [], []
    for scene in scenes:
        for index, transform in zip(
            scene.classes, compute_crop_transforms(scene.boxes), strict=True
        ):
            chroma = _compute_chroma(scene.pyramid.warp(transform * 12 / CROP_SIDE, 12, 12))
            classes.append(index)
            centres.append(chroma[4:8, 4:8].mean())
            contrasts.append(centres[-1] - (chroma.sum() - chroma[1:-1, 1:-1].sum()) / 44)
    hues = np.full(class_count, np.nan)
    for index in set(classes) - {-1}:
        centre, contrast = (np.compress(np.equal(classes, index), x) for x in (centres, contrasts))
        direction = (centre / np.maximum(np.abs(centre), 1)).mean()
        # A colour that the surroundings share may be background inside the box.
        strength = np.median((contrast * direction.conjugate()).real)
        is_coloured = min(np.median(np.abs(centre)), strength) >= PARAMETERS.min_chroma
        if is_coloured and abs(direction) >= PARAMETERS.min_agreement:
            hues[index] = cmath.phase(direction)
    return hues


def list_unseen_hues(hues: Array) -> Array:
    """Return the hues that no class has."""
    choices = np.linspace(-math.pi, math.pi, 36, endpoint=False)
    distances = np.abs(np.angle(np.exp(1j * (choices[:, None] - hues))))
    return choices[~(distances < PARAMETERS.min_hue_change).any(1)]


def repaint_crop(crop: Array, hue: float, new_hue: float) -> Array:
    """Shift the hue of the pixels near `hue` in the centre of a verifier's crop."""
    margin = round(CROP_SIDE * (1 - 1.15 / CONTEXT) / 2)
    pixels = cv2.cvtColor(crop, cv2.COLOR_BGR2HSV_FULL)
    inner, chroma = (x[margin:-margin, margin:-margin] for x in (pixels, _compute_chroma(crop)))
    is_painted = np.abs(np.angle(chroma * cmath.rect(1, -hue))) < PARAMETERS.hue_tolerance
    inner[is_painted, 0] += np.uint8(round((new_hue - hue) * 256 / math.tau) % 256)
    return cv2.cvtColor(pixels, cv2.COLOR_HSV2BGR_FULL)


def _compute_chroma(image: Array) -> Array:
    return image @ np.exp(-1j * math.tau / 3 * np.arange(1, 4)) / 2
