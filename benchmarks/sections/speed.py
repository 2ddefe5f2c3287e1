"""Detection and training time of bundles, in a warm process."""

import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import protocol
from protocol import Options, Row, Rows

import hb_detector
from hb_detector import Box, LabelledImage
from hb_detector.augmentation.negatives import render_clutter
from sections import peers

MIN_SIZES = {'liquor': 80, 'lmo-can': 64, 'lmo-driller': 64, 'lmo-duck': 40}  # pixels
# The settings of each row, in addition to the task's min_size.
DETECTOR_SETTINGS = {
    'one_thread': {},
    'two_threads': {'threads': 2},
    'all_rotations': {'max_rotation': 180},
    'threshold_0': {'threshold': 0},
    'default_size': {'min_size': None},
}
OTHER_CLASS_TASKS = *protocol.ETHZ_TASKS, 'horses-0', 'sysu-car', 'lmo-can', 'lmo-duck'
TRAINING_TASKS = 'ethz-bottle-0', 'liquor', 'robot-cones'
DLIB_TRAINING_TASKS = ('ethz-bottle-0',)  # it takes up to minutes for the others


def measure_detection(options: Options) -> Rows:
    rows = {}
    for task in options.select_tasks(list(MIN_SIZES)):
        model, images = protocol.train_task(task), options.read_test_images(task)
        frames, limits = [image.image for image in images], {'min_size': MIN_SIZES[task]}
        is_headline = task == 'liquor'
        workloads = {
            name: (protocol.create_detect_function(model, **limits | settings), frames)
            for name, settings in DETECTOR_SETTINGS.items()
            if is_headline or name in ('one_thread', 'all_rotations')
        }
        workloads['dlib'] = peers.create_dlib_workload(task, images, MIN_SIZES[task])
        if is_headline:
            cascade = protocol.train_task(task, method='cascade')
            workloads['cascade'] = protocol.create_detect_function(cascade, **limits), frames
        if options.yolo_path and is_headline:
            workloads['yolo'] = peers.create_yolo_workload(options.yolo_path, images)
        timings = protocol.time_interleaved(workloads, options.repeat_count if is_headline else 1)
        rows[task] = limits | {
            name: {'ms': timing.median_ms} if name == 'yolo' else timing.summarise(images)
            for name, timing in timings.items()
        }
    return rows


def enlarge_image(image: LabelledImage) -> LabelledImage:
    """Scale a 640x480 image by 2.25, and pad it on the right to 1920x1080."""
    pixels = np.pad(cv2.resize(image.image, (1440, 1080)), [(0, 0), (0, 480), (0, 0)], 'edge')
    labels = (replace(x, box=Box(*np.multiply(x.box, 2.25))) for x in image.labels)
    return LabelledImage(pixels, tuple(labels))


def tile_object(image: LabelledImage) -> LabelledImage:
    """Fill the image with copies of its object. Copies that the border cuts are ignored."""
    (label,) = image.labels
    x, y, w, h = (max(round(value), 0) for value in label.box)
    crop = image.image[y : y + h, x : x + w]
    (height, width), (h, w) = image.image.shape[:2], crop.shape[:2]
    labels = (
        replace(label, box=Box(left, top, w, h), ignore=left + w > width or top + h > height)
        for top in range(0, height, h)
        for left in range(0, width, w)
    )
    pixels = np.pad(crop, [(0, height - h), (0, width - w), (0, 0)], 'wrap')
    return LabelledImage(pixels, tuple(labels))


def measure_scaling(options: Options) -> Rows:
    """Return each workload's time as a multiple of the liquor model's on its test frames."""
    model, images = protocol.train_task('liquor'), options.read_test_images('liquor')[::2]
    other_models = [protocol.train_task(task) for task in options.select(OTHER_CLASS_TASKS, ())]
    rng = protocol.create_rng()
    detect = protocol.create_detect_function(model, min_size=MIN_SIZES['liquor'])
    detect_all = protocol.create_detect_function(
        [model, *other_models], min_size=MIN_SIZES['liquor']
    )
    cases = {
        'full_hd': (detect, list(map(enlarge_image, images))),
        'tiled': (detect, list(map(tile_object, images))),
        'classes': (detect_all, images),
    }
    workloads = {name: (f, [x.image for x in inputs]) for name, (f, inputs) in cases.items()}
    workloads['baseline'] = detect, [image.image for image in images]
    workloads['clutter'] = detect, [cv2.resize(render_clutter(rng), (640, 480)) for _ in images]
    timings = protocol.time_interleaved(workloads, options.repeat_count)
    baseline_ms = timings['baseline'].median_ms
    rows = {
        name: {
            'ratio': timings[name].median_ms / baseline_ms,
            'F1': timings[name].summarise(inputs)['F1'],
        }
        for name, (_, inputs) in cases.items()
    }
    rows['classes']['class_count'] = 1 + len(other_models)
    for name in ('baseline', 'clutter'):
        rows[f'slowest_{name}'] = {'ratio': timings[name].input_ms.max() / baseline_ms}
    return rows


def time_training(task: str, repeat_count: int) -> Row:
    """Return the median seconds of training from the task's files, without the cache."""
    path = protocol.get_split_path(task, 'train')
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        trainers = {'bundles': lambda: hb_detector.learn(path, method='bundles')}
        if task in DLIB_TRAINING_TASKS:
            trainers['dlib'] = lambda: peers.train_dlib(task, Path(directory, 'template.svm'))
        if task == 'liquor':
            trainers['hierarchy'] = lambda: hb_detector.learn(path, method='hierarchy')
        for _ in range(repeat_count):
            for name, train in trainers.items():
                seconds.setdefault(name, []).append(protocol.time_call(train)[0])
    return {name: np.median(values) for name, values in seconds.items()}


def measure_training(options: Options) -> Rows:
    for method in ('bundles', 'hierarchy'):  # warm-up
        hb_detector.learn(protocol.read_split('liquor', 'train')[:5], method=method)
    tasks = options.select_tasks(TRAINING_TASKS)
    return {task: time_training(task, options.repeat_count) for task in tasks}
