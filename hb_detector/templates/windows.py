"""Object windows at a normalised size, their HOG features, and oriented box arithmetic.

Boxes are oriented, (cx, cy, w, h, angle) in pixels and radians, unless they are called upright.
A negative w marks a mirrored object. An object's size is the square root of its box's area.
A box delta is in the box's own frame: x and y in box sides, log w, log h, and angle.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hb_detector.core.boxes import Array, compute_upright_size
from hb_detector.features.jit import inline_kernel, kernel
from hb_detector.features.pyramid import Pyramid, compute_box_axes
from hb_detector.features.simd import matmul

# Saved models depend on these.
BORDER_CELLS = 1  # HOG cells dropped on each side, because their pixel support is incomplete
MARGIN_CELLS = 1 + BORDER_CELLS  # context on each side of a window
COARSE_TEMPLATE_SIZE = 8  # object size, in cells
ROTATION_COUNT = 18  # coarse templates in a full circle
ROTATION_STEP = 2 * math.pi / ROTATION_COUNT
ROTATIONS = np.arange(ROTATION_COUNT) * ROTATION_STEP

_compute_upright_size = inline_kernel(compute_upright_size)


@dataclass(frozen=True, eq=False)
class HogPca:
    """The projection of HOG cells to the 16 channels that templates operate on."""

    mean: Array  # (32,)
    projection: Array  # (32, 16)

    @cached_property
    def centred_projection(self) -> Array:
        """The projection, with the mean subtracted through HOG's constant last channel."""
        return np.vstack([self.projection[:-1], -self.mean[:-1] @ self.projection[:-1]])

    @cached_property
    def cache_key(self) -> bytes:
        """Equal for equal projections."""
        return self.centred_projection.tobytes()

    def project(self, cells: Array) -> Array:
        """Reduce (n, h, w, 32) HOG to (n, h - 2, w - 2, 16), with zero mean on background."""
        inner = slice(BORDER_CELLS, -BORDER_CELLS)
        return matmul(cells, self.centred_projection)[:, inner, inner]


@dataclass(frozen=True)
class Window:
    """The grid of HOG cells that a box is warped to, excluding the margin."""

    columns: int
    rows: int

    @classmethod
    def from_aspect_ratio(cls, aspect_ratio: float, size: float) -> 'Window':
        """Return the grid for an object with width / height `aspect_ratio` and `size` cells."""
        root = math.sqrt(aspect_ratio)
        return cls(max(round(size * root), 2), max(round(size / root), 2))

    @property
    def size(self) -> float:
        """The object size, in cells."""
        return math.sqrt(self.columns * self.rows)

    @property
    def centre(self) -> complex:
        """The object centre, in cells from the corner of the margin."""
        return complex(self.columns / 2 + MARGIN_CELLS, self.rows / 2 + MARGIN_CELLS)

    def extract_hog(self, pyramid: Pyramid, boxes: Array, fill_value: Array) -> Array:
        """Return the (n, h, w, 32) HOG of (n, 5) boxes, with `fill_value` outside the image."""
        padded = (self.columns + 2 * MARGIN_CELLS, self.rows + 2 * MARGIN_CELLS)
        return pyramid.extract_hog_windows(boxes, (self.columns, self.rows), padded, fill_value)


@kernel
def compute_upright_boxes(boxes: Array) -> Array:
    """Return the (n, 4) upright boxes around the objects in (n, 5) boxes."""
    out = np.empty((len(boxes), 4))
    for i in range(len(boxes)):
        w, h = _compute_upright_size(abs(boxes[i, 2]), boxes[i, 3], boxes[i, 4])
        out[i, 0], out[i, 1], out[i, 2], out[i, 3] = boxes[i, 0] - w / 2, boxes[i, 1] - h / 2, w, h
    return out


@kernel
def apply_box_deltas(boxes: Array, deltas: Array) -> Array:
    """Return (n, 5) boxes transformed by (n, 5) box deltas."""
    out = np.empty((len(boxes), 5))
    for i in range(len(boxes)):
        centre, x_axis, y_axis = compute_box_axes(boxes, i, 1, 1)
        centre += x_axis * deltas[i, 0] + y_axis * deltas[i, 1]
        out[i, 0], out[i, 1] = centre.real, centre.imag
        out[i, 2] = boxes[i, 2] * np.exp(deltas[i, 2])
        out[i, 3] = boxes[i, 3] * np.exp(deltas[i, 3])
        out[i, 4] = boxes[i, 4] + np.sign(boxes[i, 2]) * deltas[i, 4]
    return out


def compute_box_deltas(boxes: Array, targets: Array) -> Array:
    """Return the (n, 5) deltas from `boxes` to `targets`, which are (n, 5) or one box."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    x, y, _, _, angles = (targets - boxes).T
    shifts = np.column_stack([cos * x - sin * y, sin * x + cos * y]) / boxes[:, 2:4]
    log_scales = np.log(targets[..., 2:4] / boxes[:, 2:4])
    return np.column_stack([shifts, log_scales, np.sign(boxes[:, 2]) * angles])
