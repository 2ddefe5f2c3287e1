import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from bag_forms import read_bag_messages, write_bag_directory

import hb_detector
from hb_detector import Box, Detector, Label, LabelledImage, OutputError, SettingError
from hb_detector.evaluation.metrics import score_detections
from hb_detector.sources.frames import Frame
from hb_detector.sources.spec import open_source
from hb_detector.workflows.learn import read_examples_from_memory

GREY = np.zeros((40, 40), np.uint8)
BOX = (1, 2, 30, 30)


def read_examples(bag):
    with open_source(bag) as source:
        return [
            example
            for _, example in source.decode_frames(Frame.read_example, source.match_labels())
        ]


def test_model_from_bag_detects_object_in_new_clutter(model, evaluation_bag):
    detector = Detector(model)
    curve = score_detections(
        (frame.labels, detector.detect(frame.image)) for frame in read_examples(evaluation_bag)
    )
    assert model.labels == ('teapot',)
    assert curve.compute_f1() > 0.7


def test_images_in_memory_give_same_model_as_bag(model, training_bag, evaluation_bag, tmp_path):
    examples = read_examples(training_bag)
    images, boxes = [e.image for e in examples], [e.labels for e in examples]
    stages = []
    output = tmp_path / 'new' / 'teapot.hbm'
    hb_detector.learn(images, boxes, output=output, progress=lambda *step: stages.append(step))
    frame = read_examples(evaluation_bag)[0].image
    expected = Detector(model, threshold=0).detect(frame)
    assert Detector(hb_detector.load(output), threshold=0).detect(frame) == expected != []
    assert stages


@pytest.mark.parametrize(
    ('images', 'boxes'),
    [
        (GREY, BOX),
        (GREY, [BOX]),
        (np.dstack([GREY] * 3), Label(BOX)),
        ([GREY], [BOX]),
        ([GREY], [[BOX]]),
        (GREY[None], np.array([BOX])),
        (iter([GREY]), iter([[Label(BOX)]])),
    ],
)
def test_single_box_is_accepted_in_every_form(images, boxes):
    (example,) = read_examples_from_memory(images, boxes)
    assert example.labels == (Label(Box(*BOX)),)
    assert example.labels[0].box.w == 30


@pytest.mark.parametrize(
    ('images', 'boxes', 'expected_text'),
    [
        ([GREY], None, 'need boxes'),
        ([GREY, GREY], [BOX], 'differ in number'),
        ([GREY], [(1, 2, 3)], r'boxes\[0\] is \(1, 2, 3\)'),
        ([GREY / 255], [BOX], r'images\[0\] is float64'),
        ([GREY, 'a.jpg'], [BOX, BOX], r'images\[1\] is str'),
        (None, None, 'Give a path or images'),
        ('directory', [BOX], 'labels=PATH'),
    ],
)
def test_invalid_arguments_raise_setting_error(images, boxes, expected_text):
    with pytest.raises(SettingError, match=expected_text):
        hb_detector.learn(images, boxes)


@pytest.mark.parametrize('name', ['teach.mcap', 'metadata.yaml', '.'])
def test_model_never_overwrites_input_bag(training_bag, name):
    with pytest.raises(OutputError, match=r'one of the inputs|is a directory'):
        hb_detector.learn(training_bag, output=training_bag / name)


def test_api_imports_lazily(model_path):
    program = f"""
import sys, hb_detector
assert not {{'numpy', 'cv2', 'numba'}} & set(sys.modules)
hb_detector.Detector(hb_detector.load({str(model_path)!r}))
assert not {{'sklearn', 'rosbags', 'rclpy', 'typer'}} & set(sys.modules)
assert all(getattr(hb_detector, name) for name in hb_detector.__all__)
"""
    result = subprocess.run([sys.executable, '-c', program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_split_bag_gives_same_model_and_missing_source_is_skipped(model, training_bag, tmp_path):
    messages, failures = read_bag_messages(training_bag), []
    halves = [
        write_bag_directory(messages[:36], tmp_path / 'a'),
        write_bag_directory(messages[36:], tmp_path / 'b'),
    ]
    split_model = hb_detector.learn([*halves, tmp_path / 'absent'], failures=failures)
    for name, trained in (('whole', model), ('halves', split_model)):
        replace(trained, record={}).save(tmp_path / name)
    assert (tmp_path / 'whole').read_bytes() == (tmp_path / 'halves').read_bytes()
    assert [failure.source for failure in failures] == ['absent']


def test_classes_parameter_filters_and_renames(training_bag):
    images = [
        LabelledImage(example.image, (replace(example.labels[0], name=name),))
        for example, name in zip(
            read_examples(training_bag), ['cup', 'Mug', 'pot'] * 2, strict=False
        )
    ]
    assert hb_detector.learn(images).labels == ('Mug', 'cup', 'pot')
    assert hb_detector.learn(images, classes='mug').labels == ('Mug',)
    assert hb_detector.learn(images, classes=['cup=pot']).record['boxes'] == {'pot': 4}


def test_model_never_overwrites_labels(training_bag, tmp_path):
    (tmp_path / 'labels.json').write_text('{}')
    with pytest.raises(OutputError, match='not a model'):
        hb_detector.learn(training_bag, output=tmp_path / 'labels.json')
