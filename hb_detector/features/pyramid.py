"""A grey image pyramid, and bilinear sampling of resized images and oriented windows from it."""

import math
from typing import Any, NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.hog import CELL_SIZE, HOG_CHANNELS, compute_hog
from hb_detector.features.jit import inline_kernel, inner_kernel, kernel
from hb_detector.features.simd import LANES, convert, gather, load, rint, store

_RAMP = np.arange(LANES, dtype=np.float32)


class Pyramid(NamedTuple):
    """The octaves of an image. Each has half the previous size, rounded down."""

    pixels: Array  # uint8: the concatenated octaves, padded for out-of-range vector reads
    octaves: Array  # (n, 3) start, height and width

    @classmethod
    def from_image(cls, image: Array) -> 'Pyramid':
        """Build the pyramid of a C-contiguous uint8 image, grey or BGR."""
        flat = image.reshape(-1)
        flat.flags.writeable = False  # so that one kernel signature serves all images
        return cls(*_build_octaves(flat, *image.shape[:2]))

    @property
    def image(self) -> Array:
        """The full-resolution grey image."""
        _, height, width = self.octaves[0]
        return self.pixels[: height * width].reshape(height, width)

    def resize(self, scale: float) -> Array:
        """Return the image resized by the factor `scale`."""
        return resize_pyramid(self, float(scale), 0)[0]

    def extract_windows(
        self, boxes: Array, inner_size: tuple[float, float], size: tuple[int, int]
    ) -> Array:
        """Call `extract_windows` with sizes as (width, height) pairs."""
        return extract_windows(self, boxes, float(inner_size[0]), float(inner_size[1]), *size)

    def extract_hog_windows(
        self, boxes: Array, inner_size: tuple[float, float], size: tuple[int, int], fill_cell: Array
    ) -> Array:
        """Call `extract_hog_windows` with sizes as (columns, rows) pairs."""
        width, height = map(float, inner_size)
        return extract_hog_windows(self, boxes, width, height, *size, fill_cell)


@kernel
def _build_octaves(image: Array, height: int, width: int) -> tuple[Array, Array]:
    octaves, end = np.empty((int(np.log2(max(height, width))) + 1, 3), np.intp), 0
    for i in range(len(octaves)):
        octaves[i, 0], octaves[i, 1], octaves[i, 2] = end, max(height >> i, 1), max(width >> i, 1)
        end += octaves[i, 1] * octaves[i, 2]
    pixels = np.empty(end + width + 4, np.uint8)
    _convert_to_grey(image, pixels[: height * width])
    for i in range(1, len(octaves)):
        for y in range(octaves[i, 1]):
            upper = _get_row(pixels, octaves, i - 1, 2 * y)
            lower = _get_row(pixels, octaves, i - 1, 2 * y + 1)
            _downsample_rows(upper, lower, _get_row(pixels, octaves, i, y))
    return pixels, octaves


@inline_kernel
def _get_row(pixels: Array, octaves: Array, octave: int, y: int) -> Array:
    """Return row `y` of an octave, clamped to the last row."""
    start = octaves[octave, 0] + min(y, octaves[octave, 1] - 1) * octaves[octave, 2]
    return pixels[start : start + octaves[octave, 2]]


@inner_kernel
def _convert_to_grey(image: Array, out: Array) -> None:
    """Copy flat grey pixels, or convert BGR pixels with OpenCV's fixed-point weights."""
    if len(image) == len(out):
        for i in range(len(out)):
            out[i] = image[i]
    else:
        for i in range(len(out)):
            grey = 3735 * image[3 * i] + 19235 * image[3 * i + 1] + 9798 * image[3 * i + 2]
            out[i] = np.uint32(grey + 2**14) >> 15


@inner_kernel
def _downsample_rows(upper: Array, lower: Array, out: Array) -> None:
    if len(upper) == 1:
        out[0] = (upper[0] + lower[0] + 1) // 2
        return
    for x in range(len(out)):
        total = upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1]
        out[x] = np.uint16(total + 2) >> 2


@inline_kernel
def _interpolate(words: Any, bits: int, weight: Any) -> Any:
    """Interpolate linearly between the two lowest `bits`-wide fields of each word."""
    first = convert(words & 2**bits - 1, np.float32)
    return first + weight * (convert((words >> bits) & 2**bits - 1, np.float32) - first)


@inline_kernel
def _round_to_uint8(grey: Any) -> Any:
    return convert(convert(rint(grey), np.int32), np.uint8)


@inner_kernel
def _warp_window(
    pyramid: Pyramid, octave: int, centre: complex, x_step: complex, y_step: complex, width: int,
    height: int, out: Array,
) -> None:  # fmt: skip
    """Sample an octave bilinearly, with replicated borders. Writes up to 15 bytes past the window.

    `centre` and the steps between window pixels are x + iy, in full-resolution pixels.
    """
    pixels, scale = pyramid.pixels[pyramid.octaves[octave, 0] :], 0.5**octave
    rows, columns = pyramid.octaves[octave, 1], pyramid.octaves[octave, 2]
    x_step, y_step = x_step * scale, y_step * scale
    first = centre * scale - (0.5 + 0.5j) - x_step * (width - 1) / 2 - y_step * (height - 1) / 2
    for v in range(height):
        start, u = first + v * y_step, load(_RAMP, 0)
        for i in range(v * width, (v + 1) * width, LANES):
            x = min(max(u * x_step.real + start.real, 0), columns - 1)
            y = min(max(u * x_step.imag + start.imag, 0), rows - 1)
            left, top = convert(x, np.int32), convert(y, np.int32)
            indices, weight = top * columns + left, x - convert(left, np.float32)
            upper = _interpolate(gather(pixels, indices), 8, weight)
            lower = _interpolate(gather(pixels[columns:], indices), 8, weight)
            store(out, i, _round_to_uint8(upper + (y - convert(top, np.float32)) * (lower - upper)))
            u += LANES


@inline_kernel
def _select_octave(pyramid: Pyramid, log2_step: float) -> int:
    """Return floor(`log2_step`), clamped to the existing octaves."""
    return int(min(log2_step, len(pyramid.octaves) - 1)) if log2_step > 0 else 0


@inner_kernel
def _compute_samples(size: int, scale: float, border: int, starts: Array, weights: Array) -> None:
    """Write the source index and interpolation weight of each output pixel along one axis."""
    last = max(round(size * scale) - 1, 0)
    for i in range(len(starts)):
        x = min(max((min(max(i - border, 0), last) + 0.5) / scale - 0.5, 0), size - 1)
        starts[i], weights[i] = int(x), x - int(x)


@inner_kernel
def _blend_rows(upper: Array, lower: Array, weight: int, out: Array) -> None:
    for x in range(len(upper)):
        out[x] = upper[x] * (256 - weight) + lower[x] * weight


@kernel
def resize_pyramid(pyramid: Pyramid, scale: float, border: int) -> Array:
    """Return the image resized by `scale`, as (1, h, w), with `border` replicated pixels per side.

    Unlike `extract_windows`, it interpolates whole rows first, which halves the gathers.
    """
    octave, (pixels, octaves) = _select_octave(pyramid, -np.log2(scale)), pyramid
    rows, columns, scale = octaves[octave, 1], octaves[octave, 2], scale * 2**octave
    height, width = round(rows * scale) + 2 * border, round(columns * scale) + 2 * border
    tops, dy = np.empty(height, np.int32), np.empty(height, np.float32)
    lefts, dx = np.empty(width + LANES, np.int32), np.empty(width + LANES, np.float32)
    _compute_samples(rows, scale, border, tops, dy)
    _compute_samples(columns, scale, border, lefts, dx)
    out, line = np.empty(height * width + LANES, np.uint8), np.zeros(columns + 1, np.uint16)
    for y in range(height):
        upper = _get_row(pixels, octaves, octave, tops[y])
        lower = _get_row(pixels, octaves, octave, tops[y] + 1)
        _blend_rows(upper, lower, round(256 * dy[y]), line)
        for x in range(0, width, LANES):
            grey = _interpolate(gather(line, load(lefts, x)), 16, load(dx, x))
            store(out, y * width + x, _round_to_uint8(grey * (1 / 256)))
    return out[: height * width].reshape(1, height, width)


@inline_kernel
def compute_box_axes(
    boxes: Array, i: int, columns: float, rows: float
) -> tuple[complex, complex, complex]:
    """Return box i's centre, and the steps of a `columns` x `rows` grid over it, as x + iy."""
    rotation = complex(math.cos(boxes[i, 4]), -math.sin(boxes[i, 4]))
    centre = complex(boxes[i, 0], boxes[i, 1])
    return centre, rotation * (boxes[i, 2] / columns), rotation * (1j * boxes[i, 3] / rows)


@kernel
def extract_windows(
    pyramid: Pyramid, boxes: Array, inner_width: float, inner_height: float, width: int, height: int
) -> Array:
    """Return (n, height, width) uint8 windows, centred on (n, 5) oriented boxes.

    Each box maps to an axis-aligned box of the inner size. A negative box width mirrors it.
    """
    out = np.empty(len(boxes) * height * width + LANES, np.uint8)
    for i in range(len(boxes)):
        centre, x_step, y_step = compute_box_axes(boxes, i, inner_width, inner_height)
        octave = _select_octave(pyramid, 0.5 * np.log2(abs(x_step * y_step)) + 0.25)
        _warp_window(
            pyramid, octave, centre, x_step, y_step, width, height, out[i * height * width :]
        )
    return out[: len(boxes) * height * width].reshape(len(boxes), height, width)


@kernel
def extract_hog_windows(
    pyramid: Pyramid, boxes: Array, inner_width: float, inner_height: float, columns: int,
    rows: int, fill_cell: Array,
) -> Array:  # fmt: skip
    """Return the HOG of windows, sized in cells. Cells outside the image get `fill_cell`."""
    inner_size = inner_width * CELL_SIZE, inner_height * CELL_SIZE
    windows = extract_windows(pyramid, boxes, *inner_size, columns * CELL_SIZE, rows * CELL_SIZE)
    cells = compute_hog(windows)
    height, width = pyramid.octaves[0, 1], pyramid.octaves[0, 2]
    for i in range(len(boxes)):
        centre, x_step, y_step = compute_box_axes(boxes, i, inner_width, inner_height)
        for row in range(rows):
            for column in range(columns):
                u, v = column - (columns - 1) / 2, row - (rows - 1) / 2
                point = centre + x_step * u + y_step * v
                if not (0 <= point.real <= width and 0 <= point.imag <= height):
                    for k in range(HOG_CHANNELS):
                        cells[i, row, column, k] = fill_cell[k]
    return cells
