"""HOG bundles: groups of similar adjacent cells, as oriented rectangles (paper, section 2).

Each cell has two layers, one per gradient polarity (bins 1 to 9 and 10 to 18), so bundles may
overlap. Unlike the paper, an edge whose direction crosses the boundary between the two layers
remains one bundle, which makes the grouping rotation-invariant.
"""

import math
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.hog import BIN_COUNT, HOG_CHANNELS
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.features.simd import LANES, load, reduce_max, reduce_sum, splat

# A bundle's columns. Lengths are in cells. THETA is the direction of the edge, from +x towards +y,
# modulo pi. HEIGHT (f_h) is parallel to the edge, and WIDTH (f_w) is perpendicular.
X, Y, THETA, HEIGHT, WIDTH, UNIFORM = range(6)


class BundleParameters(NamedTuple):
    """Tuning constants of the grouping."""

    max_chi_squared: float = 0.3  # distance between adjacent cells of a bundle
    max_angle: float = math.radians(20)  # between a cell's dominant direction and its bundle's
    min_peak: float = 0.19  # Omega - omega; a cell below this is texture
    max_uniform: float = 0.14  # a cell with no higher bin is uniform
    uniform_strength: float = 0.1  # seed priority of a uniform cell; below `min_peak`
    min_cell_count: int = 3  # per bundle


BUNDLES = BundleParameters()
_HALF = BIN_COUNT // 2
_BIN_ANGLE = 2 * math.pi / BIN_COUNT
_UNIFORM_LAYER = 2  # layers 0 and 1 are the polarities

# For each bin, a mask of the nine bins that are centred on it.
_MASKS = np.zeros((BIN_COUNT, HOG_CHANNELS), np.float32)
_BINS = np.arange(BIN_COUNT)
_MASKS[:, :BIN_COUNT] = (_BINS - _BINS[:, None] + _HALF // 2) % BIN_COUNT < _HALF


@inline_kernel
def _compute_chi_squared(cells: Array, y: int, x: int, v: int, u: int, centre: int) -> float:
    """Return the chi-squared distance of cells (y, x) and (v, u) over the bins around `centre`."""
    distance, columns = splat(0), cells.shape[1]
    for k in range(0, HOG_CHANNELS, LANES):
        a = load(cells, (y * columns + x) * HOG_CHANNELS + k)
        b = load(cells, (v * columns + u) * HOG_CHANNELS + k)
        distance += (a - b) * (a - b) / (a + b + 1e-6) * load(_MASKS, centre * HOG_CHANNELS + k)
    return float(reduce_sum(distance) / 2)


@kernel
def _find_dominant_bins(cells: Array) -> tuple[Array, Array]:
    """Return each layer's peak strength (0 if the cell cannot be grouped) and direction."""
    rows, columns = cells.shape[:2]
    strength = np.zeros((rows, columns, 3), np.float32)
    direction = np.zeros((rows, columns, 3), np.float32)
    for y, x in np.ndindex(rows, columns):
        strongest = 0.0
        for layer in range(2):
            index = (y * columns + x) * HOG_CHANNELS + layer * _HALF
            bins = load(cells, index) * load(_MASKS, _HALF // 2 * HOG_CHANNELS)
            peak = reduce_max(bins)
            strongest, prominence = max(strongest, peak), peak - reduce_sum(bins) / _HALF
            if prominence < BUNDLES.min_peak:
                continue
            best = layer * _HALF
            for k in range(_HALF - 1, -1, -1):
                best = layer * _HALF + k if cells[y, x, layer * _HALF + k] == peak else best
            before, after = cells[y, x, (best - 1) % BIN_COUNT], cells[y, x, (best + 1) % BIN_COUNT]
            if peak > before and peak >= after:
                strength[y, x, layer] = prominence
                offset = (after - before) / (before + peak + after)
                direction[y, x, layer] = (best + offset) * _BIN_ANGLE
        if strongest < BUNDLES.max_uniform:
            strength[y, x, _UNIFORM_LAYER] = BUNDLES.uniform_strength
    return strength, direction


@inline_kernel
def _wrap_angle(angle: float) -> float:
    return angle - 2 * math.pi * math.floor(angle / (2 * math.pi) + 0.5)


@inner_kernel
def _grow_region(
    cells: Array, strength: Array, direction: Array, members: Array
) -> tuple[int, float]:
    """Grow a region from members[0], and zero the `strength` of its cells.

    A member is (y, x, layer). Returns the member count and the mean gradient direction.
    """
    rows, columns = cells.shape[:2]
    first_layer, end_layer = (2, 3) if members[0, 2] == _UNIFORM_LAYER else (0, 2)
    mean = direction[members[0, 0], members[0, 1], members[0, 2]]
    strength[members[0, 0], members[0, 1], members[0, 2]] = 0
    count, visited_count = 1, 0
    while visited_count < count:
        y, x = members[visited_count, 0], members[visited_count, 1]
        visited_count += 1
        for v in range(max(y - 1, 0), min(y + 2, rows)):
            for u in range(max(x - 1, 0), min(x + 2, columns)):
                for layer in range(first_layer, end_layer):
                    if strength[v, u, layer] == 0:
                        continue
                    difference = _wrap_angle(direction[v, u, layer] - mean)
                    if abs(difference) > BUNDLES.max_angle:
                        continue
                    centre = round(mean / _BIN_ANGLE) % BIN_COUNT
                    if _compute_chi_squared(cells, y, x, v, u, centre) <= BUNDLES.max_chi_squared:
                        strength[v, u, layer] = 0
                        members[count, 0], members[count, 1], members[count, 2] = v, u, layer
                        count += 1
                        mean += difference / count
    return count, mean


@inner_kernel
def _fit_rectangle(members: Array, count: int, gradient: float, out: Array) -> None:
    """Write the rectangle that has the members' centroid and second moments."""
    x = y = xx = xy = yy = 0.0
    for i in range(count):
        v, u = members[i, 0] + 0.5, members[i, 1] + 0.5
        x, y, xx, xy, yy = x + u, y + v, xx + u * u, xy + u * v, yy + v * v
    x, y = x / count, y / count
    xx, xy, yy = xx / count - x * x, xy / count - x * y, yy / count - y * y
    is_uniform = members[0, 2] == _UNIFORM_LAYER
    theta = 0.5 * math.atan2(2 * xy, xx - yy) if is_uniform else gradient + math.pi / 2
    cos, sin = math.cos(theta), math.sin(theta)
    variance = cos * cos * xx + 2 * cos * sin * xy + sin * sin * yy
    out[X], out[Y], out[THETA], out[UNIFORM] = x, y, theta % math.pi, is_uniform
    out[HEIGHT] = math.sqrt(12 * variance + 1)
    out[WIDTH] = math.sqrt(12 * (xx + yy - variance) + 1)


@kernel
def find_bundles(cells: Array) -> Array:
    """Group (h, w, 32) HOG cells into (n, 6) bundles, starting from the strongest edges."""
    strength, direction = _find_dominant_bins(cells)
    remaining = strength.reshape(-1)
    seeds = np.arange(len(remaining))[remaining > 0]
    members = np.empty((len(seeds) + 1, 3), np.intp)
    out = np.empty((len(seeds) // BUNDLES.min_cell_count + 1, 6))
    bundle_count = 0
    for seed in seeds[np.argsort(-remaining[seeds])]:
        if remaining[seed] > 0:
            members[0, 0], members[0, 1] = divmod(seed // 3, cells.shape[1])
            members[0, 2] = seed % 3
            count, gradient = _grow_region(cells, strength, direction, members)
            if count >= BUNDLES.min_cell_count:
                _fit_rectangle(members, count, gradient, out[bundle_count])
                bundle_count += 1
    return out[:bundle_count]
