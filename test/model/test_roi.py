import numpy as np
import pytest

import hb_detector
from hb_detector.demo.dataset import render_frames
from hb_detector.model.detector import clip_roi, detect_in_roi


@pytest.mark.parametrize(
    ('roi', 'expected'),
    [
        ((0, 0, 0, 0), (0, 0, 64, 48)),
        ((10, 20, 0, 5), (10, 20, 54, 5)),
        ((60, 40, 100, 100), (60, 40, 4, 8)),
        ((70, 0, 10, 10), (64, 0, 0, 10)),
    ],
)
def test_roi_is_clipped_to_the_image(roi, expected):
    assert clip_roi(np.zeros((48, 64)), roi) == expected


def test_roi_detections_are_in_image_coordinates(model):
    detector = hb_detector.Detector(model, threshold=0.1)
    image = next(render_frames(1, seed=1)).image
    frame = np.pad(image, ((30, 9), (70, 9), (0, 0)))
    expected = detector.detect(image)[0]
    actual = detect_in_roi(detector, frame, clip_roi(frame, (70, 30, 640, 480)))[0]

    def get_positions(detection):
        return [
            box[:2]
            for box in (detection.box, detection.oriented_box, *(p.box for p in detection.parts))
        ]

    np.testing.assert_allclose(get_positions(actual), np.add(get_positions(expected), (70, 30)))
