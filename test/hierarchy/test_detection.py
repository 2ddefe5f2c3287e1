"""Training and detection, end to end."""

import math
import subprocess
import sys

import numpy as np
import pytest

import hb_detector
from hb_detector import Box, Detector, Label, LabelledImage, LearnError, SettingError
from hb_detector.augmentation.negatives import render_clutter
from hb_detector.core.boxes import compute_iou
from hb_detector.hierarchy.training import TRAINING


def train_hierarchy(examples, **settings):
    return hb_detector.learn(examples, **{'method': 'hierarchy', 'parts': 2, **settings})


def detect_single_object(detector, example):
    (detection,) = detector.detect(example.image)
    assert compute_iou(detection.box, example.labels[0].box) > 0.75
    return detection


@pytest.mark.parametrize('size', [75, 120, 230])
def test_detects_object_and_parts_at_any_scale(hierarchy_model, poster, size):
    detection = detect_single_object(Detector(hierarchy_model), poster.render_example(size, size))
    assert [part.index for part in detection.parts] == [0, 1, 2]
    x, y, w, h = detection.box
    assert all(x < p.box.cx < x + w and y < p.box.cy < y + h for p in detection.parts)
    assert all(0 < item.score <= 1 for item in (detection, *detection.parts))


def test_no_detection_in_clutter_or_on_other_poster(hierarchy_model, other_poster):
    for seed in range(5):
        image = other_poster.render_example(seed).image
        assert Detector(hierarchy_model).detect(image) == []
        detections = Detector(hierarchy_model, threshold=0).detect(image)
        assert all(0 <= detection.score < 0.5 for detection in detections)


def test_detects_each_of_many_instances(hierarchy_model, poster):
    image = np.tile(render_clutter(np.random.default_rng(0)), (2, 2, 1))
    boxes = [
        poster.draw_onto(image, 100 + 200 * x, 100 + 200 * y, 95 + 6 * (x + y))
        for x, y in np.ndindex(4, 4)
    ]
    detections = Detector(hierarchy_model).detect(image)
    assert len(detections) == 16
    assert compute_iou(boxes, [d.box for d in detections]).max(axis=1).min() > 0.75


def test_occluded_part_is_missing(hierarchy_model, poster):
    example = poster.render_example(50, 140)
    occluded = detect_single_object(Detector(hierarchy_model), example).parts[0]
    cx, cy, w, h, _ = occluded.box
    dx, dy = 0.7 * w, 0.7 * h
    example.image[int(cy - dy) : int(cy + dy), int(cx - dx) : int(cx + dx)] = 128
    assert detect_single_object(Detector(hierarchy_model), example).missing_parts == (
        occluded.index,
    )


@pytest.mark.parametrize(('degrees', 'max_rotation'), [(12, None), (-50, 60), (170, 180)])
def test_estimates_rotation_within_max_rotation(hierarchy_model, poster, degrees, max_rotation):
    example = poster.render_example(51, 130, degrees)
    (detection,) = Detector(hierarchy_model, max_rotation=max_rotation).detect(example.image)
    x, y, w, h = example.labels[0].box
    assert detection.oriented_box[:4] == pytest.approx((x + w / 2, y + h / 2, w, h), abs=8)
    assert math.degrees(detection.oriented_box.angle) == pytest.approx(degrees, abs=5)
    assert len(Detector(hierarchy_model).detect(example.image)) == (max_rotation is None)


def test_size_limits_filter_detections(hierarchy_model, poster):
    small, large = poster.render_example(52, 45), poster.render_example(53, 200)
    detect_single_object(Detector(hierarchy_model, min_size=36), small)
    assert Detector(hierarchy_model, min_size=90).detect(small.image) == []
    assert Detector(hierarchy_model, max_size=120).detect(large.image) == []


@pytest.mark.parametrize('shape', [(1, 1), (2, 900), (40, 30, 3), (300, 300)])
def test_degenerate_frames_give_no_detection(hierarchy_model, shape):
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for image in (noise, np.zeros_like(noise)):
        assert Detector(hierarchy_model, min_size=16, max_rotation=40).detect(image) == []


def test_mixed_models_ignore_thread_count(hierarchy_model, poster, other_poster):
    example = poster.render_example(54)
    other_poster.draw_onto(example.image, 70, 55, 100)
    models = [
        hierarchy_model,
        hb_detector.load('mug'),
        train_hierarchy([other_poster.render_example(0)]),
    ]
    detections = Detector(models, min_size=80).detect(example.image)
    assert {'poster', 'rival'} <= {detection.label for detection in detections}
    assert Detector(models, threads=3, min_size=80).detect(example.image) == detections


def test_same_seed_gives_identical_file(poster, tmp_path):
    for name, seed in (('a', 1), ('b', 1), ('c', 2)):
        train_hierarchy(map(poster.render_example, range(4)), seed=seed, output=tmp_path / name)
    first, repeat, other = (hb_detector.load(tmp_path / name).classes[0] for name in 'abc')
    assert (tmp_path / 'a').read_bytes() == (tmp_path / 'b').read_bytes()
    assert np.array_equal(first.tree.descriptor_means, repeat.tree.descriptor_means)
    assert not np.array_equal(first.tree.descriptor_means, other.tree.descriptor_means)


def test_validation_selects_part_count(poster):
    (class_model,) = train_hierarchy(map(poster.render_example, range(4)), parts=None).classes
    assert (
        tuple(trial.part_count for trial in class_model.validation_report.trials)
        == TRAINING.part_counts
    )
    best = max(class_model.validation_report.trials, key=lambda trial: trial.log_likelihood_ratio)
    assert len(class_model.tree.part_offsets) == best.part_count


def test_negative_images_make_ranking_supervised(hierarchy_model, poster):
    empty = LabelledImage(render_clutter(np.random.default_rng(0)), ())
    assert not hierarchy_model.classes[0].validation_report.supervised_ranking
    model = train_hierarchy([*map(poster.render_example, range(4)), empty])
    assert model.classes[0].validation_report.supervised_ranking


def test_trains_on_images_without_boxes(poster):
    images = [poster.render_example(seed, 190).image for seed in range(12)]
    label = Label(Box(0, 0, 400, 400), 'poster', is_loose=True)
    model = train_hierarchy(LabelledImage(image, (label,)) for image in images)
    example = poster.render_example(55, 190)
    (detection,) = Detector(model).detect(example.image)
    assert compute_iou(detection.box, example.labels[0].box) > 0.6


def test_textureless_object_is_rejected():
    with pytest.raises(LearnError, match=r'enough texture.*bundles'):
        hb_detector.learn(np.zeros((99, 99), np.uint8), (9, 9, 50, 50), method='hierarchy')


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        ({'method': 'sift'}, 'Give bundles, cascade or hierarchy'),
        ({'parts': 0}, 'from 1 to 12'),
        ({'parts': 2.5}, 'Give an integer'),
        ({'method': 'bundles'}, 'parts does not go with the method bundles'),
        ({'paper': True}, 'paper does not go with the method hierarchy'),
        ({'eta': 0.5}, 'eta does not go'),
        ({'part_examples': 5}, 'part_examples does not go'),
        ({'clustering': 'dbscan'}, 'clustering does not go'),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(SettingError, match=message):
        train_hierarchy('unread', **settings)


def test_warm_up_runs_every_kernel_without_scikit_learn(hierarchy_model, poster, tmp_path):
    hierarchy_model.save(tmp_path / 'poster.hbm')
    np.save(tmp_path / 'image.npy', poster.render_example(56).image)
    code = """
import gc, sys, numba, numpy, hb_detector
def count_signatures():
    dispatcher_type = numba.core.registry.CPUDispatcher
    return sum(len(item.signatures) for item in gc.get_objects() if type(item) is dispatcher_type)
detector = hb_detector.Detector(hb_detector.load('poster.hbm'), max_rotation=40)
detector.warm_up()
before = count_signatures()
assert detector.detect(numpy.load('image.npy'))
assert count_signatures() == before and 'sklearn' not in sys.modules
"""
    subprocess.run([sys.executable, '-c', code], cwd=tmp_path, check=True)


@pytest.mark.accuracy_floor
def test_liquor_average_precision_exceeds_floor(shared_directory, tmp_path):
    task, path = shared_directory / 'data/tasks/liquor', tmp_path / 'liquor.hbm'
    train_hierarchy(task / 'train.json', parts=3, output=path)
    assert hb_detector.evaluate(path, task / 'test.json').summary()['AP'] > 0.9
