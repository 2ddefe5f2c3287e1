"""Scan a pyramid level: a sparse int8 prefilter, then hill climbing with the full templates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features import simd
from hb_detector.features.frame import PyramidLevel, compute_level_hog
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.features.pyramid import Pyramid
from hb_detector.features.simd import LANES, SHORT_LANES, convert, load, reduce_sum, splat, store
from hb_detector.templates.config import SCAN
from hb_detector.templates.windows import BORDER_CELLS, COARSE_TEMPLATE_SIZE, HogPca

CHANNEL_STDS = (0.34 / np.arange(1, LANES + 1) ** 0.6).astype(np.float32)  # on background

_PADDING = 5  # zero cells around a level
_BLOCK_CELLS = 4 * SHORT_LANES  # cells of a plane that are scored together
# Fixed-point units: per std of a channel, per unit of score, and per histogram bin of scores.
_FEATURE_SCALE, _SCORE_SCALE, _BIN_WIDTH = 8, 512, 32
_CHANNEL_SCALES = _FEATURE_SCALE / CHANNEL_STDS
_MIN_BIN = SCAN.min_prefilter_score * _SCORE_SCALE // _BIN_WIDTH
_MAX_BIN = SCAN.high_prefilter_score * _SCORE_SCALE // _BIN_WIDTH
_TAP_COUNT, _MIN_SCORE = SCAN.tap_count, SCAN.min_score


class _FeatureMap(NamedTuple):
    """A level's n cells. Cell (y, x) has the index (y + _PADDING) * stride + x + _PADDING."""

    values: Array  # (n, 16)
    planes: Array  # (16, 2, n / 2) int8, split into even and odd cells
    rows: int
    columns: int
    stride: int  # odd, so that the even cells form a checkerboard


class FilterBank(NamedTuple):
    """T templates as lists of their nonzero cells, and their prefilters."""

    starts: Array  # (T + 1,) each template's first index in `cells` and `weights`
    cells: Array  # (n, 2) row and column, relative to the template's centre
    weights: Array  # (n, 16)
    taps: Array  # (T, 3, tap_count) int32 rows, columns and channels of the largest weights
    tap_weights: Array  # (T, tap_count) int16
    insets: Array  # (T, 2) minimum distance of the centre from the frame edge, in rows and columns
    shapes: Array  # (T, 3) w, h and angle of the box of an object of size 1
    views: Array  # (T,)

    @classmethod
    def from_templates(
        cls, templates: Sequence[Array], shapes: Array, views: Array
    ) -> 'FilterBank':
        """Pack (side, side, 16) templates."""
        cells, weights, taps, tap_weights = zip(*map(_pack_template, templates), strict=True)
        radii = np.array([np.abs(offsets).max(axis=0) for offsets in cells])
        padding_insets = np.maximum(radii + 1 - _PADDING, 0)
        insets = np.maximum((radii - 1.5) * (1 - SCAN.max_overhang), padding_insets).astype(np.intp)
        starts = np.cumsum([0, *map(len, cells)])
        aligned = simd.allocate_aligned(starts[-1] * LANES, np.float32).reshape(-1, LANES)
        np.concatenate(weights, out=aligned)
        prefilters = np.array(taps), np.array(tap_weights)
        return cls(starts, np.concatenate(cells), aligned, *prefilters, insets, shapes, views)


def scan_level(
    level: PyramidLevel, pca: HogPca, bank: FilterBank, effort: float
) -> tuple[Array, ...]:
    """Return the (n, 5) boxes, (n,) views and (n,) scores of the templates' peaks on `level`.

    The number of prefilter hits that are refined is proportional to `effort`.
    """
    cell_size = level.object_size / COARSE_TEMPLATE_SIZE
    if pca.cache_key not in level.cache:  # classes with equal projections share the features
        fields = _compute_feature_map(level.pyramid, cell_size, pca.centred_projection)
        level.cache[pca.cache_key] = _FeatureMap(*fields)
    features = level.cache[pca.cache_key]
    area = features.rows * features.columns
    quota = effort * math.sqrt(len(bank.views)) * max(math.sqrt(area), area / SCAN.large_level_side)
    return _find_peaks(features, bank, cell_size, int(quota))


def _pack_template(template: Array) -> tuple[Array, Array, Array, Array]:
    """Return the cells, weights, taps and tap weights. The prefilter has the template's std."""
    centre, is_used = len(template) // 2, np.abs(template).sum(axis=2) > 0
    is_used[centre, centre] = True
    cells, weights = np.argwhere(is_used) - centre, template[is_used]
    scaled: Array = np.append(weights * CHANNEL_STDS, np.zeros(_TAP_COUNT))
    largest = np.sort(np.argsort(-np.abs(scaled), kind='stable')[:_TAP_COUNT])
    taps = np.array([*cells[largest // LANES % len(cells)].T, largest % LANES], np.int32)
    norm_fraction = np.sqrt((scaled[largest] ** 2).sum() / (scaled**2).sum(initial=1e-12))
    tap_weights = scaled[largest] * _SCORE_SCALE / _FEATURE_SCALE / (norm_fraction + 1e-6)
    return cells, weights, taps, np.rint(np.clip(tap_weights, -255, 255)).astype(np.int16)


@kernel
def _compute_feature_map(
    pyramid: Pyramid, cell_size: float, projection: Array
) -> tuple[Array, Array, int, int, int]:
    cells = compute_level_hog(pyramid, cell_size)
    rows, columns = cells.shape[0] - 2 * BORDER_CELLS, cells.shape[1] - 2 * BORDER_CELLS
    stride = (columns + _PADDING) | 1
    plane_length = ((rows + 2 * _PADDING + 1) * stride // 2 + _BLOCK_CELLS) | 1
    values = simd.allocate_aligned(2 * plane_length * LANES, np.float32).reshape(-1, LANES)
    planes, end = np.zeros((LANES, 2, plane_length), np.int8), 0
    row_buffer = np.empty((columns, LANES), np.int32)
    for y in range(rows + 1):
        start = (y + _PADDING) * stride + _PADDING if y < rows else len(values)
        for i in range(end, start):
            store(values, i * LANES, splat(0))
        if y < rows:
            end = start + columns
            simd.matmul_into(cells[y + BORDER_CELLS, BORDER_CELLS:], projection, values[start:end])
            _quantise_row(values, start, end, row_buffer, planes)
    return values, planes, rows, columns, stride


@inner_kernel
def _quantise_row(values: Array, start: int, end: int, buffer: Array, planes: Array) -> None:
    for i in range(start, end):
        scaled = simd.rint(load(values, i * LANES) * load(_CHANNEL_SCALES, 0))
        store(buffer, (i - start) * LANES, convert(min(max(scaled, -127), 127), np.int32))
    for i in range(np.uint64(start), np.uint64(end)):
        cell, out = buffer[np.uint64(i - start)], planes[:, np.uint64(i & 1), np.uint64(i >> 1)]
        for channel in range(LANES):
            out[channel] = cell[channel]


@inline_kernel
def _is_valid_centre(features: _FeatureMap, bank: FilterBank, template: int, cell: int) -> bool:
    y, x = divmod(np.uint32(cell - _PADDING), np.uint32(features.stride))
    top, left = bank.insets[template, 0], bank.insets[template, 1]
    return bool((top <= y - _PADDING < features.rows - top) & (left <= x < features.columns - left))


@inner_kernel
def _compute_tap_offsets(taps: Array, features: _FeatureMap, out: Array) -> None:
    """Write each tap's offset in the flattened planes, relative to an even cell."""
    for k in range(_TAP_COUNT):
        offset = taps[0, k] * features.stride + taps[1, k]
        plane = 2 * taps[2, k] + (offset & 1)
        out[k] = plane * features.planes.shape[2] + (np.int32(offset) >> 1)


@inner_kernel
def _score_block(planes: Array, start: int, offsets: Array, weights: Array, out: Array) -> None:
    """Write the prefilter scores of `_BLOCK_CELLS` even cells."""
    sum0 = sum1 = sum2 = sum3 = splat(np.int16(0))
    for k in range(len(offsets)):
        index, weight = start + offsets[k], simd.load_broadcast(weights, k)
        sum0 += convert(load(planes, index), np.int16) * weight
        sum1 += convert(load(planes, index + SHORT_LANES), np.int16) * weight
        sum2 += convert(load(planes, index + 2 * SHORT_LANES), np.int16) * weight
        sum3 += convert(load(planes, index + 3 * SHORT_LANES), np.int16) * weight
    for i, scores in enumerate((sum0, sum1, sum2, sum3)):
        store(out, i * SHORT_LANES, scores)


@inner_kernel
def _find_next_hit(scores: Array, start: int, min_score: int) -> int:
    """Return the first index from `start` that reaches `min_score`, or one beyond the block."""
    for i in range(start, _BLOCK_CELLS, SHORT_LANES):
        lane = simd.find_first_at_least(load(scores, i), min_score)
        if lane < SHORT_LANES:
            return int(i + lane)
    return _BLOCK_CELLS


@kernel
def _run_prefilter(features: _FeatureMap, bank: FilterBank, quota: int) -> list[tuple[int, ...]]:
    """Return (template, cell, score bin) of the best `quota` hits, and of all in `_MAX_BIN`."""
    offsets, scores = np.empty(_TAP_COUNT, np.int32), np.zeros(_BLOCK_CELLS + SHORT_LANES, np.int16)
    histogram, min_bin, hit_count = np.zeros(_MAX_BIN + 1, np.intp), _MIN_BIN, 0
    hits: list[tuple[int, ...]] = [(0, 0, 0)]  # fixes the type; its bin is below `_MIN_BIN`
    for template in range(len(bank.taps)):
        top, left = bank.insets[template, 0], bank.insets[template, 1]
        bottom, right = features.rows - top, features.columns - left
        if top >= bottom or left >= right:
            continue
        _compute_tap_offsets(bank.taps[template], features, offsets)
        first = (top + _PADDING) * features.stride + _PADDING + left
        end = (bottom - 1 + _PADDING) * features.stride + _PADDING + right
        for start in range((first + 1) // 2, (end + 1) // 2, _BLOCK_CELLS):
            _score_block(features.planes, start, offsets, bank.tap_weights[template], scores)
            i = _find_next_hit(scores, 0, min_bin * _BIN_WIDTH)
            while i < _BLOCK_CELLS:
                if _is_valid_centre(features, bank, template, 2 * (start + i)):
                    score_bin = min(scores[i] // _BIN_WIDTH, _MAX_BIN)
                    hits.append((template, 2 * (start + i), score_bin))
                    histogram[score_bin], hit_count = histogram[score_bin] + 1, hit_count + 1
                    while min_bin < _MAX_BIN and hit_count - histogram[min_bin] >= quota:
                        min_bin, hit_count = min_bin + 1, hit_count - histogram[min_bin]
                i = _find_next_hit(scores, i + 1, min_bin * _BIN_WIDTH)
    return [hit for hit in hits if hit[2] >= min_bin]


@inner_kernel
def _score_neighbourhood(
    features: _FeatureMap, bank: FilterBank, template: int, cell: int
) -> tuple[float, ...]:
    centre = left = right = up = down = splat(0)
    values, row_length = features.values, features.stride * LANES
    for k in range(np.uint64(bank.starts[template]), np.uint64(bank.starts[template + 1])):
        i = (cell + bank.cells[k, 0] * features.stride + bank.cells[k, 1]) * LANES
        weight = load(bank.weights, k * LANES)
        centre += load(values, i) * weight
        left += load(values, i - LANES) * weight
        right += load(values, i + LANES) * weight
        up += load(values, i - row_length) * weight
        down += load(values, i + row_length) * weight
    return reduce_sum(centre), reduce_sum(left), reduce_sum(right), reduce_sum(up), reduce_sum(down)


@inline_kernel
def _interpolate_peak(before: float, peak: float, after: float) -> tuple[float, float]:
    """Return the offset and score gain of a parabola's vertex, or a higher neighbour's offset."""
    if max(before, after) > peak:
        return (1.0 if after > before else -1.0), 0.0
    offset = (after - before) / (2 * (2 * peak - before - after) + 1e-6)
    return offset, offset * (after - before) / 4


@kernel
def _find_peaks(
    features: _FeatureMap, bank: FilterBank, cell_size: float, quota: int
) -> tuple[Array, ...]:
    """Climb from each prefilter hit to a local maximum of the full template's score."""
    hits, count = _run_prefilter(features, bank, quota), 0
    boxes, scores = np.empty((len(hits), 5)), np.empty(len(hits))
    views = np.empty(len(hits), np.intp)
    last_template = np.full(len(features.values), -1, np.int32)  # scored at each cell
    steps, size = (0, -1, 1, -features.stride, features.stride), COARSE_TEMPLATE_SIZE * cell_size
    for template, cell, _ in hits:
        while last_template[cell] != template:
            last_template[cell] = template
            neighbours, best = _score_neighbourhood(features, bank, template, cell), 0
            for direction in range(1, len(steps)):
                best = direction if neighbours[direction] > neighbours[best] else best
            if best and _is_valid_centre(features, bank, template, cell + steps[best]):
                cell += steps[best]
            elif neighbours[best] > _MIN_SCORE:
                centre, left, right, up, down = neighbours
                dx, x_gain = _interpolate_peak(left, centre, right)
                dy, y_gain = _interpolate_peak(up, centre, down)
                y, x = divmod(cell - _PADDING, features.stride)
                box, shape = boxes[count], bank.shapes[template]
                box[0], box[1] = (x + 0.5 + dx) * cell_size, (y - _PADDING + 0.5 + dy) * cell_size
                box[2], box[3], box[4] = shape[0] * size, shape[1] * size, shape[2]
                scores[count] = neighbours[best] if best else centre + x_gain + y_gain
                views[count], count = bank.views[template], count + 1
    return boxes[:count], views[:count], scores[:count]
