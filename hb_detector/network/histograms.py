"""Hue histograms of crops. A frozen backbone alone generalises poorly between colours."""

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.jit import kernel

# These define what the verifier's weights mean.
RING_COUNT, HUE_BIN_COUNT, GREY_BIN_COUNT, PIXEL_STEP = 3, 12, 6, 3
HISTOGRAM_LENGTH = RING_COUNT * (HUE_BIN_COUNT + GREY_BIN_COUNT)


@kernel
def compute_hue_histograms(crops: Array) -> Array:
    """Return the root histograms of concentric square rings, for (n, side, side, 3) BGR crops.

    A pixel is shared between hue bins and brightness bins according to its saturation.
    """
    count, side = crops.shape[:2]
    histograms = np.zeros((count, RING_COUNT, HUE_BIN_COUNT + GREY_BIN_COUNT), np.float32)
    for index in range(count):
        for y in range(1, side, PIXEL_STEP):
            for x in range(1, side, PIXEL_STEP):
                ring = max(abs(2 * y - side), abs(2 * x - side)) * RING_COUNT // side
                bins, pixel = histograms[index, ring], crops[index, y, x]
                b, g, r = float(pixel[0]), float(pixel[1]), float(pixel[2])
                value = max(b, g, r)
                chroma = value - min(b, g, r) + 1e-3
                saturation = min(chroma / (0.3 * value + 30), 1.0)
                if value == r:
                    sextant = 6 + (g - b) / chroma
                else:
                    sextant = 2 + (b - r) / chroma if value == g else 4 + (r - g) / chroma
                hue, grey = sextant * HUE_BIN_COUNT / 6, value * (GREY_BIN_COUNT - 1) / 256
                bins[int(hue) % HUE_BIN_COUNT] += saturation * (1 - hue % 1)
                bins[int(hue + 1) % HUE_BIN_COUNT] += saturation * (hue % 1)
                bins[HUE_BIN_COUNT + int(grey)] += (1 - saturation) * (1 - grey % 1)
                bins[HUE_BIN_COUNT + int(grey) + 1] += (1 - saturation) * (grey % 1)
        for bins in histograms[index]:
            bins[:] = np.sqrt(bins / bins.sum())
    return histograms.reshape(count, HISTOGRAM_LENGTH)
