"""Sample a colour image at any scale and rotation. Boxes here are (cx, cy, w, h)."""

import math

import cv2
import numpy as np

from hb_detector.core.arrays import convert_to_bgr
from hb_detector.core.boxes import Array, compute_iou

BORDER_COLOUR = (104, 116, 124)  # BGR; the backbone's input is 0 there


class ColourPyramid:
    """A uint8 image as BGR, and its halvings, which are computed on first use."""

    def __init__(self, image: Array) -> None:
        self.height, self.width = image.shape[:2]
        self._levels = [convert_to_bgr(image)]

    def get_level(self, index: int) -> Array:
        """Return the image with its coordinates divided by 2 ** `index`."""
        while len(self._levels) <= index:
            last = self._levels[-1]
            height, width = (max(side // 2, 1) for side in last.shape[:2])
            even = last[: 2 * height, : 2 * width]
            self._levels.append(cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA))
        return self._levels[index]

    def warp(self, transform: Array, width: int, height: int, is_reflected: bool = False) -> Array:
        """Apply a (2, 3) affine map. Outside the image is its reflection, or else BORDER_COLOUR."""
        (a, b, x), (c, d, y) = transform.tolist()
        index = max(math.floor(0.4 - math.log2(abs(a * d - b * c)) / 2), 0)
        a, b, c, d = (value * 2**index for value in (a, b, c, d))
        # OpenCV puts pixel centres at integers.
        matrix = np.array([[a, b, x + (a + b - 1) / 2], [c, d, y + (c + d - 1) / 2]])
        source = self.get_level(index)
        mode = cv2.BORDER_REFLECT if is_reflected else cv2.BORDER_CONSTANT
        return cv2.warpAffine(
            source, matrix, (width, height), borderMode=mode, borderValue=BORDER_COLOUR
        )


def create_transforms(matrices: Array, sources: Array, targets: Array | float) -> Array:
    """Return the (..., 2, 3) maps with linear parts `matrices` that take `sources` to `targets`."""
    offsets = targets - (matrices @ sources[..., None])[..., 0]
    return np.concatenate([matrices, offsets[..., None]], -1)


def transform_boxes(boxes: Array, transforms: Array) -> Array:
    """Return the upright boxes around the transformed ellipses that are inscribed in `boxes`."""
    matrices = transforms[..., :2]
    centres = (matrices @ boxes[..., :2, None])[..., 0] + transforms[..., 2]
    return np.concatenate([centres, np.sqrt(matrices**2 @ boxes[..., 2:, None] ** 2)[..., 0]], -1)


def centre_boxes(boxes: Array) -> Array:
    """Convert (x, y, w, h) from the top left corner to (cx, cy, w, h)."""
    return np.concatenate([boxes[..., :2] + boxes[..., 2:] / 2, boxes[..., 2:]], -1)


def uncentre_boxes(boxes: Array) -> Array:
    """Undo `centre_boxes`."""
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., 2:]], -1)


def compute_centred_iou(first: Array, second: Array) -> Array:
    """Return the (n, m) IoU of n and m boxes."""
    return compute_iou(uncentre_boxes(first), uncentre_boxes(second))


def clip_boxes(boxes: Array, width: int, height: int) -> tuple[Array, Array]:
    """Return the parts of `boxes` inside an image, and the fractions of their areas there."""
    starts = np.maximum(boxes[:, :2] - boxes[:, 2:] / 2, 0)
    sides = np.maximum(np.minimum(boxes[:, :2] + boxes[:, 2:] / 2, (width, height)) - starts, 0)
    return np.hstack([starts + sides / 2, sides]), sides.prod(1) / boxes[:, 2:].prod(1)
