"""The 31-channel HOG of Felzenszwalb et al. (2010), on 6-pixel cells."""

import math
from typing import Any

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features import simd
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.features.simd import LANES, allocate_aligned, load, load_four, splat, store

# These define the descriptor, and saved models depend on them.
CELL_SIZE = 6  # in pixels
BIN_COUNT = 18  # gradient directions, from +x towards +y; bin k + 9 is opposite to bin k
HOG_CHANNELS = 32  # 18 signed bins, 9 unsigned bins, 4 energies, and a constant 1 for biases
NOISE_FLOOR = 100.0**2  # added to a block's squared norm, so that sensor noise is not amplified
_CLIP = 0.2  # upper limit of a normalised bin

_HALF = BIN_COUNT // 2
_TANGENTS = tuple(np.float32(math.tan(math.radians(edge))) for edge in (10, 30, 50, 70))
_UNSIGNED_MASK = np.array([0] * 2 + [1] * 9 + [0] * 5, np.float32)  # of a cell's upper vector
_BIAS = np.array([0] * 15 + [1], np.float32)

# A tile is the square between the centres of four cells. For each bin it stores their four
# bilinear sums adjacently, so that a pixel costs one 4-lane addition.
_TILE_LENGTH = 5 * LANES
_FIRST_BIN, _BIN_STEP, _HALF_CIRCLE = (np.float32(4 * index) for index in (0, 1, _HALF))
_FRACTIONS = (np.arange(CELL_SIZE) + 0.5) / CELL_SIZE
_LINEAR_WEIGHTS = np.column_stack([1 - _FRACTIONS, _FRACTIONS]).astype(np.float32)
_WEIGHTS = np.einsum('ya,xb->yxab', _LINEAR_WEIGHTS, _LINEAR_WEIGHTS).copy()

_take_even, _take_odd = simd.make_shuffle(range(0, 32, 2)), simd.make_shuffle(range(1, 32, 2))
_take_first_half = simd.make_shuffle([16, 17, *range(_HALF), *[31] * 5])
_take_second_half = simd.make_shuffle([31, 31, *range(_HALF, BIN_COUNT), *[31] * 5])
_insert_energies = simd.make_shuffle([*range(11), 16, 17, 18, 19, 15])


@kernel
def compute_hog(images: Array) -> Array:
    """Return the (n, round(h / 6), round(w / 6), 32) float32 cells of (n, h, w) uint8 images."""
    count, height, width = images.shape
    rows, columns = (height + CELL_SIZE // 2) // CELL_SIZE, (width + CELL_SIZE // 2) // CELL_SIZE
    buffer = allocate_aligned(count * rows * columns * HOG_CHANNELS, np.float32)
    cells = buffer.reshape(count, rows, columns, HOG_CHANNELS)
    tiles = allocate_aligned(2 * (columns + 2) * _TILE_LENGTH, np.float32).reshape(2, -1)
    magnitudes = allocate_aligned(CELL_SIZE * width, np.float32)
    offsets = allocate_aligned(CELL_SIZE * width, np.uint8)
    energies = np.empty((rows + 2, columns + 2), np.float32)
    factors = np.empty((rows + 1, columns + 1), np.float32)
    for i in range(count):
        for row in range(rows + 1):
            _fill_tiles(images[i], row, magnitudes, offsets, tiles[row % 2])
            if row:
                _sum_cells(tiles[1 - row % 2], tiles[row % 2], cells[i, row - 1], energies[row])
        _compute_block_factors(energies, factors)
        _normalise_cells(factors, cells[i])
    return cells


@inner_kernel
def _compute_gradients(pixels: Array, width: int, magnitudes: Array, offsets: Array) -> None:
    """Write each magnitude and its bin's offset in a tile. Flat `pixels` has two border rows."""
    left, right, below = pixels[width - 1 :], pixels[width + 1 :], pixels[2 * width :]
    for i in range(len(below)):
        dx = np.float32(right[i]) - np.float32(left[i])
        dy = np.float32(below[i]) - np.float32(pixels[i])
        offset = _FIRST_BIN  # float32, because numba would widen an integer to 64 bits
        for tangent in _TANGENTS:
            offset = offset + _BIN_STEP if abs(dy) > abs(dx) * tangent else offset
        offset = _HALF_CIRCLE - offset if (dx < 0) | ((dx == 0) & (dy < 0)) else offset
        offset = _HALF_CIRCLE + _HALF_CIRCLE - offset if (dy < 0) & (offset > 0) else offset
        offsets[i], magnitudes[i] = np.int32(offset), np.sqrt(dx * dx + dy * dy)


@inner_kernel
def _fill_tiles(image: Array, row: int, magnitudes: Array, offsets: Array, tiles: Array) -> None:
    """Accumulate the gradients of one row of tiles. Border pixels have no gradient."""
    height, width = image.shape
    for i in range(0, len(tiles), LANES):
        store(tiles, i, splat(0))
    top = max(row * CELL_SIZE - CELL_SIZE // 2, 1)
    bottom = min(row * CELL_SIZE + CELL_SIZE // 2, height - 1)
    if top >= bottom:
        return
    _compute_gradients(image[top - 1 : bottom + 1].reshape(-1), width, magnitudes, offsets)
    for y in range(top, bottom):
        start, end = (y - top) * width, (y - top + 1) * width - 1
        # Strided, because adjacent pixels often update the same bin and would stall the pipeline.
        for x in range(1, CELL_SIZE + 1):
            pixel_index = (y + 3) % CELL_SIZE * CELL_SIZE + (x + 3) % CELL_SIZE
            weights = load_four(_WEIGHTS, 4 * pixel_index)
            tile = (x + 3) // CELL_SIZE * _TILE_LENGTH
            for i in range(np.uint64(start + x), np.uint64(end), np.uint64(CELL_SIZE)):
                index = tile + offsets[i]
                store(tiles, index, load_four(tiles, index) + weights * magnitudes[i])
                tile += _TILE_LENGTH


@inline_kernel
def _sum_tiles(above: Array, below: Array, index: int) -> Any:
    """Return, in every fourth lane, a cell's sums over its four tiles."""
    upper = load(above, index + 3) + load(above, index + _TILE_LENGTH + 2)
    return upper + load(below, index + 1) + load(below, index + _TILE_LENGTH)


@inline_kernel
def _sum_bins(above: Array, below: Array, index: int) -> Any:
    return _take_even(_sum_tiles(above, below, index), _sum_tiles(above, below, index + LANES))


@inner_kernel
def _sum_cells(above: Array, below: Array, cells: Array, energies: Array) -> None:
    """Write the signed bins, unsigned bins and energies of one row of cells."""
    for x in range(len(cells)):
        i = x * _TILE_LENGTH
        low = _take_even(_sum_bins(above, below, i), _sum_bins(above, below, i + 2 * LANES))
        high = _take_even(_take_even(_sum_tiles(above, below, i + 4 * LANES), splat(0)), splat(0))
        high = _take_first_half(low, high) + _take_second_half(low, high)
        store(cells, x * HOG_CHANNELS, low)
        store(cells, x * HOG_CHANNELS + LANES, high)
        energies[x + 1] = simd.reduce_sum(high * high * load(_UNSIGNED_MASK, 0))
    energies[0], energies[-1] = energies[1], energies[-2]


@inner_kernel
def _compute_block_factors(energies: Array, out: Array) -> None:
    """Write the reciprocal norm of every 2x2 block of cells."""
    for x in range(energies.shape[1]):
        energies[0, x], energies[-1, x] = energies[1, x], energies[-2, x]
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            block = energies[y, x] + energies[y, x + 1]
            block += energies[y + 1, x] + energies[y + 1, x + 1]
            out[y, x] = np.float32(1) / np.sqrt(block + np.float32(NOISE_FLOOR))


@inner_kernel
def _normalise_cells(factors: Array, cells: Array) -> None:
    """Normalise each cell by its four blocks, clip, and average."""
    rows, columns = cells.shape[:2]
    mask = load(_UNSIGNED_MASK, 0) * BIN_COUNT**-0.5
    for y in range(rows):
        for x in range(columns):
            index = (y * columns + x) * HOG_CHANNELS
            low, high = load(cells, index), load(cells, index + LANES)
            l0, h0 = _scale_and_clip(low, high, factors[y, x])
            l1, h1 = _scale_and_clip(low, high, factors[y, x + 1])
            l2, h2 = _scale_and_clip(low, high, factors[y + 1, x])
            l3, h3 = _scale_and_clip(low, high, factors[y + 1, x + 1])
            sums = _add_pairs(_add_pairs(h0 * mask, h1 * mask), _add_pairs(h2 * mask, h3 * mask))
            sums = _add_pairs(sums, sums)
            store(cells, index, (l0 + l1 + l2 + l3) * 0.5)
            high = (h0 + h1 + h2 + h3) * 0.5 + load(_BIAS, 0)
            store(cells, index + LANES, _insert_energies(high, _add_pairs(sums, sums)))


@inline_kernel
def _scale_and_clip(low: Any, high: Any, factor: float) -> tuple[Any, Any]:
    return min(low * factor, _CLIP), min(high * factor, _CLIP)


@inline_kernel
def _add_pairs(first: Any, second: Any) -> Any:
    """Return the horizontal sums of adjacent lanes, of `first` and then of `second`."""
    return _take_even(first, second) + _take_odd(first, second)
