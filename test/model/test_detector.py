"""End-to-end training and detection, on synthetic objects and clutter."""

import math
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

import hb_detector
from hb_detector import Box, Detector, Label, LabelledImage, LearnError, SettingError
from hb_detector.augmentation.negatives import render_clutter
from hb_detector.core.boxes import compute_iou
from hb_detector.demo.dataset import render_frames

FLAG = [(-5, -6), (5, -6), (2, -3), (5, 0), (-2, 0), (-2, 6), (-5, 6)]
BOAT = [(-8, 1), (-1, 1), (-1, -4), (5, 1), (8, 1), (5, 4), (-6, 4)]
COLOURS = {'flag': (30, 40, 220), 'boat': (220, 160, 30)}


def draw_object(image, name, x, y, size, angle=0.0):
    """Draw an object rotated counter-clockwise, and return its bounding box."""
    outline = np.array({'flag': FLAG, 'boat': BOAT}[name]) @ (1, 1j)
    points = complex(x, y) + outline * size / 11 * np.exp(-1j * angle)
    corners = np.column_stack([points.real, points.imag]).round().astype(np.int32)
    cv2.polylines(image, [corners], True, (255, 255, 255), max(round(size / 12), 1), cv2.LINE_AA)
    cv2.fillPoly(image, [corners], COLOURS[name], cv2.LINE_AA)
    return Box(*cv2.boundingRect(corners))


def make_example(random, name, size, angle=0.0):
    image = render_clutter(random)
    box = draw_object(image, name, *random.uniform(150, 250, 2), size, angle)
    return LabelledImage(image, (Label(box, name),))


def make_examples(name, count, seed, max_angle=0.0):
    random = np.random.default_rng(seed)
    return [
        make_example(random, name, random.uniform(80, 150), random.uniform(-max_angle, max_angle))
        for _ in range(count)
    ]


def is_detected(detector, example):
    detections = detector.detect(example.image)
    return len(detections) == 1 and compute_iou(detections[0].box, example.labels[0].box) > 0.6


@pytest.fixture(scope='module')
def flag():
    return hb_detector.learn(make_examples('flag', 8, 0))


@pytest.fixture(scope='module')
def boat():
    return hb_detector.learn(make_examples('boat', 8, 1))


@pytest.mark.parametrize('size', [65, 90, 130, 210])
def test_detects_object_and_parts_at_any_scale(flag, size):
    example = make_example(np.random.default_rng(size), 'flag', size)
    (detection,) = Detector(flag).detect(example.image)
    assert compute_iou(detection.box, example.labels[0].box) > 0.75
    assert len(detection.parts) >= 5
    indices = sorted([*(part.index for part in detection.parts), *detection.missing_parts])
    assert indices == list(range(len(flag.classes[0].build_diagrams()[detection.view].parts)))
    centres = np.array([part.box[:2] for part in detection.parts])
    assert (np.abs(centres - detection.oriented_box[:2]) < 0.7 * np.array(detection.box[2:])).all()


@pytest.mark.parametrize('degrees', [-150, -75, 33, 100, 178])
def test_angle_and_part_positions_follow_rotation(flag, degrees):
    detector, positions = Detector(flag, max_rotation=180), []
    for angle in (0, math.radians(degrees)):
        image = np.full((300, 300, 3), 90, np.uint8)
        draw_object(image, 'flag', 150, 150, 120, angle)
        detection = detector.detect(image)[0]
        assert abs(math.remainder(detection.oriented_box.angle - angle, 2 * math.pi)) < 0.15
        rotation = np.exp(1j * angle)
        positions.append(
            {p.index: (complex(*p.box[:2]) - 150 - 150j) * rotation for p in detection.parts}
        )
    errors = [
        abs(positions[0][part] - positions[1][part])
        for part in positions[0].keys() & positions[1].keys()
    ]
    assert len(errors) >= 4
    assert np.median(errors) < 8


def test_mirrored_object_has_odd_view_index(flag):
    image = make_examples('flag', 1, 5)[0].image
    (original,), (mirrored,) = (Detector(flag).detect(i) for i in (image, image[:, ::-1]))
    assert (original.view % 2, mirrored.view % 2) == (0, 1)


def test_trains_from_examples_at_any_rotation_and_scale():
    model = hb_detector.learn(make_examples('flag', 16, 2, max_angle=math.pi))
    assert model.classes[0].search_limits.max_rotation == math.pi
    assert (
        sum(
            is_detected(Detector(model), example)
            for example in make_examples('flag', 10, 3, max_angle=math.pi)
        )
        >= 9
    )


def test_trains_views_without_view_labels():
    def remove_names(examples):
        return [LabelledImage(e.image, (Label(e.labels[0].box),)) for e in examples]

    model = hb_detector.learn(
        remove_names(make_examples('flag', 8, 0) + make_examples('boat', 8, 1))
    )
    assert [view.example_count for view in model.classes[0].view_set.views] == [8, 8]
    views = [
        {Detector(model).detect(e.image)[0].view for e in make_examples(name, 4, 9)}
        for name in COLOURS
    ]
    assert sorted(map(sorted, views)) == [[0], [2]]


@pytest.mark.parametrize(
    'settings', [{}, {'eta': 2 / 3, 'part_examples': 6, 'clustering': 'dbscan'}]
)
def test_paper_preset_detects_without_templates(settings):
    model = hb_detector.learn(make_examples('flag', 10, 0), paper=True, **settings)
    assert not model.classes[0].view_set.has_templates
    detector = Detector(model, threshold=0, max_rotation=60)
    examples = make_examples('flag', 8, 4, max_angle=0.9)
    assert (
        sum(
            compute_iou(detector.detect(e.image)[0].box, e.labels[0].box)[0, 0] > 0.5
            for e in examples
        )
        >= 7
    )


def test_trains_from_one_box():
    model = hb_detector.learn(make_examples('flag', 1, 0))
    assert (
        sum(is_detected(Detector(model), example) for example in make_examples('flag', 10, 6)) >= 8
    )
    assert 'One example' in model.account()


def test_detects_all_objects_of_all_classes_in_dense_scene(flag, boat):
    image, expected = np.full((750, 1200, 3), 70, np.uint8), []
    for i, (row, column) in enumerate(np.ndindex(5, 8)):
        name = 'boat' if i % 5 == 0 else 'flag'
        expected.append((name, draw_object(image, name, 75 + 150 * column, 75 + 150 * row, 85)))
    detections = Detector([flag, boat]).detect(image)
    assert len(detections) == len(expected)
    for name, box in expected:
        assert compute_iou(box, [d.box for d in detections if d.label == name]).max() > 0.6


def test_training_tolerates_unlabelled_instances():
    random, examples = np.random.default_rng(0), []
    for _ in range(8):
        image = np.hstack([render_clutter(random), make_example(random, 'flag', 100).image])
        examples.append(LabelledImage(image, (Label(draw_object(image, 'flag', 200, 200, 110)),)))
    detector = Detector(hb_detector.learn(examples))
    assert all(is_detected(detector, example) for example in make_examples('flag', 5, 7))


def test_negative_images_give_few_false_positives(flag):
    random = np.random.default_rng(11)
    assert sum(len(Detector(flag).detect(render_clutter(random))) for _ in range(30)) <= 1


def test_colour_model_detects_in_grey_image(flag):
    example = make_examples('flag', 1, 8)[0]
    grey = cv2.cvtColor(example.image, cv2.COLOR_BGR2GRAY)
    assert is_detected(Detector(flag), LabelledImage(grey, example.labels))
    assert Detector(flag).detect(np.dstack([grey] * 3)) == Detector(flag).detect(grey)


def test_threads_and_thresholds_do_not_change_detections(flag, boat):
    for example in make_examples('flag', 5, 12):
        unfiltered = Detector([flag, boat], threshold=0).detect(example.image)
        assert Detector([flag, boat], threads=3, threshold=0).detect(example.image) == unfiltered
        assert Detector([flag, boat]).detect(example.image) == [
            d for d in unfiltered if d.score >= 0.5
        ]
        assert all(0 < d.score < 1 and len(d.parts) >= 2 for d in unfiltered)


def test_size_limits_filter_detections(flag):
    image = np.full((400, 700, 3), 70, np.uint8)
    small, large = (
        draw_object(image, 'flag', 100, 200, 36),
        draw_object(image, 'flag', 450, 200, 180),
    )
    for limits, box in [({'min_size': 30, 'max_size': 60}, small), ({'min_size': 120}, large)]:
        (detection,) = Detector(flag, **limits).detect(image)
        assert compute_iou(detection.box, box) > 0.6


def test_high_resolution_model_detects_at_low_resolution():
    examples = [
        LabelledImage(
            cv2.resize(e.image, None, fx=5, fy=5), (Label(Box(*np.multiply(e.labels[0].box, 5))),)
        )
        for e in make_examples('flag', 6, 0)
    ]
    assert is_detected(Detector(hb_detector.learn(examples)), make_examples('flag', 1, 13)[0])


@pytest.mark.parametrize('shape', [(1, 1), (3, 900, 3), (900, 5), (30, 30, 1), (200, 200, 4)])
def test_unusual_image_shapes_give_no_detections(flag, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    image.flags.writeable = False
    assert Detector(flag).detect(image) == []


@pytest.mark.parametrize(
    'image', [None, np.zeros((9, 9)), np.zeros((0, 9), np.uint8), np.zeros((9, 9, 2), np.uint8)]
)
def test_invalid_image_is_rejected(flag, image):
    with pytest.raises(SettingError, match='The image is'):
        Detector(flag).detect(image)


@pytest.mark.parametrize(
    ('name', 'value'),
    [
        ('threshold', 7),
        ('threshold', math.nan),
        ('threads', 0),
        ('min_size', 2),
        ('max_size', -1),
        ('max_rotation', 200),
        ('min_size', '80'),
    ],
)
def test_out_of_range_setting_is_rejected(flag, name, value):
    with pytest.raises(SettingError, match=name):
        Detector(flag, **{name: value})


def test_invalid_boxes_are_logged_and_skipped(caplog):
    examples = make_examples('flag', 4, 0)
    invalid_boxes = [
        (5, 5, 3, 3),
        (90, 90, -50, 40),
        (390, 390, 90, 90),
        (0, 0, 399, 9),
        (0, math.nan, 50, 50),
    ]
    examples.append(
        LabelledImage(
            examples[0].image[::-1],
            tuple(Label(Box(*b), 'flag') for b in invalid_boxes),
            'invalid.png',
        )
    )
    assert hb_detector.learn(examples).record['boxes'] == {'flag': 4}
    assert sum('invalid.png' in message for message in caplog.messages) == len(invalid_boxes)


def test_summary_names_mislabelled_example():
    examples = make_examples('flag', 12, 0)
    examples[4] = LabelledImage(
        render_clutter(np.random.default_rng(5)), examples[4].labels, 'wrong.png'
    )
    model = hb_detector.learn(examples)
    assert model.classes[0].validation_report.outlier_examples == ('wrong.png',)
    assert all(text in model.account() for text in ('wrong.png', 'Cross-validated AP', 'Next:'))
    assert f'from {model.classes[0].search_limits.min_size:.0f} pixels' in model.account()


@pytest.mark.parametrize('paper', [False, True])
def test_textureless_examples_are_rejected(paper):
    blank = LabelledImage(np.full((200, 200), 80, np.uint8), (Label(Box(40, 40, 90, 90)),))
    with pytest.raises(LearnError, match='too few edges'):
        hb_detector.learn([blank, blank], paper=paper)


def test_grey_model_detects_in_colour_image():
    examples = [
        LabelledImage(cv2.cvtColor(e.image, cv2.COLOR_BGR2GRAY), e.labels)
        for e in make_examples('flag', 6, 0)
    ]
    assert is_detected(Detector(hb_detector.learn(examples)), make_examples('flag', 1, 8)[0])


def test_occluded_parts_are_reported_missing(flag):
    image = np.full((300, 300, 3), 90, np.uint8)
    draw_object(image, 'flag', 150, 150, 130)
    (unoccluded,) = Detector(flag).detect(image)
    image[165:] = render_clutter(np.random.default_rng(1))[:135, :300]
    (occluded,) = Detector(flag).detect(image)
    occluded_indices = {part.index for part in unoccluded.parts if part.box.cy > 180}
    assert occluded.view == unoccluded.view
    assert occluded_indices
    assert occluded_indices <= set(occluded.missing_parts)


@pytest.mark.parametrize('label', ['teapot', 'Teapot', 'pot'])
def test_several_models_give_one_detection_per_object(model, label):
    other = replace(model, classes=(replace(model.classes[0], label=label),))
    image = next(render_frames(1, seed=5)).image
    (expected,) = Detector(model).detect(image)
    assert Detector([model, other]).detect(image) == [expected]


def test_detection_without_a_cascade_does_not_import_onnx():
    code = 'import sys, hb_detector.model.detector; sys.exit("onnx.helper" in sys.modules)'
    assert subprocess.run([sys.executable, '-c', code]).returncode == 0
