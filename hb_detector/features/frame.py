"""A frame's image pyramid, and the HOG levels that all classes share."""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import cv2

from hb_detector.core.arrays import validate_image
from hb_detector.core.boxes import Array
from hb_detector.features.hog import CELL_SIZE, compute_hog
from hb_detector.features.jit import kernel
from hb_detector.features.pyramid import Pyramid, resize_pyramid
from hb_detector.features.thread_pool import SINGLE_THREAD, ThreadPool

Result = TypeVar('Result')


@dataclass(frozen=True)
class PyramidParameters:
    """Tuning constants of the HOG pyramid."""

    levels_per_octave: int = 3
    base_size: int = 10  # smallest object size of level 0, in pixels
    max_relative_size: float = 1.05  # largest object size, as a fraction of the frame size
    min_level_overlap: float = 0.25  # with the size range, below which the first level is skipped


PYRAMID = PyramidParameters()


class FrameFeatures:
    """The features of a uint8 BGR, BGRA or grey image. `colour_image` is None if it is grey."""

    def __init__(self, image: Array, thread_pool: ThreadPool = SINGLE_THREAD) -> None:
        image = validate_image(image).view()
        image.flags.writeable = False
        self.height, self.width = image.shape[:2]
        self.pyramid = Pyramid.from_image(image)
        self.colour_image = image if image.ndim == 3 and _has_colour(image) else None
        self.thread_pool = thread_pool
        self._cache: dict[Hashable, Any] = {}
        self._cache_lock = threading.RLock()

    def get_cached(self, compute: Callable[..., Result], *arguments: Hashable) -> Result:
        """Return `compute(self, *arguments)`, memoised for all classes."""
        key = compute, arguments
        with self._cache_lock:
            if key not in self._cache:
                self._cache[key] = compute(self, *arguments)
        return self._cache[key]


@kernel
def _has_colour(image: Array) -> bool:
    for y in range(0, image.shape[0], 7):
        for x in range(0, image.shape[1], 7):
            if not image[y, x, 0] == image[y, x, 1] == image[y, x, 2]:
                return True
    return False


def get_level_indices(frame: FrameFeatures, min_size: float, max_size: float) -> range:
    """Return the levels that cover these object sizes in pixels, limited to the frame size."""
    max_size = min(max_size, PYRAMID.max_relative_size * math.sqrt(frame.width * frame.height))
    octaves = (math.log2(size / PYRAMID.base_size) for size in (min_size, max_size))
    low, high = (PYRAMID.levels_per_octave * octave for octave in octaves)
    return range(math.floor(low + PYRAMID.min_level_overlap), math.floor(high) + 1)


class PyramidLevel:
    """The level of a frame that is searched for objects of about `object_size` pixels."""

    def __init__(self, frame: FrameFeatures, index: int) -> None:
        self.index = index
        self.object_size = PYRAMID.base_size * 2 ** ((index + 0.5) / PYRAMID.levels_per_octave)
        self.pyramid = frame.pyramid
        self.cache: dict[Hashable, Any] = {}  # feature maps that classes share


@kernel
def compute_level_hog(pyramid: Pyramid, cell_size: float) -> Array:
    """Return (rows, columns, 32) HOG cells of `cell_size` frame pixels, padded by one cell."""
    return compute_hog(resize_pyramid(pyramid, CELL_SIZE / cell_size, CELL_SIZE))[0]


def resize_frame(frame: FrameFeatures, scale: float) -> Array:
    """Return the grey image, resized by the factor `scale`."""
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    scale = max(scale, 1 / min(frame.width, frame.height))
    return cv2.resize(frame.pyramid.image, None, fx=scale, fy=scale, interpolation=interpolation)
