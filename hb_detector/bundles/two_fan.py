"""Exact inference in the two-fan model (equations 1 to 6).

Parts are independent given the reference pair, so dynamic programming tries each pair of bundles
(`first`, `second`) and selects each part's best bundle separately. A part's gain is its
log-likelihood ratio against the background. A part with no positive gain is missing.
"""

import math
from typing import NamedTuple

import numpy as np

from hb_detector.bundles.config import PARSING
from hb_detector.core.boxes import Array
from hb_detector.features.hog_bundles import HEIGHT, THETA, UNIFORM, WIDTH, X, Y
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel

MISSING = -1

_ROTATION_TOLERANCE = PARSING.reference_rotation_tolerance
_SCALE_TOLERANCE = PARSING.reference_scale_tolerance


class TwoFans(NamedTuple):
    """K two-fans over the same M parts, in the layout that the kernels read. See `Shape`."""

    layout: Array  # (M, 6)
    pairs: Array  # (K, 2)
    means: Array  # (K, M, 5) mu of equation 3
    stds: Array  # (K, M, 5) sigma of equation 3
    max_gains: Array  # (K, M)
    radii: Array  # (K, M) distance from the mean position, over r_2, beyond which gains are < 0


class SearchRange(NamedTuple):
    """The support of the uniform P(w_1) and P(r_2), in radians and the bundles' length unit."""

    min_size: float
    max_size: float
    max_rotation: float
    centre: complex = 0j
    radius: float = math.inf  # maximum distance of the object from `centre`

    @classmethod
    def from_window(cls, size: float, centre: complex, max_rotation: float) -> 'SearchRange':
        """Return the range around an object of known size and centre."""
        low, high = PARSING.scale_range
        return cls(low * size, high * size, max_rotation, centre, PARSING.max_offset * size)


class Parses(NamedTuple):
    """n configurations W of M parts."""

    scores: Array  # (n,)
    fans: Array  # (n,) indices of the reference pairs
    matches: Array  # (n, M) index of each part's bundle, or MISSING
    gains: Array  # (n, M) terms of the score


class _Grid(NamedTuple):
    """A spatial index of square buckets, in row-major order."""

    starts: Array  # index of each bucket's first bundle
    origin: complex
    side: float
    columns: int
    rows: int


class _Workspace(NamedTuple):
    bundles: Array  # sorted by bucket
    grid: _Grid
    fans: TwoFans
    min_pair_gain: float
    matches: Array  # (M,) of the last parse that `_complete_parse` evaluated
    gains: Array  # (M,) likewise


def find_all_parses(bundles: Array, fans: TwoFans, limits: SearchRange, min_score: float) -> Parses:
    """Return the best parse per fan and first reference bundle, among (n, 6) `bundles`.

    A parse must exceed `min_score` (equation 6), and its pair needs a positive gain (equation 7).
    """
    return Parses(*_find_parses(bundles, fans, limits, float(min_score), False))


def find_best_parse(bundles: Array, fans: TwoFans, limits: SearchRange) -> Parses:
    """Return the best parse (equation 5), or none if no reference pair is within `limits`."""
    return Parses(*_find_parses(bundles, fans, limits, -math.inf, True))


@inline_kernel
def _wrap_angle(angle: float, period: float) -> float:
    return angle - period * math.floor(angle / period + 0.5)


@inline_kernel
def _get_centre(bundles: Array, i: int) -> complex:
    return complex(bundles[i, X], bundles[i, Y])


@inline_kernel
def _square_norm(z: complex) -> float:
    return z.real * z.real + z.imag * z.imag


@inline_kernel
def _compute_relation(bundles: Array, first: int, second: int, i: int) -> tuple[float, ...]:
    baseline = _get_centre(bundles, second) - _get_centre(bundles, first)
    offset = (_get_centre(bundles, i) - _get_centre(bundles, first)) * baseline.conjugate()
    if i == second:
        phi = math.atan2(baseline.imag, baseline.real) - bundles[first, THETA]
    else:
        phi = math.atan2(offset.imag, offset.real)
    r = math.sqrt(_square_norm(offset)) / _square_norm(baseline)
    theta, first_height = bundles[i, THETA] - bundles[first, THETA], bundles[first, HEIGHT]
    return r, phi, theta, bundles[i, HEIGHT] / first_height, bundles[i, WIDTH] / first_height


@kernel
def compute_relations(bundles: Array, first: int, second: int) -> Array:
    """Return (n, 5): each bundle's r, phi, theta, f_h and f_w relative to a pair (equation 3).

    phi is measured from the line to `second`, whose own phi is measured from theta_1.
    """
    out = np.empty((len(bundles), 5))
    for i in range(len(bundles)):
        for column, value in enumerate(_compute_relation(bundles, first, second, i)):
            out[i, column] = value
    return out


@inner_kernel
def _compute_gain(
    bundles: Array, first: int, second: int, i: int, fans: TwoFans, k: int, part: int
) -> float:
    """Return log P(w_i | w_1, w_2) - log P_B(w_i), for bundle `i` as `part` of fan `k`."""
    r, phi, theta, height, width = _compute_relation(bundles, first, second, i)
    means, stds = fans.means, fans.stds
    phi = _wrap_angle(phi - means[k, part, 1], math.pi if i == second else 2 * math.pi)
    energy = ((r - means[k, part, 0]) / stds[k, part, 0]) ** 2 + (phi / stds[k, part, 1]) ** 2
    energy += (_wrap_angle(theta - means[k, part, 2], math.pi) / stds[k, part, 2]) ** 2
    energy += ((height - means[k, part, 3]) / stds[k, part, 3]) ** 2
    energy += ((width - means[k, part, 4]) / stds[k, part, 4]) ** 2
    return fans.max_gains[k, part] - energy / 2


@kernel
def _build_grid(bundles: Array, side: float) -> tuple[Array, _Grid]:
    """Return the permutation that sorts `bundles` by bucket (a counting sort), and the grid."""
    x, y = bundles[:, X], bundles[:, Y]
    left, top = x.min(), y.min()
    columns, rows = int((x.max() - left) / side) + 1, int((y.max() - top) / side) + 1
    buckets, starts = np.empty(len(bundles), np.intp), np.zeros(columns * rows + 2, np.intp)
    for i in range(len(bundles)):
        buckets[i] = int((y[i] - top) / side) * columns + int((x[i] - left) / side)
        starts[buckets[i] + 2] += 1
    order, starts = np.empty(len(bundles), np.intp), np.cumsum(starts)
    for i in range(len(bundles)):
        order[starts[buckets[i] + 1]] = i
        starts[buckets[i] + 1] += 1
    return order, _Grid(starts, complex(left, top), side, columns, rows)


@inline_kernel
def _find_buckets(grid: _Grid, centre: complex, radius: float) -> tuple[range, int, int]:
    """Cover a disc. Return the first bucket of each row, and a half-open range of columns."""
    offset, span = centre - grid.origin, radius / grid.side
    x, y = offset.real / grid.side, offset.imag / grid.side
    top, bottom = min(max(y - span, 0), grid.rows), min(max(y + span + 1, 0), grid.rows)
    left, right = min(max(x - span, 0), grid.columns), min(max(x + span + 1, 0), grid.columns)
    rows = range(int(top) * grid.columns, int(bottom) * grid.columns, grid.columns)
    return rows, int(left), int(right)


@inline_kernel
def _match_part(work: _Workspace, k: int, first: int, second: int, part: int) -> tuple[int, float]:
    """Return the bundle that minimises E(w_1, w_2, w_part) in fan `k`, and its gain."""
    bundles, fans, layout = work.bundles, work.fans, work.fans.layout
    start, model_start = _get_centre(bundles, first), _get_centre(layout, fans.pairs[k, 0])
    baseline = _get_centre(bundles, second) - start
    model_baseline = _get_centre(layout, fans.pairs[k, 1]) - model_start
    offset = (_get_centre(layout, part) - model_start) * model_baseline.conjugate()
    expected = start + baseline * offset * (1 / _square_norm(model_baseline))
    radius = fans.radii[k, part] * math.sqrt(_square_norm(baseline))
    theta = bundles[first, THETA] + fans.means[k, part, 2]
    max_squared_angle = 2 * fans.max_gains[k, part] * fans.stds[k, part, 2] ** 2
    best, best_gain = MISSING, 0.0
    rows, left, right = _find_buckets(work.grid, expected, radius)
    for row in rows:
        for i in range(work.grid.starts[row + left], work.grid.starts[row + right]):
            is_valid = _square_norm(_get_centre(bundles, i) - expected) <= radius * radius
            is_valid &= _wrap_angle(bundles[i, THETA] - theta, math.pi) ** 2 <= max_squared_angle
            is_valid &= bundles[i, UNIFORM] == layout[part, UNIFORM]
            if is_valid & (i != first) & (i != second):
                gain = _compute_gain(bundles, first, second, i, fans, k, part)
                if gain > best_gain:
                    best, best_gain = i, gain
    return best, best_gain


@inner_kernel
def _complete_parse(work: _Workspace, k: int, first: int, second: int, min_score: float) -> float:
    """Write a pair's best parse to `work`. Return its score, or -inf if a bound prunes it."""
    fans, matches, gains = work.fans, work.matches, work.gains
    part1, part2 = fans.pairs[k, 0], fans.pairs[k, 1]
    matches[part1], matches[part2] = first, second
    gains[part1] = 0
    gains[part2] = _compute_gain(work.bundles, first, second, second, fans, k, part2)
    if gains[part2] <= work.min_pair_gain:
        return -math.inf
    upper_bound = gains[part2] - fans.max_gains[k, part1] - fans.max_gains[k, part2]
    for part in range(len(matches)):
        upper_bound += fans.max_gains[k, part]
    for part in range(len(matches)):
        if upper_bound <= min_score:
            return -math.inf
        if part != part1 and part != part2:
            matches[part], gains[part] = _match_part(work, k, first, second, part)
            upper_bound += gains[part] - fans.max_gains[k, part]
    return upper_bound


@inline_kernel
def _is_valid_first(bundles: Array, i: int, layout: Array, part: int, limits: SearchRange) -> bool:
    size = bundles[i, HEIGHT] / layout[part, HEIGHT]
    rotation = abs(_wrap_angle(bundles[i, THETA] - layout[part, THETA], math.pi))
    return (
        bundles[i, UNIFORM] == layout[part, UNIFORM]
        and rotation <= limits.max_rotation + _ROTATION_TOLERANCE
        and limits.min_size / _SCALE_TOLERANCE <= size <= limits.max_size * _SCALE_TOLERANCE
    )


@inline_kernel
def _is_searched(
    factor: complex, start: complex, model_start: complex, limits: SearchRange
) -> bool:
    """Test the similarity transform with `factor` that maps `model_start` to `start`."""
    size = math.sqrt(_square_norm(factor))
    return (
        limits.min_size <= size <= limits.max_size
        and (limits.max_rotation >= math.pi or factor.real >= size * math.cos(limits.max_rotation))
        and _square_norm(start - factor * model_start - limits.centre) <= limits.radius**2
    )


@inner_kernel
def _find_second(
    work: _Workspace, k: int, first: int, limits: SearchRange, min_score: float
) -> tuple[int, float]:
    """Return the best second reference bundle above `min_score`, or MISSING, and its score."""
    bundles, layout, part2 = work.bundles, work.fans.layout, work.fans.pairs[k, 1]
    start, model_start = _get_centre(bundles, first), _get_centre(layout, work.fans.pairs[k, 0])
    baseline, best = _get_centre(layout, part2) - model_start, MISSING
    mean_size = (limits.min_size + limits.max_size) / 2
    max_error = limits.max_size - mean_size + limits.max_size * min(limits.max_rotation, 2.0)
    expected, radius = start + baseline * mean_size, abs(baseline) * max_error
    rows, left, right = _find_buckets(work.grid, expected, radius)
    for row in rows:
        for second in range(work.grid.starts[row + left], work.grid.starts[row + right]):
            is_same_type = bundles[second, UNIFORM] == layout[part2, UNIFORM]
            offset = _get_centre(bundles, second) - start
            factor = offset * baseline.conjugate() * (1 / _square_norm(baseline))
            if is_same_type and _is_searched(factor, start, model_start, limits):
                score = _complete_parse(work, k, first, second, min_score)
                if score > min_score:
                    best, min_score = second, score
    return best, min_score


@kernel
def _find_parses(
    bundles: Array, fans: TwoFans, limits: SearchRange, min_score: float, best_only: bool
) -> tuple[Array, Array, Array, Array]:
    capacity = 2 if best_only else len(bundles) * len(fans.pairs) + 1  # the last row is scratch
    scores, fan_indices, count = np.empty(capacity), np.empty(capacity, np.intp), 0
    matches = np.empty((capacity, len(fans.layout)), np.intp)
    gains = np.empty(matches.shape)
    if len(bundles) < 2:
        return scores[:0], fan_indices[:0], matches[:0], gains[:0]
    order, grid = _build_grid(bundles, limits.max_size / 8)
    min_pair_gain = -math.inf if best_only else 0.0
    work = _Workspace(bundles[order], grid, fans, min_pair_gain, matches[-1], gains[-1])
    for k, first in np.ndindex(len(fans.pairs), len(bundles)):
        if not _is_valid_first(work.bundles, first, fans.layout, fans.pairs[k, 0], limits):
            continue
        second, score = _find_second(work, k, first, limits, min_score)
        if second != MISSING:
            row = 0 if best_only else count
            _complete_parse(work, k, first, second, -math.inf)
            for part, i in enumerate(work.matches):
                matches[row, part] = MISSING if i == MISSING else order[i]
                gains[row, part] = work.gains[part]
            scores[row], fan_indices[row], count = score, k, row + 1
            min_score = score if best_only else min_score
    return scores[:count], fan_indices[:count], matches[:count], gains[:count]
