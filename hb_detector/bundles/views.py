"""A class's views (the paper's tau), and the two-fan distributions of their parts (section 3.1)."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hb_detector.bundles.config import PARSING
from hb_detector.bundles.two_fan import MISSING, TwoFans, compute_relations
from hb_detector.core.boxes import Array
from hb_detector.features.hog_bundles import HEIGHT, THETA, WIDTH, X, Y
from hb_detector.templates.alignment import PackedTemplates, Template
from hb_detector.templates.windows import HogPca, Window


@dataclass(frozen=True, eq=False)
class Shape:
    """P(W | Lambda) of equation 1 for M parts, with K alternative reference pairs."""

    part_layout: Array  # (M, 6) the parts as bundles, on an object of size 1 centred on the origin
    reference_pairs: Array  # (K, 2) part indices
    relation_stds: Array  # (K, M, 5) sigma of r, phi, theta, f_h and f_w (equation 3)
    max_part_scores: Array  # (K, M) log-likelihood ratios at the means

    @classmethod
    def from_fixed_stds(cls, layout: Array, pairs: Array | None = None) -> 'Shape':
        """Return the paper's model, with fixed sigma. Parts 0 and 1 are the default pair."""
        pairs = np.array([[0, 1]]) if pairs is None else pairs
        max_scores = np.full((len(pairs), len(layout)), PARSING.max_part_score)
        return cls(layout, pairs, np.tile(PARSING.fixed_stds, (*max_scores.shape, 1)), max_scores)

    @cached_property
    def fans(self) -> TwoFans:
        """The tables for inference."""
        layout, pairs, stds = self.part_layout, self.reference_pairs, self.relation_stds
        means = np.stack([compute_relations(layout, *pair) for pair in pairs.tolist()])
        max_errors = np.sqrt(2 * self.max_part_scores)[..., None] * stds
        r, max_r_error, max_phi_error = means[..., 0], max_errors[..., 0], max_errors[..., 1]
        radii = np.maximum(max_r_error, np.sqrt(r * (r + max_r_error)) * max_phi_error)
        return TwoFans(layout, pairs, means, stds, self.max_part_scores, radii)

    @cached_property
    def max_score(self) -> float:
        """The score of a perfect parse, averaged over the fans. The first part has no gain."""
        first = np.take_along_axis(self.max_part_scores, self.reference_pairs[:, :1], axis=1)
        return float((self.max_part_scores.sum(axis=1) - first[:, 0]).mean())

    def normalise_scores(self, scores: Any) -> Any:
        """Make parse scores comparable between shapes with different part counts."""
        root = math.sqrt(self.max_score)
        return scores / root - PARSING.min_score_fraction * root

    def mirror(self) -> 'Shape':
        """Return the shape flipped horizontally."""
        layout = self.part_layout.copy()
        layout[:, X] *= -1
        layout[:, THETA] = -layout[:, THETA] % math.pi
        return replace(self, part_layout=layout)

    def fit_similarity(self, bundles: Array, matches: Array) -> tuple[Array, Array]:
        """Fit a similarity transform to each of (n, M) matches by least squares.

        Returns complex (n,) centres and factors: a part at p maps to centre + factor * p.
        """
        is_visible = matches != MISSING
        weights = is_visible / is_visible.sum(axis=1, keepdims=True)
        model, image = get_centres(self.part_layout), get_centres(bundles)[matches]
        model_mean, image_mean = weights @ model, (weights * image).sum(axis=1)
        centred = model - model_mean[:, None]
        factors = (weights * image * centred.conj()).sum(axis=1)
        factors /= (weights * np.abs(centred) ** 2).sum(axis=1)
        return image_mean - factors * model_mean, factors


def get_centres(bundles: Array) -> Array:
    """Return the centres of (..., 6) bundles as complex numbers."""
    return bundles[..., X] + 1j * bundles[..., Y]


def transform_bundles(bundles: Array, factor: complex, shift: complex = 0) -> Array:
    """Return (n, 6) bundles after the similarity transform from p to shift + factor * p."""
    out, centres = bundles.copy(), shift + factor * get_centres(bundles)
    out[:, X], out[:, Y] = centres.real, centres.imag
    out[:, THETA] = (out[:, THETA] + np.angle(factor)) % math.pi
    out[:, [HEIGHT, WIDTH]] *= abs(factor)
    return out


@dataclass(frozen=True, eq=False)
class View:
    """One viewpoint. Detections number view i as 2i, and its mirror image as 2i + 1."""

    window: Window  # the grid for parsing
    shape: Shape
    mean_image: Array | None  # of the examples' windows, in BGR; None without the crops file
    example_count: int
    template: Template | None  # None under the paper's preset
    coarse_templates: Array | None  # likewise; see `train_coarse_templates`


@dataclass(frozen=True, eq=False)
class ViewSet:
    """The views of one class, and the HOG projection that their templates use."""

    views: tuple[View, ...]
    hog_pca: HogPca

    @property
    def has_templates(self) -> bool:
        """False under the paper's preset."""
        return self.views[0].template is not None

    @cached_property
    def templates(self) -> PackedTemplates:
        """The fine templates. Requires `has_templates`."""
        templates = [view.template for view in self.views if view.template]
        return PackedTemplates.from_templates(templates, self.hog_pca)

    @cached_property
    def unit_sides(self) -> Array:
        """(views, 2) width and height of an object of size 1."""
        windows = [view.window for view in self.views]
        return np.array([(w.columns / w.size, w.rows / w.size) for w in windows])
