"""Fit the hierarchy's background density to a directory of varied images.

scripts/run python scripts/make_background.py DIRECTORY

Existing models keep their own copy, so their `classify` scores are not comparable with new models'.
"""

import sys
from collections.abc import Iterable
from dataclasses import asdict

import numpy as np
from sklearn.mixture import GaussianMixture

from hb_detector.features.frame import FrameFeatures
from hb_detector.features.interest_points import detect_interest_points
from hb_detector.hierarchy.examples import BACKGROUND_MODEL_PATH, EXAMPLES
from hb_detector.hierarchy.search import resize_to_area
from hb_detector.hierarchy.tree import DESCRIPTOR_LENGTH, BackgroundModel
from hb_detector.sources.spec import open_source

COMPONENT_COUNT = 64  # M, of the background mixture


def fit_background_model(frames: Iterable[FrameFeatures]) -> BackgroundModel:
    """Fit PCA whitening and a Gaussian mixture to the SIFT descriptors of `frames`."""
    resized = (resize_to_area(frame, EXAMPLES.image_size) for frame in frames)
    descriptors = np.concatenate([detect_interest_points(frame).descriptors for frame in resized])
    values, vectors = np.linalg.eigh(np.cov(descriptors.T))
    basis = np.fliplr(vectors / np.sqrt(values))[:, :DESCRIPTOR_LENGTH].astype(np.float32, 'C')
    whitened = descriptors @ basis
    mean = whitened.mean(axis=0)
    mixture = GaussianMixture(
        COMPONENT_COUNT, covariance_type='diag', tol=0.01, random_state=0
    ).fit((whitened - mean).astype(float))
    return BackgroundModel(mean, basis, mixture.weights_, mixture.means_, mixture.covariances_)


if __name__ == '__main__':
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with open_source(sys.argv[1]) as source:
        frames = (FrameFeatures(frame.read()) for frame in source)
        np.savez(BACKGROUND_MODEL_PATH, **asdict(fit_background_model(frames)))
    print(f'Wrote {BACKGROUND_MODEL_PATH}')
