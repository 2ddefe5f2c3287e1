"""Dynamic programming against a brute-force search that implements the equations separately."""

import cmath
import itertools
import math

import numpy as np
import pytest

from hb_detector.bundles.config import PARSING
from hb_detector.bundles.two_fan import MISSING, SearchRange, find_all_parses, find_best_parse
from hb_detector.bundles.views import Shape, get_centres, transform_bundles

UNLIMITED_RANGE = SearchRange(0.1, 100.0, math.pi)


def make_bundles(random, count):
    low, high = (-0.5, -0.5, 0, 0.2, 0.05, 0), (0.5, 0.5, math.pi, 0.6, 0.15, 0)
    return random.uniform(low, high, (count, 6))


def make_shape(random, part_count):
    layout = make_bundles(random, part_count)
    layout[-1, 5] = 1
    stds, max_scores = (
        random.uniform(0.1, 0.6, (2, part_count, 5)),
        random.uniform(2, 8, (2, part_count)),
    )
    return Shape(layout, np.array([[0, 1], [2, 0]]), stds, max_scores)


def make_example(random, shape, distractor_count):
    """Return the shape with noise and one part missing, among distractor bundles."""
    noise = random.normal(0, 0.02, shape.part_layout.shape) * (1, 1, 1, 1, 0.3, 0)
    object_bundles = shape.part_layout + noise
    object_bundles = np.delete(object_bundles, random.integers(len(object_bundles)), axis=0)
    return transform_bundles(
        random.permutation(np.vstack([object_bundles, make_bundles(random, distractor_count)])), 10
    )


def compute_relation(first, second, bundle, is_second):
    baseline, offset = (
        get_centres(second) - get_centres(first),
        get_centres(bundle) - get_centres(first),
    )
    phi = cmath.phase(offset) - (first[2] if is_second else cmath.phase(baseline))
    return np.array([abs(offset / baseline), phi, bundle[2] - first[2], *bundle[3:5] / first[3]])


def compute_gain(shape, k, part, first, second, bundle):
    part1, part2 = shape.reference_pairs[k]
    if bundle[5] != shape.part_layout[part, 5]:
        return -math.inf
    error = compute_relation(first, second, bundle, part == part2)
    error -= compute_relation(*shape.part_layout[[part1, part2, part]], part == part2)
    error[1] = math.remainder(error[1], math.pi if part == part2 else 2 * math.pi)
    error[2] = math.remainder(error[2], math.pi)
    return shape.max_part_scores[k, part] - ((error / shape.relation_stds[k, part]) ** 2).sum() / 2


def is_in_range(limits, first, second, part1, part2):
    factor = (get_centres(second) - get_centres(first)) / (get_centres(part2) - get_centres(part1))
    centre, tolerance = (
        get_centres(first) - factor * get_centres(part1),
        PARSING.reference_scale_tolerance,
    )
    return (
        first[5] == part1[5]
        and limits.min_size <= abs(factor) <= limits.max_size
        and abs(cmath.phase(factor)) <= limits.max_rotation
        and abs(centre - limits.centre) <= limits.radius
        and abs(math.remainder(first[2] - part1[2], math.pi))
        <= limits.max_rotation + PARSING.reference_rotation_tolerance
        and limits.min_size / tolerance <= first[3] / part1[3] <= limits.max_size * tolerance
    )


def list_configurations(bundles, shape, limits):
    """Yield (score, fan, pair_gain, matches) for every configuration within `limits`."""
    for k, (part1, part2) in enumerate(shape.reference_pairs):
        other_parts = [part for part in range(len(shape.part_layout)) if part not in (part1, part2)]
        for a, b in itertools.permutations(range(len(bundles)), 2):
            if not is_in_range(limits, *bundles[[a, b]], *shape.part_layout[[part1, part2]]):
                continue
            unused = [i for i in range(len(bundles)) if i not in (a, b)]
            gains = [
                {MISSING: 0} | {i: compute_gain(shape, k, p, *bundles[[a, b, i]]) for i in unused}
                for p in other_parts
            ]
            pair_gain = compute_gain(shape, k, part2, *bundles[[a, b, b]])
            for choice in itertools.product(*gains):
                score = pair_gain + sum(table[i] for table, i in zip(gains, choice, strict=True))
                matches = {part1: a, part2: b, **dict(zip(other_parts, choice, strict=True))}
                yield score, k, pair_gain, [matches[part] for part in sorted(matches)]


@pytest.mark.parametrize('limits', [UNLIMITED_RANGE, SearchRange(6.0, 15.0, 0.6, 0j, 4.0)])
@pytest.mark.parametrize('seed', range(10))
def test_equals_brute_force(seed, limits):
    random = np.random.default_rng(seed)
    shape = make_shape(random, 5)
    bundles = make_example(random, shape, 4)
    configurations = sorted(
        c for c in list_configurations(bundles, shape, limits) if c[0] > -math.inf
    )

    best = find_best_parse(bundles, shape.fans, limits)
    assert best.scores.tolist() == pytest.approx([c[0] for c in configurations[-1:]])
    assert best.matches.tolist() == [c[3] for c in configurations[-1:]]
    np.testing.assert_allclose(best.gains.sum(axis=1), best.scores)

    expected = {
        (k, m[shape.reference_pairs[k, 0]]): s
        for s, k, pair_gain, m in configurations
        if s > 4 and pair_gain > 0
    }
    parses = find_all_parses(bundles, shape.fans, limits, 4)
    keys = [
        (k, m[shape.reference_pairs[k, 0]])
        for k, m in zip(parses.fans, parses.matches, strict=True)
    ]
    assert dict(zip(keys, parses.scores, strict=True)) == pytest.approx(expected)


@pytest.mark.parametrize('seed', range(10))
def test_is_invariant_to_scale_rotation_and_position(seed):
    random = np.random.default_rng(seed)
    shape = make_shape(random, 9)
    bundles = make_example(random, shape, 60)
    factor = random.uniform(0.3, 3) * cmath.exp(1j * random.uniform(-3, 3))
    before = find_best_parse(bundles, shape.fans, SearchRange(5.0, 20.0, math.pi))
    limits = SearchRange(5 * abs(factor), 20 * abs(factor), math.pi)
    after = find_best_parse(transform_bundles(bundles, factor, 40 - 7j), shape.fans, limits)
    assert after.scores == pytest.approx(before.scores)
    assert after.matches.tolist() == before.matches.tolist()


def test_finds_two_objects_their_transforms_and_a_missing_part():
    layout = make_bundles(np.random.default_rng(3), 8)
    layout[-1, 5] = 1  # the only uniform part, so that no other bundle can match it
    shape = Shape.from_fixed_stds(layout, np.array([[0, 1]]))
    bundles = np.vstack(
        [transform_bundles(layout, 10), transform_bundles(layout[:-1], 14j, 50 + 20j)]
    )
    parses = find_all_parses(bundles, shape.fans, UNLIMITED_RANGE, 0.8 * shape.max_score)
    order = np.argsort(-parses.scores)
    assert parses.matches[order].tolist() == [list(range(8)), [*range(8, 15), MISSING]]
    np.testing.assert_allclose(
        shape.fit_similarity(bundles, parses.matches[order]), [[0, 50 + 20j], [10, 14j]], atol=1e-9
    )


@pytest.mark.parametrize('count', [0, 1])
def test_too_few_bundles_have_no_parse(count):
    random = np.random.default_rng(0)
    assert not len(
        find_best_parse(
            make_bundles(random, count), make_shape(random, 4).fans, UNLIMITED_RANGE
        ).scores
    )
