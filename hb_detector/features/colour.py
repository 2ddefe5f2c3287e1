"""Spatial colour histograms of oriented boxes, invariant to exposure."""

import math
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.features.pyramid import compute_box_axes


class ColourParameters(NamedTuple):
    """Tuning constants. Saved models depend on them."""

    sample_spacing: float = 0.38  # between the 4x4 samples of a window pixel, in window pixels
    dark_offset: float = 12.0  # grey levels added per channel, so that noise in black has no hue
    red_gain: int = 16  # bins per unit of normalised red - green
    yellow_gain: int = 7  # bins per unit of normalised red + green - 2 blue
    inner_radius: float = 0.3  # of the central region, as a fraction of the window side
    low_ratio: float = 0.7  # to the mean intensity; the upper edge of the first intensity bin
    high_ratio: float = 1.3  # the upper edge of the second


COLOUR = ColourParameters()
_SIDE = 16  # of the window, in pixels
_CHROMA_BINS = 7  # per opponent colour axis
_SHAPE = (4, 3, _CHROMA_BINS, _CHROMA_BINS)  # region, intensity, red-green, yellow-blue
COLOUR_HISTOGRAM_LENGTH = math.prod(_SHAPE)


@kernel
def compute_colour_histograms(image: Array, oriented_boxes: Array) -> Array:
    """Return the square roots of the colour histograms of (n, 5) boxes in a BGR image."""
    out = np.zeros((len(oriented_boxes), *_SHAPE), np.float32)
    window = np.empty((_SIDE, _SIDE, 3))
    for i in range(len(oriented_boxes)):
        mean_intensity = _sample_window(image, oriented_boxes, i, window) + COLOUR.dark_offset
        _accumulate_histogram(window, mean_intensity, out[i])
    return np.sqrt(out.reshape(len(oriented_boxes), COLOUR_HISTOGRAM_LENGTH))


@inline_kernel
def _compute_sample_indices(centre: float, gap: float, size: int) -> tuple[int, int, int, int]:
    a, b, c, d = centre - 1.5 * gap, centre - 0.5 * gap, centre + 0.5 * gap, centre + 1.5 * gap
    return _clip_index(a, size), _clip_index(b, size), _clip_index(c, size), _clip_index(d, size)


@inline_kernel
def _clip_index(coordinate: float, size: int) -> int:
    return int(min(coordinate, size - 1)) if coordinate > 0 else 0


@inner_kernel
def _sample_window(image: Array, oriented_boxes: Array, i: int, window: Array) -> float:
    """Fill `window` with means of 4x4 samples, and return its mean of blue + green + red."""
    centre, x_step, y_step = compute_box_axes(oriented_boxes, i, _SIDE, _SIDE)
    gap, intensity = COLOUR.sample_spacing * math.sqrt(abs(x_step * y_step)), 0
    for v in range(_SIDE):
        for u in range(_SIDE):
            point = centre + x_step * (u - (_SIDE - 1) / 2) + y_step * (v - (_SIDE - 1) / 2)
            blue = green = red = 0
            columns = _compute_sample_indices(point.real, gap, image.shape[1])
            for y in _compute_sample_indices(point.imag, gap, image.shape[0]):
                for x in columns:
                    pixel = image[np.uint64(y), np.uint64(x)]
                    blue, green, red = blue + pixel[0], green + pixel[1], red + pixel[2]
            window[v, u, 0], window[v, u, 1], window[v, u, 2] = blue / 16, green / 16, red / 16
            intensity += blue + green + red
    return intensity / 16 / _SIDE**2


@inner_kernel
def _accumulate_histogram(window: Array, mean: float, out: Array) -> None:
    """Bin by region (inner or outer, upper or lower), intensity and, bilinearly, chroma."""
    middle, last = (_CHROMA_BINS - 1) / 2, _CHROMA_BINS - 1.001
    for y in range(_SIDE):
        for x in range(_SIDE):
            blue, green, red = window[y, x, 0], window[y, x, 1], window[y, x, 2]
            intensity = blue + green + red + COLOUR.dark_offset
            norm = intensity + 2 * COLOUR.dark_offset
            a = min(max(middle + COLOUR.red_gain * (red - green) / norm, 0), last)
            b = min(max(middle + COLOUR.yellow_gain * (red + green - 2 * blue) / norm, 0), last)
            radius = max(abs(y + 0.5 - _SIDE / 2), abs(x + 0.5 - _SIDE / 2))
            region = 2 * (2 * y // _SIDE) + (radius > COLOUR.inner_radius * _SIDE)
            level = (intensity > COLOUR.low_ratio * mean) + (intensity > COLOUR.high_ratio * mean)
            for u in range(int(a), int(a) + 2):
                for v in range(int(b), int(b) + 2):
                    out[region, level, u, v] += (1 - abs(a - u)) * (1 - abs(b - v)) / _SIDE**2
