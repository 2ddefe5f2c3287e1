"""Composition recovers synthetic models from examples with distractor bundles."""

import math

import numpy as np
import pytest

from hb_detector.bundles.composition import CompositionSettings, compose_shapes
from hb_detector.bundles.shape_fitting import ExampleBundles, estimate_shape_distribution
from hb_detector.bundles.two_fan import MISSING, SearchRange, find_best_parse
from hb_detector.bundles.views import transform_bundles


def make_layout(random, part_count):
    """Return parts on a ring, so that they are separated and fill the box."""
    angles = (
        (np.arange(part_count) + random.uniform(-0.2, 0.2, part_count)) * 2 * math.pi / part_count
    )
    centres = random.uniform(0.3, 0.5, part_count) * np.exp(1j * angles)
    features = random.uniform((0, 0.25, 0.08, 0), (math.pi, 0.6, 0.12, 0), (part_count, 4))
    return np.column_stack([centres.real, centres.imag, features])


def make_example(random, layout, rotation):
    noisy = layout + random.normal(size=layout.shape) * (0.008, 0.008, 0.03, 0.015, 0.005, 0)
    distractors = random.uniform(
        (-0.5, -0.5, 0, 0.1, 0.08, 0), (0.5, 0.5, math.pi, 0.4, 0.12, 0), (3, 6)
    )
    factor = random.uniform(0.92, 1.08) * np.exp(1j * random.uniform(-rotation, rotation))
    return transform_bundles(random.permutation(np.vstack([noisy, distractors])), factor)


def count_matched_parts(shape, layout):
    best = find_best_parse(layout, shape.fans, SearchRange(0.7, 1.4, math.pi))
    return len(set(best.matches.ravel()) - {MISSING})


@pytest.mark.parametrize('clustering', ['affinity', 'dbscan'])
@pytest.mark.parametrize('rotation', [0.1, math.pi])
@pytest.mark.parametrize('part_counts', [(7,), (5, 8), (6, 7, 8)])
def test_recovers_view_and_part_counts(part_counts, rotation, clustering):
    random = np.random.default_rng(sum(part_counts))
    layouts = [make_layout(random, part_count) for part_count in part_counts]
    bundles = [make_example(random, layout, rotation) for _ in range(12) for layout in layouts]
    settings = CompositionSettings(
        0.8 / len(part_counts), clustering, root_count=40, max_model_count=8, max_lost_fraction=0
    )
    models = compose_shapes(ExampleBundles(bundles, max(rotation, 0.35)), settings)
    shapes = sorted((model.shape for model in models), key=lambda shape: len(shape.part_layout))
    assert tuple(len(shape.part_layout) for shape in shapes) == part_counts
    assert tuple(map(count_matched_parts, shapes, layouts)) == part_counts


@pytest.mark.parametrize(('eta', 'part_count'), [(0.45, 7), (0.8, 6)])
def test_eta_thresholds_a_part_visible_in_half_the_examples(eta, part_count):
    random = np.random.default_rng(1)
    layout = make_layout(random, 7)
    layout[-1, 3] = 0.24
    bundles = [make_example(random, layout[: 6 + i % 2], 0.1) for i in range(60)]
    (model,) = compose_shapes(
        ExampleBundles(bundles, 0.35), CompositionSettings(eta, 'affinity', 4, 1, 0)
    )
    assert len(model.shape.part_layout) == part_count


def test_examples_without_common_parts_yield_no_model():
    random = np.random.default_rng(2)
    bundles = [make_example(random, make_layout(random, 5), 3) for _ in range(20)]
    assert (
        compose_shapes(ExampleBundles(bundles, 0.35), CompositionSettings(0.6, 'affinity', 4, 1, 0))
        == []
    )


def test_extra_pairs_replace_a_missing_reference_part_and_stds_fit_the_examples():
    random = np.random.default_rng(4)
    layout = make_layout(random, 8)
    perturbation = np.zeros(layout.shape)
    perturbation[layout[:, 3].argmin(), 2] = 0.25
    examples = ExampleBundles(
        [make_example(random, layout + perturbation * (-1) ** i, 0.1) for i in range(30)], 0.35
    )
    (model,) = compose_shapes(examples, CompositionSettings(0.7, 'affinity', 4, 1, 0))
    shape = estimate_shape_distribution(examples, model)
    assert count_matched_parts(shape, shape.part_layout[1:]) == 7
    perturbed_part = (
        np.abs(shape.part_layout[:, :2] - layout[perturbation[:, 2].argmax(), :2])
        .sum(axis=1)
        .argmin()
    )
    assert shape.relation_stds[0, :, 2].argmax() == perturbed_part
