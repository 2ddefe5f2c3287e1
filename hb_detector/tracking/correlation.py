"""Track one object with a background-aware correlation filter, and report its confidence.

After Kiani Galoogahi, Fagg and Lucey (2017). The filter is solved by conjugate gradients from the
exact moments of all samples, at constant cost. Oriented boxes are arrays (cx, cy, w, h, angle).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from hb_detector.core.arrays import convert_to_bgr
from hb_detector.core.boxes import Array, Box, to_oriented_box
from hb_detector.features.colour import compute_colour_histograms
from hb_detector.features.pyramid import Pyramid
from hb_detector.templates.statistics import load_background_statistics
from hb_detector.templates.windows import Window, apply_box_deltas, compute_upright_boxes


@dataclass(frozen=True)
class FilterConfig:
    """Tuning constants of the correlation filter."""

    ridge: float = 0.02  # regularisation per cell of the search window
    target_std: float = 0.8  # of the Gaussian target response, in cells
    object_size: int = 10  # cells
    search_radius: int = 10  # cells on each side of the object
    learning_rate: float = 0.1  # weight of the newest frame in the moments
    colour_rate: float = 0.03  # its weight in the colour model
    anchor_weight: float = 0.15  # constant weight of the first frame, which limits drift
    min_colour_score: float = 0.5  # below this, the confidence is 0
    wide_scales: tuple[float, ...] = (0.85, 1.0, 1.18)  # of a wide search
    # per refinement round, the step's gain in x, y, size, aspect ratio and angle
    gains: tuple[tuple[float, ...], ...] = ((1, 1, 0.5, 0, 0), (1, 1, 1, 0.5, 0.5))


FILTER = FilterConfig()
_NEIGHBOUR_DELTAS = np.pad([(0.0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)], ((0, 0), (0, 3)))
_HISTOGRAM_REGION_COUNT = 4
# From BGR to two opponent colours and brightness, at about the scale of the HOG channels.
_OPPONENT_MATRIX = np.array([[0, -1, 1], [-1, 0.5, 0.5], [0.17, 0.17, 0.17]], np.float32).T / 128
_rfft, _irfft = partial(fft.rfft2, axes=(-3, -2)), partial(fft.irfft2, axes=(-3, -2))


class ColourPyramid:
    """The pyramids of a uint8 BGR or grey frame. `image` is always BGR."""

    def __init__(self, image: Array) -> None:
        self.image = np.array(convert_to_bgr(image), order='C')
        self.image.flags.writeable = False  # shares kernel signatures with the detector's frames
        self.height, self.width = image.shape[:2]
        self.pyramid = Pyramid.from_image(self.image)
        self._channels = [Pyramid.from_image(channel) for channel in cv2.split(self.image)]

    def extract_colour_windows(
        self, boxes: Array, inner: tuple[float, float], size: tuple[int, int]
    ) -> Array:
        """Return `Pyramid.extract_windows` in BGR."""
        return np.stack([c.extract_windows(boxes, inner, size) for c in self._channels], axis=3)

    def extract_features(self, boxes: Array, window: Window, size: tuple[int, int]) -> Array:
        """Return the (n, rows, columns, c) HOG and colour cells around (n, 5) oriented boxes."""
        statistics, inner = load_background_statistics(), (window.columns, window.rows)
        padded = size[0] + 2, size[1] + 2  # HOG drops the border cells
        hog = self.pyramid.extract_hog_windows(boxes, inner, padded, statistics.hog_mean)
        colours = self.extract_colour_windows(boxes, inner, size) - np.float32(128)
        return np.concatenate([statistics.hog_pca.project(hog), colours @ _OPPONENT_MATRIX], axis=3)


def compute_moments(cells: Array) -> Array:
    """Return the (h, w // 2 + 1, c, c + 1) normal equations of a centred (h, w, c) window.

    Each frequency has the autocorrelation matrix, then the cross-correlation with the target.
    """
    target = _make_gaussian(cells.shape[:2], FILTER.target_std).astype(np.float32)
    spectrum = _rfft(cells)
    factors = np.concatenate([spectrum.conj(), _rfft(target[..., None])], axis=2)
    return spectrum[..., :, None] * factors[..., None, :]


def solve_filter(moments: Array, mask: Array, weights: Array, step_count: int) -> Array:
    """Refine the (h, w, c) filter `weights`, which is zero outside the (h, w, 1) `mask`."""

    def apply_normal_matrix(vector: Array) -> Array:
        product = np.einsum('yxij,yxj->yxi', moments[..., :-1], _rfft(vector))
        return mask * _irfft(product, mask.shape[:2]) + FILTER.ridge * mask.size * vector

    residual = mask * _irfft(moments[..., -1], mask.shape[:2]) - apply_normal_matrix(weights)
    direction, error = residual, float(np.vdot(residual, residual))
    for _ in range(step_count):
        change = apply_normal_matrix(direction)
        length = error / (float(np.vdot(direction, change)) + 1e-20)
        weights, residual = weights + length * direction, residual - length * change
        previous_error, error = error, float(np.vdot(residual, residual))
        direction = residual + error / (previous_error + 1e-20) * direction
    return weights


def compute_responses(weights: Array, windows: Array) -> Array:
    """Return the filter's (n, h, w) responses to (n, h, w, c) windows. Shift 0 is at [0, 0]."""
    product = np.einsum('nyxc,yxc->nyx', _rfft(windows), _rfft(weights).conj())
    return fft.irfft2(product, weights.shape[:2])


class TrackState(NamedTuple):
    """The object's estimated location."""

    oriented_box: Array
    confidence: float  # 1 on the first frame; under about 0.2 on clutter

    @property
    def box(self) -> Box:
        """The upright bounding box."""
        return Box(*compute_upright_boxes(self.oriented_box[None])[0].tolist())


@dataclass(frozen=True, eq=False)
class CorrelationTracker:
    """Immutable correlation filter state. Retain an instance to roll back."""

    window: Window
    mask: Array  # (h, w, 1) over the search window: the object and a border of one cell
    moments: tuple[Array, Array]  # of the first frame, and the running mean
    colour_weights: tuple[Array, Array]  # likewise
    weights: Array  # (h, w, c) the filter
    oriented_box: Array  # at the last update
    initial_scores: Array  # `_score_cells` of the first frame

    @classmethod
    def from_box(cls, frame: ColourPyramid, box: Box) -> 'CorrelationTracker':
        """Train a filter on the object in `box`."""
        window = Window.from_aspect_ratio(box.w / box.h, FILTER.object_size)
        oriented_box, sides = np.array(to_oriented_box(box)), (window.rows, window.columns)
        padding = [(_choose_margin(side) - 1,) * 2 for side in sides]
        mask = np.pad(np.ones(np.add(sides, 2), np.float32), padding)[..., None]
        cells = frame.extract_features(oriented_box[None], window, mask.shape[1::-1])[0]
        moments, colours = compute_moments(cells), _fit_colour_weights(frame, oriented_box)
        weights = solve_filter(moments, mask, np.zeros_like(cells), step_count=30)
        scores = _score_cells(_crop_cells(weights, window), _crop_cells(cells, window)[None])
        state = (moments, moments), (colours, colours), weights, oriented_box
        return cls(window, mask, *state, np.maximum(scores, 1e-3))

    def locate_object(self, frame: ColourPyramid, box: Array, is_wide: bool = False) -> TrackState:
        """Search around the oriented `box`. A wide search also tries other scales."""
        best = self._find_peak(frame, box, FILTER.wide_scales if is_wide else (1.0,))
        for gains in FILTER.gains:
            best = self._refine_box(frame, best, gains)
        histogram = compute_colour_histograms(frame.image, best)[0]
        colour_score = min(float((np.array(self.colour_weights) @ histogram).max()), 1)
        total_score, centre_score = self._score_boxes(frame, best)[0].tolist()
        confidence = min(total_score * colour_score, centre_score)
        return TrackState(best[0], confidence if colour_score >= FILTER.min_colour_score else 0.0)

    def update_filter(
        self, frame: ColourPyramid, box: Array, weight: float
    ) -> 'CorrelationTracker':
        """Return the tracker trained on the oriented `box` too, with a `weight` of up to 1."""
        (first, mean), (first_colours, colours) = self.moments, self.colour_weights
        cells = frame.extract_features(box[None], self.window, self.mask.shape[1::-1])[0]
        mean = _blend_arrays(mean, compute_moments(cells), weight * FILTER.learning_rate)
        new_colours = _fit_colour_weights(frame, box)
        colours = _blend_arrays(colours, new_colours, weight * FILTER.colour_rate)
        anchored = _blend_arrays(mean, first, FILTER.anchor_weight)
        weights = solve_filter(anchored, self.mask, self.weights, step_count=3)
        state = (first, mean), (first_colours, colours), weights, box
        return CorrelationTracker(self.window, self.mask, *state, self.initial_scores)

    def _find_peak(self, frame: ColourPyramid, box: Array, scales: Sequence[float]) -> Array:
        """Return the (1, 5) box of the best response, in whole cells, favouring small shifts."""
        boxes = np.array([box * (1, 1, scale, scale, 1) for scale in scales])
        cells = frame.extract_features(boxes, self.window, self.mask.shape[1::-1])
        prior = _make_gaussian(self.mask.shape[:2], FILTER.search_radius)
        responses = compute_responses(self.weights, cells) * prior
        best, y, x = np.unravel_index(responses.argmax(), responses.shape)
        y_shifts, x_shifts = map(_list_shifts, prior.shape)
        delta = x_shifts[x] / self.window.columns, y_shifts[y] / self.window.rows, 0, 0, 0
        return apply_box_deltas(boxes[[best]], np.array([delta]))

    def _refine_box(self, frame: ColourPyramid, box: Array, gains: Sequence[float]) -> Array:
        """Step towards the vertex of a parabola along each of the five degrees of freedom."""
        steps = np.diag([0.4 / self.window.columns, 0.4 / self.window.rows, 0.05, -0.04, 0.06])
        steps[2, 3], steps[3, 2] = 0.05, 0.04
        deltas = np.vstack([np.zeros(5), steps, -steps])
        scores = self._score_boxes(frame, apply_box_deltas(box.repeat(len(deltas), axis=0), deltas))
        centre, plus, minus = np.split(scores[:, 0], [1, 6])
        vertices = (plus - minus) / (2 * np.maximum(2 * centre - plus - minus, 1e-3))
        return apply_box_deltas(box, (np.clip(vertices, -1.5, 1.5) * gains)[None] @ steps)

    def _score_boxes(self, frame: ColourPyramid, boxes: Array) -> Array:
        weights = _crop_cells(self.weights, self.window)
        cells = frame.extract_features(boxes, self.window, weights.shape[1::-1])
        return _score_cells(weights, cells) / self.initial_scores


def _score_cells(weights: Array, cells: Array) -> Array:
    """Return (n, 2): the total response, and that of the central HOG, which background lacks."""
    products = weights * cells
    hann_window = np.outer(*map(np.hanning, weights.shape[:2]))
    hog = products[..., : -len(_OPPONENT_MATRIX)].sum(axis=3)
    return np.column_stack([products.sum(axis=(1, 2, 3)), np.tensordot(hog, hann_window)])


def _fit_colour_weights(frame: ColourPyramid, box: Array) -> Array:
    """Return weights that score 1 on the box's histogram, and discount the colours around it."""
    boxes = apply_box_deltas(np.tile(box, (len(_NEIGHBOUR_DELTAS), 1)), _NEIGHBOUR_DELTAS)
    inside, *neighbours = compute_colour_histograms(frame.image, boxes)
    background = np.square(neighbours).reshape(-1, len(inside) // _HISTOGRAM_REGION_COUNT).mean(0)
    weights = inside**3 / (inside**2 + 2 * np.tile(background, _HISTOGRAM_REGION_COUNT) + 1e-9)
    return weights / (weights @ inside)


def _choose_margin(side: int) -> int:
    """Return the smallest search margin, in cells, that gives a fast FFT length."""
    margins = count(FILTER.search_radius)
    return next(m for m in margins if fft.next_fast_len(side + 2 * m) == side + 2 * m)


def _crop_cells(cells: Array, window: Window) -> Array:
    top, left = (_choose_margin(side) - 1 for side in (window.rows, window.columns))
    return cells[top:-top, left:-left]


def _blend_arrays(old: Array, new: Array, weight: float) -> Array:
    return old + weight * (new - old)


def _list_shifts(length: int) -> Array:
    return fft.fftfreq(length, 1 / length)


def _make_gaussian(shape: tuple[int, ...], std: float) -> Array:
    y_shifts, x_shifts = map(_list_shifts, shape)
    return np.exp(-(y_shifts[:, None] ** 2 + x_shifts**2) / (2 * std**2))
