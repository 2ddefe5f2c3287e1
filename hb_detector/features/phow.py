"""PHOW: dense SIFT at several bin sizes (Bosch et al. 2007), as VLFeat's fast variant defines it.

Only descriptors that are entirely inside the image are computed. Bin sizes are multiples of the
stride, so that adjacent descriptors share their bins.
"""

import math

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features import simd
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.features.simd import LANES, absolute, allocate_aligned, load, splat, store

# These define the descriptor, and saved vocabularies depend on them.
PHOW_STRIDE = 4  # between descriptors, in pixels
BIN_SIZES = (4, 8)  # in pixels
MAGNIFICATION = 6  # ratio of the bin size to the smoothing sigma
WINDOW_SIZE = 1.5  # sigma of the descriptor's Gaussian window, in bins
MIN_CONTRAST = 0.005 * 255  # mean gradient magnitude, in grey levels per pixel
PHOW_LENGTH = 128

_ORIENTATIONS = 8
_SIDE = 4  # of a descriptor, in bins
_RADIUS = math.ceil(3 * max(BIN_SIZES) / MAGNIFICATION)  # of the smoothing kernels


def _compute_window(size: int) -> Array:
    """Return the 128 weights that approximate SIFT's Gaussian window."""
    offsets = np.arange(1 - size, size) - size * (np.arange(_SIDE)[:, None] - (_SIDE - 1) / 2)
    line = np.exp(-0.5 * (offsets / (size * WINDOW_SIZE)) ** 2).mean(axis=1)
    return np.repeat(np.outer(line, line), _ORIENTATIONS).astype(np.float32)


def _compute_gaussian(size: int) -> Array:
    """Return the smoothing kernel for a bin size, truncated at three sigmas."""
    sigma, steps = size / MAGNIFICATION, np.arange(-_RADIUS, _RADIUS + 1)
    weights = np.exp(-0.5 * (steps / sigma) ** 2) * (np.abs(steps) <= math.ceil(3 * sigma))
    return (weights / weights.sum()).astype(np.float32)


_WINDOWS = np.array([_compute_window(size) for size in BIN_SIZES])
_GAUSSIANS = np.array([_compute_gaussian(size) for size in BIN_SIZES])
# A vector holds the 8 orientations of the bin left of a pixel, then those of the bin right of it.
_LANE_ANGLES = np.tile(np.arange(_ORIENTATIONS, dtype=np.float32), 2)
_FRACTIONS = np.arange(PHOW_STRIDE, dtype=np.float32) / PHOW_STRIDE
_X_WEIGHTS = np.repeat(np.column_stack([1 - _FRACTIONS, _FRACTIONS]), _ORIENTATIONS)
_take_middle = simd.make_shuffle(range(_ORIENTATIONS, LANES + _ORIENTATIONS))
_take_low_halves = simd.make_shuffle([*range(_ORIENTATIONS), *range(LANES, LANES + _ORIENTATIONS)])


@kernel
def compute_phow(image: Array) -> tuple[Array, Array]:
    """Return the (n, 2) centres (x, y as pixel indices) and (n, 128) descriptors of a grey image.

    Descriptors have unit length, or are zero where the contrast is too low.
    """
    (height, width), capacity = image.shape, len(BIN_SIZES) * (image.size // PHOW_STRIDE**2)
    centres, count = np.empty((capacity, 2), np.float32), 0
    out = allocate_aligned(capacity * PHOW_LENGTH, np.float32).reshape(capacity, PHOW_LENGTH)
    for i, size in enumerate(BIN_SIZES):
        if min(height, width) > 5 * size:
            bins = _pool_gradients(_smooth_image(image, _GAUSSIANS[i]), height, width)
            bins = _widen_bins(bins, size // PHOW_STRIDE)
            count += _write_descriptors(bins, size, _WINDOWS[i], centres[count:], out[count:])
    return centres[:count], out[:count]


@kernel
def _smooth_image(image: Array, weights: Array) -> Array:
    """Return a flat blurred image, whose rows are 2 * _RADIUS longer. Borders are replicated."""
    height, width = image.shape
    stride = width + 2 * _RADIUS
    pixels = np.empty((height + 2 * _RADIUS + 1) * stride + 2 * LANES, np.float32)
    for y in range(height + 2 * _RADIUS):
        source, row = image[min(max(y - _RADIUS, 0), height - 1)], pixels[y * stride :]
        middle = row[_RADIUS:]
        for x in range(width):
            middle[x] = source[x]
        for x in range(_RADIUS):
            row[x], middle[width + x] = source[0], source[-1]
    pixels[(height + 2 * _RADIUS) * stride :] = 0
    for step in (stride, 1):  # in place, because each sum reads only later elements
        for i in range(0, height * stride, LANES):
            value = splat(0)
            for k in range(2 * _RADIUS + 1):
                value += load(pixels, i + k * step) * weights[k]
            store(pixels, i, value)
    return pixels


@inline_kernel
def _approximate_angle(dx: np.float32, dy: np.float32) -> np.float32:
    """Approximate atan2 in units of 45 degrees, from 0 to 8, to within half a degree."""
    abs_dy = abs(dy) + np.float32(1e-9)
    ratio = (dx - abs_dy if dx >= 0 else dx + abs_dy) / (abs(dx) + abs_dy)
    angle = np.float32(1) if dx >= 0 else np.float32(3)
    angle += (np.float32(0.2319) * ratio * ratio - np.float32(1.2319)) * ratio
    return np.float32(_ORIENTATIONS) - angle if dy < 0 else angle


@inner_kernel
def _compute_gradients(pixels: Array, stride: int, magnitudes: Array, angles: Array) -> None:
    """Write the magnitudes and angles of flat `pixels`, which has two border rows."""
    left, right, below = pixels[stride - 1 :], pixels[stride + 1 :], pixels[2 * stride :]
    for i in range(len(below)):
        dx, dy = right[i] - left[i], below[i] - pixels[i]
        magnitudes[i] = np.float32(0.5) * np.sqrt(dx * dx + dy * dy)
        angles[i] = _approximate_angle(dx, dy)


@kernel
def _pool_gradients(pixels: Array, height: int, width: int) -> Array:
    """Pool oriented gradients with a triangular kernel of radius and stride PHOW_STRIDE.

    The last axis holds a bin's 8 orientations, followed by 8 unused values.
    """
    rows, columns = (height - 1) // PHOW_STRIDE, (width - 1) // PHOW_STRIDE
    stride = width + 2 * _RADIUS
    out = allocate_aligned(rows * columns * LANES, np.float32)
    magnitudes = np.zeros(PHOW_STRIDE * stride, np.float32)
    angles = np.zeros_like(magnitudes)
    for row in range(rows):
        skipped = stride if row == 0 else 0  # the top row has no gradients, and weight 0
        top = row * PHOW_STRIDE
        band = pixels[(top - 1) * stride + skipped : (top + PHOW_STRIDE + 1) * stride]
        _compute_gradients(band, stride, magnitudes[skipped:], angles[skipped:])
        for column in range(columns):
            upper = lower = splat(0)
            for v in range(PHOW_STRIDE):
                line = splat(0)
                for u in range(PHOW_STRIDE):
                    i = v * stride + column * PHOW_STRIDE + u
                    distance = absolute(load(_LANE_ANGLES, 0) - simd.load_broadcast(angles, i))
                    weight = load(_X_WEIGHTS, u * LANES) * simd.load_broadcast(magnitudes, i)
                    line += max(absolute(distance - 4) - 3, 0) * weight
                upper += line * (1 - v / PHOW_STRIDE)
                lower += line * (v / PHOW_STRIDE)
            index = (row * columns + column) * LANES
            store(out, index, lower)
            if row:
                store(out, index - columns * LANES, load(out, index - columns * LANES) + upper)
    bins = allocate_aligned((rows - 1) * (columns - 1) * LANES, np.float32)
    for row in range(rows - 1):
        for column in range(columns - 1):
            index = (row * columns + column) * LANES
            right = load(out, index + LANES)
            store(bins, index - row * LANES, _take_middle(load(out, index), right) + right)
    return bins.reshape(rows - 1, columns - 1, LANES)


@kernel
def _widen_bins(bins: Array, factor: int) -> Array:
    """Combine triangular bins into bins that are `factor` times as wide."""
    rows, columns = bins.shape[0] - 2 * factor + 2, bins.shape[1] - 2 * factor + 2
    out = allocate_aligned(rows * columns * LANES, np.float32)
    weights = np.empty(2 * factor - 1, np.float32)
    for i in range(len(weights)):
        weights[i] = 1 - abs(i + 1 - factor) / factor
    for y in range(rows):
        for x in range(columns):
            value = splat(0)
            for v in range(len(weights)):
                for u in range(len(weights)):
                    index = ((y + v) * bins.shape[1] + x + u) * LANES
                    value += load(bins, index) * (weights[v] * weights[u])
            store(out, (y * columns + x) * LANES, value)
    return out.reshape(rows, columns, LANES)


@inner_kernel
def _write_descriptors(bins: Array, size: int, weights: Array, centres: Array, out: Array) -> int:
    """Gather 4x4 bins into each descriptor, normalise, clip at 0.2 and normalise again."""
    step = size // PHOW_STRIDE
    rows, columns = bins.shape[0] - 3 * step, bins.shape[1] - 3 * step
    for n in range(rows * columns):
        y, x = divmod(np.uint32(n), np.uint32(columns))
        centres[n, 0], centres[n, 1] = x * PHOW_STRIDE + 2.5 * size, y * PHOW_STRIDE + 2.5 * size
        sums = squares = clipped = splat(0)
        for k in range(PHOW_LENGTH // LANES):
            index = ((y + k // 2 * step) * bins.shape[1] + x + k % 2 * 2 * step) * LANES
            value = _take_low_halves(load(bins, index), load(bins, index + step * LANES))
            value = value * load(weights, k * LANES)
            store(out, n * PHOW_LENGTH + k * LANES, value)
            sums, squares = sums + value, squares + value * value
        limit = np.float32(0.2) * np.sqrt(simd.reduce_sum(squares))
        for k in range(PHOW_LENGTH // LANES):
            value = min(load(out, n * PHOW_LENGTH + k * LANES), limit)
            clipped += value * value
        has_contrast = simd.reduce_sum(sums) >= MIN_CONTRAST * (3 * size + 1) ** 2
        factor = (
            np.float32(1) / np.sqrt(simd.reduce_sum(clipped)) if has_contrast else np.float32(0)
        )
        for k in range(PHOW_LENGTH // LANES):
            i = n * PHOW_LENGTH + k * LANES
            store(out, i, min(load(out, i), limit) * factor)
    return int(rows * columns)
