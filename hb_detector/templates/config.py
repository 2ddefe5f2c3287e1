"""The tuning constants of each stage. Template scores are in stds of generic background.

Kernel modules must import these instances by name, so that an edit here renews their cache.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ClusteringConfig:
    """View clustering and registration. Costs are in units of cosine similarity."""

    max_view_count: int = 8  # without mirror images
    box_diagonal: int = 11  # in cells; unlike the sides, it hardly depends on the rotation
    covariance_ridge: float = 0.5  # as in `TemplateConfig`
    iteration_count: int = 4  # of k-means
    view_cost: float = 0.004  # per view
    mirror_cost: float = 0.01  # per mirrored example
    rotation_cost: float = 0.025  # per unit of a rotation's negative log frequency
    small_sample_cost: float = 0.15  # added to rotation_cost, divided by the example count
    singleton_similarity: float = 0.05  # assigned to the only example of a view
    rotation_quantile: float = 0.9  # of the absolute angles, which defines the rotation range
    max_rotation_range: float = math.radians(100)  # a wider range counts as a full circle
    min_rigid_similarity: float = 0.65  # about 0.8 for a rigid view, up to 0.5 for mixed views
    registration_size: int = 7  # object size, in cells
    registration_steps: tuple[float, ...] = (0.12, 0.12, 0.08, 0.08, 0.04, 0.02)  # box deltas
    box_fit_ridge: float = 0.1  # weight of the box delta among the residuals


@dataclass(frozen=True)
class TemplateConfig:
    """Template training, alignment and occlusion detection."""

    fine_size: int = 12  # object size in a fine template, in cells
    coarse_context: float = 0.5  # margin around the box in a coarse template, in cells
    covariance_ridge: float = 0.2  # added to the diagonal, as a fraction of its mean
    min_reliability: float = 0.1  # lower bound of a channel's weight
    single_example_factor: float = 0.5  # held-out score / training score, given one example
    jitter_count: int = 400  # training samples of the box regression
    jitter_stds: tuple[float, ...] = (0.06, 0.06, 0.06, 0.06, 0.12)  # of their box deltas
    scale_jitter_std: float = 0.07  # of a further log scale, common to w and h
    regression_ridge: float = 1.0  # per feature
    max_box_delta: float = 0.3  # per component and alignment step
    occlusion_radius: int = 2  # of the square patch that is tested, in cells
    occlusion_log_odds: float = 1.0  # above which a patch is occluded


@dataclass(frozen=True)
class ScanConfig:
    """The scan of a pyramid level with coarse templates."""

    max_overhang: float = 0.2  # fraction of a template's half side that may lie outside the frame
    tap_count: int = 224  # weights in a prefilter
    min_prefilter_score: int = 2  # below which a position is never refined
    high_prefilter_score: int = 7  # from which a position is refined regardless of the quota
    large_level_side: int = 50  # in cells; above it, the quota is proportional to the area
    min_score: float = 2.0  # of a peak


CLUSTERING = ClusteringConfig()
TEMPLATE = TemplateConfig()
SCAN = ScanConfig()
