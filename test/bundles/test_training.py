"""Unlabelled copies of the object, and objects far from their training size."""

from dataclasses import replace

import cv2
import pytest

import hb_detector
from hb_detector import Detector
from hb_detector.core.boxes import compute_iou
from hb_detector.demo.dataset import render_frames


def test_frames_without_labels_do_not_raise_the_threshold():
    labelled = [example for example in render_frames(6, seed=0) if example.labels]
    unlabelled = [replace(example, labels=()) for example in labelled * 2]
    model = hb_detector.learn(labelled + unlabelled, method='bundles')
    assert all(Detector(model).detect(example.image) for example in labelled)
    assert model.classes[0].validation_report.error_counts.false_frame_count >= len(labelled)


@pytest.mark.parametrize('scale', [0.45, 2.5])
def test_default_search_finds_other_sizes(model, scale):
    example = next(iter(render_frames(1, seed=0)))
    image = cv2.resize(example.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    margins = (max(a - b, 0) for a, b in zip(example.image.shape, image.shape, strict=True))
    image = cv2.copyMakeBorder(image, 0, next(margins), 0, next(margins), cv2.BORDER_CONSTANT)
    box = Detector(model).detect(image)[0].box
    assert compute_iou(box, [scale * value for value in example.labels[0].box]) > 0.5
