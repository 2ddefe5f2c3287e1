"""Bounding boxes in pixels. x points right, y points down, and the first pixel spans 0 to 1."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

# An object's outline is modelled as the superellipse |x|^3 + |y|^3 <= 1. Its extent in any
# direction is the p-norm with this conjugate exponent.
OUTLINE_NORM = 3 / 2


class Box(NamedTuple):
    """An axis-aligned box: top left corner, width and height."""

    x: float
    y: float
    w: float
    h: float


class OrientedBox(NamedTuple):
    """A box of size `w` x `h`, rotated about its centre by `angle` radians counter-clockwise."""

    cx: float
    cy: float
    w: float
    h: float
    angle: float

    def corners(self) -> Array:
        """Return the (4, 2) corners, clockwise from the box's own top left."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (self.w / 2, self.h / 2)
        return offsets @ np.array([[cos, -sin], [sin, cos]]) + (self.cx, self.cy)

    def upright(self) -> Box:
        """Return the axis-aligned bounding box of an object that fills this box."""
        w, h = map(float, compute_upright_size(self.w, self.h, self.angle))
        return Box(self.cx - w / 2, self.cy - h / 2, w, h)


def compute_upright_size(w: Any, h: Any, angle: Any) -> tuple[Any, Any]:
    """Return the axis-aligned width and height of a rotated object. Also compiled by numba."""
    cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    # x * sqrt(x) is a fast x ** OUTLINE_NORM.
    w, h, cos, sin = w * np.sqrt(w), h * np.sqrt(h), cos * np.sqrt(cos), sin * np.sqrt(sin)
    return (w * cos + h * sin) ** (1 / OUTLINE_NORM), (h * cos + w * sin) ** (1 / OUTLINE_NORM)


def wrap_angles(angles: Any) -> Any:
    """Wrap angles in radians to [-pi, pi)."""
    return angles - 2 * math.pi * np.floor((angles + math.pi) / (2 * math.pi))


def compute_intersections(first: ArrayLike, second: ArrayLike) -> Array:
    """Return the (n, m) intersection areas of n and m axis-aligned boxes."""
    a = np.asarray(first, float).reshape(-1, 1, 4)
    b = np.asarray(second, float).reshape(1, -1, 4)
    sides = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    sides -= np.maximum(a[..., :2], b[..., :2])
    return np.maximum(sides, 0).prod(axis=2)


def compute_areas(boxes: ArrayLike) -> Array:
    """Return the (n,) areas of axis-aligned boxes."""
    return np.asarray(boxes, float).reshape(-1, 4)[:, 2:].prod(axis=1)


def compute_box_sizes(boxes: Array) -> Array:
    """Return the square roots of the areas of axis-aligned or oriented boxes."""
    return np.sqrt(np.abs(boxes[..., 2] * boxes[..., 3]))


def compute_iou(first: ArrayLike, second: ArrayLike) -> Array:
    """Return the (n, m) intersections over union of n and m axis-aligned boxes."""
    intersections = compute_intersections(first, second)
    unions = compute_areas(first)[:, None] + compute_areas(second) - intersections
    return intersections / np.maximum(unions, 1e-12)


def to_oriented_box(box: Box) -> OrientedBox:
    """Convert an axis-aligned box to an oriented box with angle 0."""
    return OrientedBox(box.x + box.w / 2, box.y + box.h / 2, box.w, box.h, 0.0)


def clip_box(box: Sequence[float], width: float, height: float) -> Box:
    """Clip (x, y, w, h) to an image of this size. A box outside it gets a side of 0 or less."""
    x, y = max(box[0], 0.0), max(box[1], 0.0)
    return Box(x, y, min(box[0] + box[2], width) - x, min(box[1] + box[3], height) - y)
