"""Compute the background statistics from varied images that contain no object of interest.

scripts/run python scripts/make_statistics.py IMAGE_DIRECTORY [-o FILE.npz]

Existing models are not affected: each stores the statistics that it uses.
"""

import argparse
import io
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans

from hb_detector.core.boxes import Array
from hb_detector.core.errors import HbError, LearnError
from hb_detector.core.output import write_atomically
from hb_detector.features.frame import FrameFeatures
from hb_detector.features.hog import CELL_SIZE, HOG_CHANNELS, compute_hog
from hb_detector.features.phow import compute_phow
from hb_detector.features.pyramid import Pyramid
from hb_detector.features.simd import LANES
from hb_detector.sources.spec import open_source
from hb_detector.templates.statistics import STATISTICS_PATH, BackgroundStatistics


@dataclass(frozen=True)
class StatisticsConfig:
    """Estimation of the background statistics."""

    image_sizes: tuple[int, ...] = (400, 283, 200, 141)  # square roots of areas, in pixels
    min_image_side: int = 10  # in cells
    max_cell_offset: int = 16  # largest offset with a covariance block
    descriptors_per_image: int = 100  # PHOW descriptors sampled at each size
    word_count: int = 128  # size of the PHOW vocabulary
    word_length: int = 16  # principal components per word


STATISTICS = StatisticsConfig()


def compute_background_statistics(images: Iterable[Array], seed: int = 0) -> BackgroundStatistics:
    """Estimate statistics from (h, w) uint8 images and their mirror images, at several sizes."""

    random, maps, samples = np.random.default_rng(seed), [], []
    for image in images:
        for pyramid in (Pyramid.from_image(image), Pyramid.from_image(image[:, ::-1].copy())):
            for size in STATISTICS.image_sizes:
                resized = pyramid.resize(min(size / np.sqrt(image.size), 1))
                if min(resized.shape) > STATISTICS.min_image_side * CELL_SIZE:
                    maps.append(compute_hog(resized[None])[0, 1:-1, 1:-1])
                    shuffled = random.permutation(compute_phow(resized)[1])
                    samples += list(shuffled[: STATISTICS.descriptors_per_image])
    if len(samples) < (min_count := 10 * STATISTICS.word_count):
        raise LearnError(
            f'Too few images for background statistics: they yield {len(samples)} descriptors; '
            f'expected at least {min_count}. Provide 100 or more varied images.'
        )
    descriptors = np.array(samples)
    basis = _compute_principal_components(descriptors, STATISTICS.word_length)
    kmeans = KMeans(STATISTICS.word_count, n_init=1, max_iter=50, random_state=seed)
    words = kmeans.fit(descriptors @ basis).cluster_centers_
    return BackgroundStatistics(*_compute_moments(maps), basis, words)


def _compute_principal_components(rows: Array, count: int) -> Array:
    return np.linalg.eigh(np.cov(rows.T))[1][:, ::-1][:, :count]


def _compute_moments(maps: list[Array]) -> tuple[Array, Array, Array]:
    """Return the mean cell, the principal components, and their covariance at each offset.

    Normalising by the cell count, not each offset's pair count, keeps it positive definite.
    """
    cells = np.concatenate([hog.reshape(-1, HOG_CHANNELS) for hog in maps])
    mean, projection = cells.mean(axis=0, dtype=float), _compute_principal_components(cells, LANES)
    radius = STATISTICS.max_cell_offset
    blocks = np.zeros((2 * radius + 1, 2 * radius + 1, LANES, LANES))
    for hog in maps:
        features = ((hog - mean) @ projection).astype(np.float32)
        padded = np.pad(features, ((0, radius), (0, radius), (0, 0)))
        flat, length = padded.reshape(-1, LANES), len(hog) * padded.shape[1] - radius
        for dy, dx in np.ndindex(radius + 1, 2 * radius + 1):
            shift = dy * padded.shape[1] + dx - radius
            if shift >= 0:
                blocks[radius + dy, dx] += flat[:length].T @ flat[shift : shift + length]
    blocks[radius, radius] /= 2
    return mean, projection, (blocks + blocks[::-1, ::-1].transpose(0, 1, 3, 2)) / len(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('image_directory', type=Path)
    parser.add_argument(
        '-o', '--output', type=Path, default=STATISTICS_PATH, help="the package's by default"
    )
    arguments = parser.parse_args()
    with open_source(arguments.image_directory) as source:
        statistics = compute_background_statistics(
            FrameFeatures(frame.read()).pyramid.image for frame in source
        )
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **{k: v.astype(np.float32) for k, v in asdict(statistics).items()})
    write_atomically(arguments.output, buffer.getvalue())
    print(f'Wrote {arguments.output}')


if __name__ == '__main__':
    try:
        main()
    except HbError as error:
        sys.exit(str(error))
