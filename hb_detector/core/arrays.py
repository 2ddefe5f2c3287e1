"""Validation and conversion of image and model arrays."""

from typing import Any

import cv2
import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.core.errors import SettingError

MAX_IMAGE_PIXELS = 100_000_000
MAX_IMAGE_SIDE = 32_000


def validate_image(image: Array) -> Array:
    """Return a contiguous (h, w) or (h, w, 3) uint8 image, or raise SettingError."""
    if not isinstance(image, np.ndarray):
        raise SettingError(f'The image is a {type(image).__name__}. Give a numpy array of uint8.')
    channel_count = image.shape[2] if image.ndim == 3 else 1
    if image.dtype != np.uint8 or image.ndim not in (2, 3) or channel_count not in (1, 3, 4):
        raise SettingError(
            f'The image is {image.dtype} with shape {image.shape}. '
            'Give uint8 with shape (height, width) for grey or (height, width, 3) for BGR.'
        )
    height, width = image.shape[:2]
    if not 0 < height * width <= MAX_IMAGE_PIXELS or max(height, width) > MAX_IMAGE_SIDE:
        raise SettingError(
            f'The image is {width}x{height}. Give one of 1 to {MAX_IMAGE_PIXELS:,} pixels, '
            f'with no side above {MAX_IMAGE_SIDE:,}.'
        )
    if image.ndim == 3:
        image = image[..., 0] if channel_count == 1 else image[..., :3]
    return np.ascontiguousarray(image)


def convert_to_bgr(image: Array) -> Array:
    """Convert a BGR or grey image to BGR."""
    return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image


def check_array(array: Array, dtype: type, *shape: int) -> None:
    """Raise ValueError unless `array` is non-empty and has this `dtype` and `shape`."""
    if array.dtype != dtype or array.shape != shape or not array.size:
        raise ValueError(
            f'array is {array.dtype} {array.shape}; expected {np.dtype(dtype)} {shape}'
        )


def check_range(is_valid: bool, description: str) -> None:
    """Raise ValueError, with the plural `description`, unless `is_valid`."""
    if not is_valid:
        raise ValueError(f'{description} are out of range')


def check_bounds(name: str, value: Any, low: Any, high: Any) -> None:
    """Raise ValueError unless the number or array `value` is from `low` to `high` throughout."""
    if not np.all((low <= value) & (value <= high)):
        actual = 'out of range' if np.ndim(value) else value
        raise ValueError(f'{name} is {actual}; expected {low} to {high}')


def check_search_limits(limits: Any) -> None:
    """Raise ValueError unless a loaded class's `SearchLimits` are safe to search."""
    check_bounds('min_size', limits.min_size, 1e-6, 1e6)
    check_bounds('min_relative_size', limits.min_relative_size, 1e-6, 1e3)
    check_bounds('max_rotation', limits.max_rotation, 0, np.pi)
