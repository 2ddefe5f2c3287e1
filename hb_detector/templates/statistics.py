"""Statistics of generic background images, which replace negative training examples.

scripts/make_statistics.py computes them.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.templates.windows import HogPca

STATISTICS_PATH = Path(__file__).with_name('generic.npz')


@dataclass(frozen=True, eq=False)
class BackgroundStatistics:
    """The moments of HOG cells, and a vocabulary of PHOW words."""

    hog_mean: Array  # (32,)
    hog_projection: Array  # (32, 16) principal components
    covariance: Array  # (33, 33, 16, 16) of the projected cells, by row and column offset
    phow_basis: Array  # (128, 16) principal components
    phow_words: Array  # (128, 16)

    @property
    def hog_pca(self) -> HogPca:
        """The projection that `covariance` refers to."""
        return HogPca(self.hog_mean, self.hog_projection)


@cache
def load_background_statistics() -> BackgroundStatistics:
    """Return the statistics installed with the package."""
    with np.load(STATISTICS_PATH) as arrays:
        return BackgroundStatistics(**arrays)
