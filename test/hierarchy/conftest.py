"""Synthetic posters in synthetic clutter."""

import math

import cv2
import numpy as np
import pytest

import hb_detector
from hb_detector import Box, Label, LabelledImage
from hb_detector.augmentation.negatives import render_clutter


class Poster:
    """A flat object whose texture is seeded by its name."""

    def __init__(self, name):
        rng = np.random.default_rng(list(name.encode()))
        self.name, self.texture = name, np.full((150, 200, 3), 235, np.uint8)
        for _ in range(45):
            corners = rng.uniform((0, 0), (200, 150)) + rng.normal(0, 14, (3, 2))
            cv2.fillPoly(self.texture, [corners.astype(np.int32)], rng.uniform(0, 230, 3).tolist())

    def draw_onto(self, image, x, y, size, degrees=0.0):
        """Draw it rotated counter-clockwise by `degrees`, and return its unrotated box."""
        scale = size / math.sqrt(200 * 150)
        matrix = cv2.getRotationMatrix2D((99.5, 74.5), degrees, scale)
        matrix[:, 2] += x - 100, y - 75
        texture = cv2.GaussianBlur(self.texture, (0, 0), 0.5 / scale)
        cv2.warpAffine(
            texture, matrix, image.shape[1::-1], image, borderMode=cv2.BORDER_TRANSPARENT
        )
        return Box(x - 100 * scale, y - 75 * scale, 200 * scale, 150 * scale)

    def render_example(self, seed, size=None, degrees=None):
        rng = np.random.default_rng([seed, *self.name.encode()])
        image, size = render_clutter(rng), size or rng.uniform(110, 150)
        degrees = rng.normal(0, 3) if degrees is None else degrees
        box = self.draw_onto(image, *rng.uniform(150, 250, 2), size, degrees)
        return LabelledImage(image, (Label(box, self.name),))


@pytest.fixture(scope='session')
def poster():
    return Poster('poster')


@pytest.fixture(scope='session')
def other_poster():
    return Poster('rival')


@pytest.fixture(scope='session')
def hierarchy_model(poster):
    return hb_detector.learn(map(poster.render_example, range(8)), method='hierarchy', parts=3)
