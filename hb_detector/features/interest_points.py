"""Harris interest points at every scale, with their RootSIFT descriptors (Lowe 2004)."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.jit import inline_kernel, kernel
from hb_detector.features.simd import LANES, load, load_broadcast, reduce_sum, splat, store


class InterestPointParameters(NamedTuple):
    """Tuning constants. Lengths are in pixels of the level. Saved models depend on them."""

    derivation_sigma: float = 1.0  # of the smoothing before differentiation
    integration_sigma: float = 1.6  # of the structure tensor's window
    kappa: float = 0.04  # Harris's weight of the squared trace
    min_corner_strength: float = 5.0  # square root of the Harris response
    sift_bin_size: int = 5  # side of each of the 4x4 spatial bins
    levels_per_octave: int = 3
    min_level_side: int = 12


POINTS = InterestPointParameters()
LOG_SCALE_STEP = math.log(2) / POINTS.levels_per_octave
SIFT_LENGTH = 128
_ORIENTATIONS = 8
_ANGLE_STEPS = 64  # resolution of the orientation look-up table
# Logarithmic grey levels, so that an object in shadow keeps its corners.
_LOG_LEVELS = (150 * np.log1p(np.arange(256) / 16)).astype(np.float32)


def compute_gradients(image: Array) -> tuple[Array, Array]:
    """Return the float32 derivatives along x and y of a smoothed uint8 image."""
    smoothed = _blur_image(cv2.LUT(image, _LOG_LEVELS), POINTS.derivation_sigma)
    dx, dy = (cv2.Sobel(smoothed, -1, *order, ksize=1, scale=0.5) for order in ((1, 0), (0, 1)))
    return dx, dy


def detect_corners(dx: Array, dy: Array) -> Array:
    """Return the (n, 2) local maxima of the Harris response, as subpixel x and y."""
    xx, xy, yy = (_blur_image(p, POINTS.integration_sigma) for p in (dx * dx, dx * dy, dy * dy))
    _compute_harris_response(xx.reshape(-1), xy.reshape(-1), yy.reshape(-1))
    peaks = xx >= cv2.max(cv2.dilate(xx, None), POINTS.min_corner_strength**2)
    return _refine_peaks(xx, np.flatnonzero(peaks))


def _blur_image(image: Array, sigma: float) -> Array:
    side = 2 * round(2.4 * sigma) + 1
    return cv2.GaussianBlur(image, (side, side), sigma, borderType=cv2.BORDER_REPLICATE)


@kernel
def _compute_harris_response(xx: Array, xy: Array, yy: Array) -> None:
    """Replace `xx` with det - kappa trace^2."""
    for i in range(len(xx)):
        trace = xx[i] + yy[i]
        xx[i] = xx[i] * yy[i] - xy[i] * xy[i] - np.float32(POINTS.kappa) * trace * trace


@inline_kernel
def _fit_vertex(before: float, peak: float, after: float) -> float:
    return 0.5 * (after - before) / max(2 * peak - before - after, 1e-9)


@kernel
def _refine_peaks(response: Array, peaks: Array) -> Array:
    height, width = response.shape
    out, count = np.empty((len(peaks), 2)), 0
    for peak in peaks:
        y, x = peak // width, peak % width
        if 1 < x < width - 2 and 1 < y < height - 2:
            out[count, 0] = x + _fit_vertex(response[y, x - 1], response[y, x], response[y, x + 1])
            out[count, 1] = y + _fit_vertex(response[y - 1, x], response[y, x], response[y + 1, x])
            count += 1
    return out[:count]


def _compute_angle_weights() -> Array:
    """Return each angle's weights for the 8 orientation bins, repeated to fill 16 lanes."""
    distances = (
        np.arange(_ANGLE_STEPS + 1)[:, None] + 0.5
    ) * _ORIENTATIONS / _ANGLE_STEPS - np.arange(LANES)
    return np.maximum(1 - np.abs((distances + 4) % _ORIENTATIONS - 4), 0).astype(np.float32)


def _compute_spatial_weights() -> Array:
    """Return each patch row's or column's Gaussian-windowed weights for the 4 spatial bins."""
    radius = int(2.25 * POINTS.sift_bin_size)
    offsets = np.arange(-radius, radius + 1)[:, None] / POINTS.sift_bin_size
    weights = np.maximum(1 - np.abs(offsets - (np.arange(4) - 1.5)), 0)
    return (weights * np.exp(-0.5 * (offsets / 2) ** 2)).astype(np.float32)


_ANGLE_WEIGHTS, _ROW_WEIGHTS = _compute_angle_weights(), _compute_spatial_weights()
_COLUMN_WEIGHTS = np.repeat(_ROW_WEIGHTS, _ORIENTATIONS, axis=1)


def compute_sift(dx: Array, dy: Array, points: Array) -> Array:
    """Return (n, 128) float32 unit vectors, indexed by (row, column, orientation)."""
    magnitudes, angles = cv2.cartToPolar(dx, dy)
    return _compute_descriptors(magnitudes, angles, points)


@kernel
def _compute_descriptors(magnitudes: Array, angles: Array, points: Array) -> Array:
    height, width = magnitudes.shape
    side, per_radian = len(_ROW_WEIGHTS), np.float32(_ANGLE_STEPS / (2 * np.pi))
    out = np.zeros((len(points), SIFT_LENGTH), np.float32)
    for n in range(len(points)):
        x0, y0 = int(points[n, 0] + 0.5) - side // 2, int(points[n, 1] + 0.5) - side // 2
        for v in range(max(-y0, 0), min(side, height - y0)):
            left = right = splat(0)
            for u in range(max(-x0, 0), min(side, width - x0)):
                step = int(angles[np.uint64(y0 + v), np.uint64(x0 + u)] * per_radian)
                magnitude = load_broadcast(magnitudes, (y0 + v) * width + x0 + u)
                weights = load(_ANGLE_WEIGHTS, step * LANES) * magnitude
                left += weights * load(_COLUMN_WEIGHTS, 2 * u * LANES)
                right += weights * load(_COLUMN_WEIGHTS, (2 * u + 1) * LANES)
            for row in range(4):
                index = n * SIFT_LENGTH + 2 * row * LANES
                weight = load_broadcast(_ROW_WEIGHTS, 4 * v + row)
                store(out, index, load(out, index) + left * weight)
                store(out, index + LANES, load(out, index + LANES) + right * weight)
        _normalise_descriptor(out[n])
    return out


@kernel
def _normalise_descriptor(descriptor: Array) -> None:
    """RootSIFT: clip at 0.2 of the L2 norm, normalise the L1 norm, and take square roots."""
    squares = sums = splat(0)
    for i in range(0, SIFT_LENGTH, LANES):
        squares += load(descriptor, i) * load(descriptor, i)
    limit = np.float32(0.2) * np.sqrt(reduce_sum(squares))
    for i in range(0, SIFT_LENGTH, LANES):
        sums += min(load(descriptor, i), splat(limit))
    factor = np.float32(1) / max(reduce_sum(sums), np.float32(1e-9))
    for i in range(SIFT_LENGTH):
        descriptor[i] = np.sqrt(min(descriptor[i], limit) * factor)


class InterestPoints(NamedTuple):
    """Local features."""

    positions: Array  # (n, 3): x, y, and log scale, which is 0 on level 0
    descriptors: Array  # (n, d) float32


def detect_interest_points(
    frame: FrameFeatures, first_level: int = 0, rotation: float = 0.0
) -> InterestPoints:
    """Return the features of `first_level` and all coarser levels. Level 0 has the frame's size.

    The frame is first rotated clockwise by `rotation` radians about (0, 0). Results are memoised.
    """
    return frame.get_cached(_detect_from_level, first_level, rotation)


def _detect_from_level(frame: FrameFeatures, first_level: int, rotation: float) -> InterestPoints:
    log_range = math.log(min(frame.width, frame.height) / POINTS.min_level_side)
    levels = range(first_level, math.floor(log_range / LOG_SCALE_STEP) + 1)
    cache = frame.get_cached(_create_level_cache, rotation)
    missing = [level for level in levels if level not in cache]
    results = frame.thread_pool.map(lambda level: _detect_on_level(frame, level, rotation), missing)
    cache.update(zip(missing, results, strict=True))
    empty = InterestPoints(np.empty((0, 3)), np.empty((0, SIFT_LENGTH), np.float32))
    return InterestPoints(*map(np.concatenate, zip(empty, *map(cache.get, levels), strict=True)))


def _create_level_cache(frame: FrameFeatures, rotation: float) -> dict[int, Any]:
    """Classes with different first levels share their common levels through this cache."""
    return {}


def _detect_on_level(frame: FrameFeatures, level: int, rotation: float) -> InterestPoints:
    log_scale = level * LOG_SCALE_STEP
    image, origin = frame.pyramid.resize(2 ** (-level / POINTS.levels_per_octave)), np.zeros(2)
    if rotation:
        image, mask, origin = _rotate_image(image, rotation)
    dx, dy = compute_gradients(image)
    if rotation:
        dx, dy = dx * mask, dy * mask
    points = detect_corners(dx, dy)
    frame_points = (points + 0.5 + origin) * math.exp(log_scale)
    positions = np.column_stack([frame_points, np.full(len(points), log_scale)])
    return InterestPoints(positions, compute_sift(dx, dy, points))


def _rotate_image(image: Array, angle: float) -> tuple[Array, Array, Array]:
    """Return the rotated image, the mask of its valid pixels, and its top left coordinates."""
    height, width = image.shape
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]]) @ rotation.T
    origin, size = corners.min(axis=0), tuple(map(math.ceil, np.ptp(corners, axis=0)))
    matrix = np.column_stack([rotation, rotation @ (0.5, 0.5) - 0.5 - origin])
    rotated = cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    return rotated, cv2.warpAffine(np.ones_like(image), matrix, size), origin
