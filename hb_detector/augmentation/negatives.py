"""Synthetic negatives: random overlapping shapes, for training sets without background."""

import cv2
import numpy as np

from hb_detector.core.boxes import Array

_SIDE = 400  # of the image, in pixels


def render_clutter(random: np.random.Generator) -> Array:
    """Return a BGR image of ellipses and rectangles with power-law sizes (a dead leaves model)."""
    image = np.full((_SIDE, _SIDE, 3), random.integers(60, 256), np.uint8)
    shape_count = int(np.exp(random.uniform(np.log(15), np.log(400))))
    for size in 0.6 * _SIDE / np.sqrt(np.arange(1, shape_count + 1)):
        stretch = np.exp(random.normal(0, 0.7))
        angle = random.normal(0, 3) if random.random() < 0.6 else random.uniform(0, 180)
        box = (tuple(random.uniform(0, _SIDE, 2)), (size * stretch, size / stretch), angle)
        colour = (random.uniform(0, 255) * np.exp(random.normal(0, 0.25, 3))).tolist()
        if random.random() < 0.6:
            cv2.ellipse(image, box, colour, cv2.FILLED, cv2.LINE_AA)
        else:
            cv2.fillConvexPoly(image, cv2.boxPoints(box).astype(np.int32), colour, cv2.LINE_AA)
    return np.clip(image + random.normal(0, 2, (_SIDE, _SIDE, 1)), 0, 255).astype(np.uint8)
