"""Template alignment and occlusion detection, on objects rendered in known boxes."""

import numpy as np
import pytest

from hb_detector.features.pyramid import Pyramid
from hb_detector.templates.alignment import PackedTemplates, align_boxes, detect_occlusion
from hb_detector.templates.statistics import load_background_statistics
from hb_detector.templates.training import train_fine_template
from hb_detector.templates.windows import apply_box_deltas, compute_box_deltas

BOXES = {'flag': np.array([200.0, 200, 100, 120, 0]), 'boat': np.array([200.0, 200, 160, 80, 0])}


@pytest.fixture(scope='module')
def view_templates(render_object):
    random, templates = np.random.default_rng(0), []
    for name, box in BOXES.items():
        pyramids = [Pyramid.from_image(render_object(random, box, name)[0]) for _ in range(8)]
        boxes, weights = np.tile(box, (8, 1)), np.ones(8, np.float32)
        template, _ = train_fine_template(pyramids, boxes, weights, box[2] / box[3], random)
        templates.append(template)
    return templates


@pytest.fixture(scope='module')
def templates(view_templates):
    return PackedTemplates.from_templates(view_templates, load_background_statistics().hog_pca)


@pytest.mark.parametrize(('view', 'name'), list(enumerate(BOXES)))
@pytest.mark.parametrize(('mirror_sign', 'angle'), [(1, 0), (1, 2), (-1, -0.7)])
def test_two_steps_remove_most_of_the_error_of_each_box_parameter(
    render_object, templates, view, name, mirror_sign, angle
):
    box = BOXES[name] * (1, 1, 1.2 * mirror_sign, 1.2, 0) + (7, -12, 0, 0, angle)
    pyramid = Pyramid.from_image(render_object(np.random.default_rng(1), box, name)[0])
    offsets = np.diag([0.07, 0.07, 0.12, 0.12, 0.15])
    offsets = np.vstack([offsets, -offsets])
    expected, views = np.tile(box, (10, 1)), np.full(10, view)
    initial_scores, boxes = align_boxes(
        templates, pyramid, apply_box_deltas(expected, offsets), views
    )
    scores, boxes = align_boxes(templates, pyramid, boxes, views)
    relative_errors = np.abs(compute_box_deltas(boxes, expected)) / offsets.max(axis=0)
    assert relative_errors[offsets != 0].mean() < 1 / 3
    assert relative_errors.max() < 1
    assert scores.mean() > initial_scores.mean()


def test_scores_and_deltas_match_numpy(render_object, view_templates, templates):
    random, statistics = np.random.default_rng(2), load_background_statistics()
    pyramid = Pyramid.from_image(render_object(random, BOXES['flag'])[0])
    boxes = apply_box_deltas(np.tile(BOXES['flag'], (6, 1)), random.normal(0, 0.1, (6, 5)))
    views = np.arange(6) % 2
    for view, box, score, aligned in zip(
        views, boxes[:, None], *align_boxes(templates, pyramid, boxes, views), strict=True
    ):
        template = view_templates[view]
        features = statistics.hog_pca.project(
            template.window.extract_hog(pyramid, box, statistics.hog_mean)
        )
        assert score == pytest.approx(features.ravel() @ template.weights, abs=1e-3)
        expected_delta = np.append(features, 1) @ template.regression_weights
        assert compute_box_deltas(box, aligned[None])[0] == pytest.approx(expected_delta, abs=1e-4)


def test_box_delta_is_clipped(templates):
    biased = templates._replace(biases=np.tile([9.0, -9, 9, -9, 9], (2, 1)))
    pyramid, boxes = Pyramid.from_image(np.zeros((400, 400), np.uint8)), BOXES['flag'][None]
    _, aligned = align_boxes(biased, pyramid, boxes, np.zeros(1, np.intp))
    assert compute_box_deltas(boxes, aligned)[0] == pytest.approx([0.3, -0.3, 0.3, -0.3, 0.3])


@pytest.mark.parametrize(('view', 'name'), list(enumerate(BOXES)))
def test_only_the_matching_view_scores_high(render_object, templates, view, name):
    pyramid = Pyramid.from_image(render_object(np.random.default_rng(3), BOXES[name], name)[0])
    scores, _ = align_boxes(templates, pyramid, np.tile(BOXES[name], (2, 1)), np.arange(2))
    assert scores[view] > 10
    assert scores[1 - view] < scores[view] / 3


@pytest.mark.parametrize(
    ('occluded_rows', 'expected'),
    [(slice(0), [False, False]), (slice(190), [True, False]), (slice(215, None), [False, True])],
)
def test_detect_occlusion_reports_the_occluded_points(
    render_object, templates, occluded_rows, expected
):
    image, _ = render_object(np.random.default_rng(4), BOXES['flag'])
    image[occluded_rows] = 128
    points = np.array([-0.4 - 0.45j, -0.35 + 0.45j])  # the top and the bottom of the pole
    assert (
        detect_occlusion(
            templates, 0, Pyramid.from_image(image), BOXES['flag'][None], points
        ).tolist()
        == expected
    )
