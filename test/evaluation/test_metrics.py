import runpy

import numpy as np
import pytest

from hb_detector import Box, Label, SettingError
from hb_detector.evaluation.metrics import ScoredBox, score_detections

LEFT, RIGHT, DISTANT = Box(0, 0, 10, 10), Box(20, 0, 10, 10), Box(90, 90, 10, 10)


def make_box(box, score, label='object'):
    return ScoredBox(label, score, box)


def make_random_images(seed):
    """Crowded boxes, some ignored, with inaccurate and duplicate detections, and tied scores."""
    rng = np.random.default_rng(seed)
    images = [([Label(LEFT)], [])]
    for _ in range(8):
        boxes = rng.uniform((0, 0, 10, 10), (12, 12, 20, 20), (rng.integers(4), 4))
        near = [box + rng.normal(0, 1.5, 4) for box in boxes for _ in range(rng.integers(3))]
        labels = [Label(Box(*box), ignore=rng.random() < 0.2) for box in boxes]
        images.append((labels, [make_box(Box(*b), rng.integers(9) / 8) for b in [*near, DISTANT]]))
    return images


def test_metrics_match_worked_example():
    first = (
        [Label(LEFT), Label(RIGHT)],
        [make_box(LEFT, 0.9), make_box(LEFT, 0.8), make_box(RIGHT, 0.7)],
    )
    curve = score_detections([first, ([Label(LEFT)], [])])
    assert curve.summary() == pytest.approx(
        {'AP': 1 / 3 + 2 / 9, 'DR@0.3': 1 / 3, 'DR@0.4': 1 / 3, 'DR@1.0': 2 / 3, 'F1': 2 / 3}
    )
    assert curve.compute_f1(threshold=0.9) == 0.5
    np.testing.assert_allclose(
        curve.compute_detection_rate_curve(), [[0, 0.5, 0.5], [1 / 3, 1 / 3, 2 / 3]]
    )


def test_ignored_boxes_are_not_counted_and_classes_must_match():
    labels = [Label(LEFT), Label(RIGHT, ignore=True)]
    detections = [make_box(RIGHT, 0.9), make_box(RIGHT, 0.8), make_box(LEFT, 0.7, 'other')]
    assert score_detections([(labels, detections)]).count_positives() == (0, 1)


def test_no_detections_score_zero_and_no_objects_is_an_error():
    assert set(score_detections([([Label(LEFT)], [])]).summary().values()) == {0}
    with pytest.raises(SettingError, match='no bounding box'):
        score_detections([([], [make_box(LEFT, 1)])])


@pytest.mark.parametrize('seed', range(10))
def test_ap_is_invariant_to_order_and_weaker_false_positives(seed):
    images = make_random_images(seed)
    changed = [
        (labels, [*detections, make_box(DISTANT, -1)]) for labels, detections in images[::-1]
    ]
    assert score_detections(changed).compute_average_precision() == pytest.approx(
        score_detections(images).compute_average_precision()
    )


def test_metrics_match_reference_scorer(shared_directory):
    reference = runpy.run_path(shared_directory / 'score.py')['score']
    for images in map(make_random_images, range(50)):
        annotations = [
            {
                'id': (image_id, index),
                'image_id': image_id,
                'bbox': label.box,
                'iscrowd': label.ignore,
            }
            for image_id, (labels, _) in enumerate(images)
            for index, label in enumerate(labels)
        ]
        results = [
            {'image_id': image_id, 'bbox': detection.box, 'score': detection.score}
            for image_id, (_, detections) in enumerate(images)
            for detection in detections
        ]
        dataset = {'images': images, 'annotations': annotations, 'categories': [{'id': 1}]}
        assert score_detections(images).summary() == pytest.approx(reference(dataset, results))
