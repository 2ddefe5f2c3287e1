"""View clustering and registration, on objects rendered with known views and boxes."""

import math

import numpy as np
import pytest

from hb_detector.core.boxes import compute_iou, wrap_angles
from hb_detector.features.pyramid import Pyramid
from hb_detector.templates.registration import fit_to_upright_boxes, register_examples
from hb_detector.templates.view_clustering import cluster_views, estimate_rotation_range
from hb_detector.templates.windows import (
    apply_box_deltas,
    compute_box_deltas,
    compute_upright_boxes,
)


def make_boxes(count, seed=0, max_angle=0.0):
    random = np.random.default_rng(seed)
    centres, sizes = random.uniform(170, 230, (count, 2)), random.uniform(90, 140, (count, 1))
    return np.hstack([centres, sizes * (1, 1.2), random.uniform(-max_angle, max_angle, (count, 1))])


@pytest.fixture
def render_examples(render_object):
    def render(boxes, names=None):
        """Return the examples' pyramids and upright boxes."""
        random, names = np.random.default_rng(0), names or ['flag'] * len(boxes)
        examples = [render_object(random, *pair) for pair in zip(boxes, names, strict=True)]
        images, labels = zip(*examples, strict=True)
        return list(map(Pyramid.from_image, images)), np.array(labels, float)

    return render


@pytest.mark.parametrize('count', [1, 2, 8])
def test_upright_examples_form_one_view_and_keep_their_boxes(render_examples, count):
    pyramids, labels = render_examples(make_boxes(count))
    clustering = cluster_views(pyramids, labels)
    assert clustering.views.tolist() == [0] * count
    assert np.abs(clustering.boxes[:, 4]).max() < 0.06
    assert compute_iou(compute_upright_boxes(clustering.boxes), labels).diagonal().min() > 0.97


@pytest.mark.parametrize('max_angle', [0, math.pi])
def test_two_shapes_never_share_a_view(render_examples, max_angle):
    examples = render_examples(make_boxes(24, max_angle=max_angle), ['flag', 'boat'] * 12)
    views = cluster_views(*examples).views
    assert set(views[::2]).isdisjoint(views[1::2])


def test_view_count_is_the_shape_count_unless_limited(render_examples):
    examples = render_examples(make_boxes(10), ['flag', 'boat'] * 5)
    assert set(cluster_views(*examples).views) == {0, 1}
    assert set(cluster_views(*examples, max_view_count=1).views) == {0}


def test_mirrored_examples_join_the_view_with_a_negative_width(render_examples):
    boxes = make_boxes(9)
    boxes[::3, 2] *= -1
    clustering = cluster_views(*render_examples(boxes))
    assert set(clustering.views) == {0}
    np.testing.assert_allclose(clustering.boxes[:, 2:4], boxes[:, 2:4], rtol=0.05)


def test_moderate_rotations_are_recovered(render_examples):
    boxes = make_boxes(9)
    boxes[:4, 4] = -0.35, -0.2, 0.2, 0.35
    clustering = cluster_views(*render_examples(boxes), max_view_count=1)
    np.testing.assert_allclose(clustering.boxes[:, 4], boxes[:, 4], atol=0.12)


def test_a_wrong_label_has_the_lowest_similarity(render_examples):
    pyramids, labels = render_examples(make_boxes(8))
    labels[3] = 5, 5, 80, 96
    similarities = cluster_views(pyramids, labels).similarities
    assert similarities[3] < np.delete(similarities, 3).min() / 2


@pytest.mark.parametrize('seed', range(3))
def test_a_rigid_object_at_any_rotation_is_one_registered_view(render_examples, seed):
    boxes = make_boxes(16, seed, math.pi)
    pyramids, labels = render_examples(boxes)
    clustering = cluster_views(pyramids, labels)
    assert set(clustering.views) == {0}
    assert len(set(np.sign(clustering.boxes[:, 2]))) == 1
    # The view's frame is arbitrary, but its offset from the true box must be constant.
    offsets = compute_box_deltas(
        boxes, clustering.boxes * (1, 1, np.sign(clustering.boxes[0, 2]), 1, 1)
    )
    offsets[:, 4] = wrap_angles(offsets[:, 4] - offsets[0, 4])
    assert (offsets.std(axis=0) < (0.025, 0.025, 0.04, 0.04, 0.06)).all()
    assert compute_iou(compute_upright_boxes(clustering.boxes), labels).diagonal().mean() > 0.72


def test_registration_removes_known_offsets(render_examples):
    boxes = make_boxes(10, max_angle=math.pi)
    boxes[::2, 2] *= -1
    offsets = np.random.default_rng(1).uniform(-0.12, 0.12, (10, 4))[:, [0, 1, 2, 2, 3]]
    registered = register_examples(render_examples(boxes)[0], apply_box_deltas(boxes, offsets))
    assert (compute_box_deltas(boxes, registered).std(axis=0) < offsets.std(axis=0) / 2.5).all()


def test_box_fit_removes_a_shared_offset():
    expected = make_boxes(10, max_angle=math.pi)
    expected[::2, 2] *= -1
    boxes = apply_box_deltas(expected, np.tile([0.1, -0.15, 0.2, -0.1, 0], (10, 1)))
    np.testing.assert_allclose(
        fit_to_upright_boxes(boxes, compute_upright_boxes(expected)), expected, atol=0.3
    )


@pytest.mark.parametrize(
    ('angles', 'expected'),
    [([0.2, -0.2] * 10 + [3], 0.2), ([math.tau - 0.5] * 5, 0.5), (range(-3, 4), math.pi)],
)
def test_rotation_range_ignores_outliers_and_saturates_at_pi(angles, expected):
    assert estimate_rotation_range(np.outer(angles, [0, 0, 0, 0, 1])) == pytest.approx(expected)
