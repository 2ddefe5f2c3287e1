"""A class's appearance cues: PHOW prototypes (equation 8), and word and colour discriminants."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features import simd
from hb_detector.features.colour import COLOUR_HISTOGRAM_LENGTH, compute_colour_histograms
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.features.phow import compute_phow
from hb_detector.features.pyramid import Pyramid, extract_windows
from hb_detector.features.simd import LANES, allocate_aligned, convert, load, matmul_into

# Saved models depend on these.
BOX_SIDE, WINDOW_SIDE = 80, 98  # in pixels, after warping
TILES_PER_SIDE = 4  # spatial bins of a histogram
MAX_WORDS = 1024

_BATCH_SIZE = 32  # descriptors whose products fit in the L1 cache
_LANE_INDICES = np.arange(LANES, dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """PHOW visual words."""

    projection: Array  # (128, d) principal components of descriptors
    centroids: Array  # (words, d)

    @cached_property
    def _kernel_tables(self) -> tuple[Array, Array, Array]:
        half_norms = (self.centroids**2).sum(axis=1) / 2
        return self.projection, np.ascontiguousarray(self.centroids.T), half_norms

    def compute_histograms(self, frame: FrameFeatures, boxes: Array) -> tuple[Array, Array]:
        """Return the square roots of the word and colour histograms of (n, 5) boxes.

        The dot product of two is their Bhattacharyya coefficient, 1 - M in equation 8. Colour
        histograms are zero in a grey frame.
        """
        words = _compute_word_histograms(frame.pyramid, boxes, *self._kernel_tables)
        if frame.colour_image is None:
            return words, np.zeros((len(boxes), COLOUR_HISTOGRAM_LENGTH), np.float32)
        return words, compute_colour_histograms(frame.colour_image, boxes)


@kernel
def _compute_word_histograms(
    pyramid: Pyramid, boxes: Array, basis: Array, words: Array, half_norms: Array
) -> Array:
    out = np.zeros((len(boxes), TILES_PER_SIDE, TILES_PER_SIDE, len(half_norms)), np.float32)
    projected = allocate_aligned(_BATCH_SIZE * basis.shape[1], np.float32).reshape(_BATCH_SIZE, -1)
    products = allocate_aligned(_BATCH_SIZE * len(half_norms), np.float32).reshape(_BATCH_SIZE, -1)
    side = float(BOX_SIDE)
    windows = extract_windows(pyramid, boxes, side, side, WINDOW_SIDE, WINDOW_SIDE)
    for i in range(len(boxes)):
        centres, descriptors = compute_phow(windows[i])
        for start in range(0, len(centres), _BATCH_SIZE):
            batch = centres[start : start + _BATCH_SIZE]
            matmul_into(descriptors[start:], basis, projected[: len(batch)])
            matmul_into(projected, words, products[: len(batch)])
            for n in range(len(batch)):
                word = _find_nearest_word(products[n], half_norms)
                _add_word(batch[n, 0], batch[n, 1], word, 1 / len(centres), out[i])
    return np.sqrt(out.reshape(len(boxes), TILES_PER_SIDE * TILES_PER_SIDE * len(half_norms)))


@inner_kernel
def _find_nearest_word(products: Array, half_norms: Array) -> int:
    """Take the argmax of `products - half_norms`, with the index packed into the low bits."""
    best, lane_indices = convert(simd.splat(0), np.int32), load(_LANE_INDICES, 0)
    for i in range(0, len(half_norms), LANES):
        similarity = convert((load(products, i) - load(half_norms, i) + 2) * 2**16, np.int32)
        best = max(best, similarity * MAX_WORDS + lane_indices + i)
    return min(int(simd.reduce_max(best)) % MAX_WORDS, len(half_norms) - 1)


@inline_kernel
def _convert_to_tiles(position: float) -> float:
    position = ((position - (WINDOW_SIDE - 1) / 2) / BOX_SIDE + 0.5) * TILES_PER_SIDE - 0.5
    return min(max(position, 0), TILES_PER_SIDE - 1)


@inner_kernel
def _add_word(x_pixels: float, y_pixels: float, word: int, weight: float, out: Array) -> None:
    """Distribute `weight` bilinearly over the four nearest tiles."""
    x, y = _convert_to_tiles(x_pixels), _convert_to_tiles(y_pixels)
    left, top = min(int(x), TILES_PER_SIDE - 2), min(int(y), TILES_PER_SIDE - 2)
    for row, row_weight in ((top, weight * (top + 1 - y)), (top + 1, weight * (y - top))):
        out[row, left, word] += row_weight * (left + 1 - x)
        out[row, left + 1, word] += row_weight * (x - left)


@dataclass(frozen=True, eq=False)
class AppearanceModel:
    """The prototypes H_a of equation 8, and linear discriminants against hard negatives."""

    vocabulary: Vocabulary
    prototypes: Array  # (n, length) float16 word histograms of the examples
    background_mean: Array  # (length,) of the negatives; subtracted from the prototypes
    word_weights: Array  # (length,)
    colour_weights: Array  # (COLOUR_HISTOGRAM_LENGTH,)

    @cached_property
    def _word_filters(self) -> Array:
        centred = self.prototypes - self.background_mean
        return np.vstack([self.word_weights, centred]).astype(np.float32)

    def compute_cues(self, words: Array, colours: Array) -> Array:
        """Return (n, 3) for n histograms: best prototype similarity, word score, colour score."""
        return _compute_cues(words, colours, self._word_filters, self.colour_weights)


@kernel
def _compute_cues(words: Array, colours: Array, filters: Array, colour_weights: Array) -> Array:
    out = np.empty((len(words), 3))
    for i in range(len(words)):
        out[i, 0], out[i, 1] = -np.inf, _compute_dot(words[i], filters[0])
        for row in range(1, len(filters)):
            out[i, 0] = max(out[i, 0], _compute_dot(words[i], filters[row]))
        has_colour = _compute_dot(colours[i], colours[i]) != 0
        out[i, 2] = _compute_dot(colours[i], colour_weights) if has_colour else np.nan
    return out


@inner_kernel
def _compute_dot(first: Array, second: Array) -> float:
    product = np.float32(0)
    for k in range(len(first)):
        product += first[k] * second[k]
    return float(product)
