"""The tuning constants of each stage. Lengths are in object sizes, and angles in radians.

Kernel modules must import these instances by name, so that an edit here renews their cache.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ParsingConfig:
    """Inference in the two-fan model (section 3). Part scores are log-likelihood ratios."""

    object_size: int = 16  # at which bundles are extracted, in cells
    fixed_stds: tuple[float, ...] = (0.12, 0.15, 0.22, 0.35, 0.25)  # of r, phi, theta, f_h, f_w
    max_part_score: float = 4.5  # at the mean, given `fixed_stds` and a uniform P_B
    min_score_fraction: float = 0.2  # threshold of equation 6, relative to a perfect parse
    scale_range: tuple[float, float] = (0.75, 1.33)  # of a parse, relative to its window
    max_rotation: float = 0.35  # of a parse, relative to its window
    max_offset: float = 0.2  # of a parse, from the centre of its window
    reference_rotation_tolerance: float = math.radians(25)  # of theta_1, beyond the search range
    reference_scale_tolerance: float = 2.0  # factor on f_h1, beyond the search range
    level_scale_factor: float = 1.3  # scale range each way, when parsing a whole level
    level_fan_count: int = 3  # reference pairs per view, when parsing a whole level


@dataclass(frozen=True)
class CompositionConfig:
    """Compositional learning (section 4)."""

    max_part_count: int = 32  # per model
    reference_candidate_count: int = 9  # longest bundles per example that may be reference parts
    position_std: float = 0.08  # clustering unit of bundle positions
    orientation_std: float = 0.22  # clustering unit of theta
    log_size_std: float = 0.4  # clustering unit of log f_h
    pair_std_factor: float = 1.5  # on those units, when clustering pairs
    cluster_radius: float = 2.0  # in those units
    max_point_count: int = 240  # per clustering
    max_pair_cluster_count: int = 30  # evaluated per clustering
    max_duplicate_fraction: float = 0.4  # of a new part's matches that earlier parts also have
    min_gain_fraction: float = 0.4  # mean gain / max_part_score; chance matches get less
    min_relative_gain: float = 0.55  # against the best parts; weaker ones tend to be background
    min_visible_fraction: float = 1 / 3  # of a model's parts, to describe an example
    min_extent: float = 0.6  # of a model, relative to the largest model or the box diagonal
    missing_part_cost: float = 1.0  # in model selection
    min_improvement: float = 0.03  # relative increase in total score required of each model


@dataclass(frozen=True)
class ShapeConfig:
    """Estimation of a two-fan's reference pairs and parameters (lambda)."""

    min_baseline: float = 0.4  # r_2, the distance between the reference parts
    max_pair_count: int = 6  # reference pairs per shape
    shared_part_factor: float = 0.6  # on a pair's score, per chosen pair that shares a part
    rotation_noise: float = math.radians(10)  # std of a rotation fitted to a few bundles
    prior_weight: int = 12  # of the prior stds, in examples
    prior_position_std: float = 0.055  # of a part's centre
    prior_theta_std: float = 0.16  # of a part's orientation
    prior_baseline_std: float = 0.22  # of phi_2
    prior_size_std: tuple[float, float] = (0.4, 0.05)  # of f: slope and intercept in its mean
    part_score_range: tuple[float, float] = (2, 8)  # of a part's score at its mean


@dataclass(frozen=True)
class TrainingConfig:
    """Training of the views and search limits, and hard negative mining."""

    model_limits: tuple[int, int, float] = (4, 1, 0.25)  # the last three `CompositionSettings`
    paper_model_limits: tuple[int, int, float] = (16, 6, 0.0)  # the same, for the paper's preset
    eta_factors: tuple[float, ...] = (1, 0.6, 0.3)  # tried until a model has min_part_count parts
    min_part_count: int = 4  # the foreground mask is dropped below twice this
    min_member_score: float = 0.6  # of a paper view's examples, relative to its best example
    colour_bin_count: int = 8  # per channel, in the foreground model
    min_foreground_probability: float = 0.85  # of a pixel, given its colour
    min_foreground_fraction: float = 0.3  # of the bundles; below it, the mask is ignored
    other_view_count: int = 10  # examples of other views in a template
    other_view_weight: float = 0.3  # of each of them
    min_size_factor: float = 0.4  # default min_size, relative to the smallest example
    paper_min_size_factor: float = 0.6  # its exact search is too slow for a wider range
    min_scale_quantile: float = 0.15  # of the example sizes, which gives min_typical_scale
    max_scale_factor: float = 1.25  # on the largest example, which gives max_typical_scale
    clutter_image_count: int = 6  # synthetic negative images
    clutter_min_size: int = 60  # smallest object size searched in them, in pixels
    negative_count: int = 700  # over all images
    max_negatives_per_image: int = 60  # applies when there are few images
    max_size_ratio: int = 12  # image size / smallest object size searched
    scan_effort: float = 2.0  # high, because labelled objects use up part of the quota
    max_negative_iou: float = 0.3  # with a labelled box
    max_negative_fraction: float = 0.7  # of the score gap from median negative to median example
    copy_margin: float = 1.5  # on the expected number of unlabelled objects that score lower
    copy_iou: float = 0.2  # with an unlabelled object, above which a window is no negative
    negative_range: tuple[float, float] = (3.5, 9.0)  # bounds of that part of the gap


@dataclass(frozen=True)
class ScoringConfig:
    """Cue fusion, box priors and calibration. Weights are in the order of `CUE_NAMES`."""

    cue_weights: tuple[float, ...] = (1.0, 0.45, 0.1, 0.4, 0.4)  # per std of the negatives
    paper_cue_weights: tuple[float, ...] = (0.0, 0.4, 0.7, 0.0, 0.0)  # parts and prototypes only
    max_increase: float = 4.0  # that the other cues add to the template score
    size_weight: float = 1.1  # per unit of log size; small windows far outnumber large ones
    small_size_cost: float = 1.5  # per unit of log size below min_typical_scale
    rotation_cost: float = 4.0  # per radian beyond max_typical_rotation
    mirror_weight: float = 0.3  # on the log odds of mirroring
    rotation_margin: float = math.radians(20)  # searched beyond max_typical_rotation by default
    ridge: float = 0.7  # of the word and colour discriminants
    negative_ridge_factor: int = 3  # negatives are plentiful, and may be unlabelled objects
    rejected_ridge_factor: float = 0.1  # the same, for a detection that a user rejected
    max_separation: float = 6.0  # of the median example from the negatives in one cue, in stds
    max_excess: float = 2.0  # of any window over the median example in one cue, in stds
    view_bias: float = 0.6  # fraction of the score of a view's hardest negatives subtracted
    hardest_count: int = 20  # negatives whose mean score anchors the threshold
    min_margin: float = 0.6  # of the threshold over that mean
    margin_fraction: float = 0.2  # of the median example's lead, added to the margin
    max_extra_margin: float = 3.0  # limit of that addition
    paper_margin_fraction: float = 0.15  # of the lead, as the whole margin: its scores vary less
    min_class_examples: int = 10  # below which the report asks for more labels
    max_false_fraction: float = 0.2  # of frames with false positives, above which the report warns
    min_view_examples: int = 4  # below which a view's examples are underrepresented


@dataclass(frozen=True)
class SearchConfig:
    """Detection. Candidates are verified in batches."""

    scan_effort: float = 0.35  # see `scan_level`
    batch_sizes: tuple[int, int] = (24, 10)  # candidates aligned, and then kept
    paper_batch_sizes: tuple[int, int] = (60, 60)  # two-fan scores rank less reliably
    base_rotation: float = 0.8  # beyond it, batches grow with the square root of max_rotation
    nms_score_margin: float = 1.5  # a lead in template score that other cues seldom reverse
    coarse_prior_weight: float = 0.5  # coarse scores vary less than aligned ones
    max_score_factor: float = 1.4  # limit of aligned score / coarse score
    coarse_slack: float = -1.0  # added to the score bound that prunes proposals
    aligned_slack: float = 2.0  # the same after the first alignment step
    min_boxes_per_thread: int = 2  # in alignment
    size_tolerance: float = 1.25  # factor by which a detection may exceed the size limits
    crowd_count: int = 4  # detections in a batch that trigger another batch
    crowd_fraction: float = 0.7  # so does this fraction of candidates on two or more detections
    crowd_iou: float = 0.2  # above which a candidate is on a detection


PARSING = ParsingConfig()
COMPOSITION = CompositionConfig()
SHAPE = ShapeConfig()
TRAINING = TrainingConfig()
SCORING = ScoringConfig()
SEARCH = SearchConfig()
