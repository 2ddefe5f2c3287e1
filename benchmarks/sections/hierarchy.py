"""The hierarchy method: detection accuracy, classification on Caltech, and speed."""

import itertools
from dataclasses import replace

import cv2
import numpy as np
import protocol
from protocol import Options, Rows

from hb_detector import Box, Label, LabelledImage, Model
from hb_detector.augmentation.negatives import render_clutter
from hb_detector.workflows.classify import Classifier

VARIANT_TASKS = 'liquor', 'lmo-can'  # also trained on one image, and tested half occluded
CALTECH_CLASSES = 'aeroplanes', 'motorbikes', 'background', 'leaves', 'faces'
CALTECH_PAIRS = [(a, b) for a in range(len(CALTECH_CLASSES)) for b in range(a)]
# Bouchard and Triggs' error percentages by part count, in the order of CALTECH_PAIRS.
PUBLISHED_ERRORS = {
    3: (1.66, 1.4, 0.0, 3.31, 0.0, 2.15, 1.10, 0.0, 0.0, 6.45),
    1: (2.0, 2.79, 0.0, 4.97, 0.0, 8.6, 2.3, 1.0, 0.9, 12.9),
}
SPEED_SETTINGS = {'min_size': 80}, {}, {'min_size': 40}, {'min_size': 80, 'max_rotation': 45}


def occlude_half(image: LabelledImage, rng: np.random.Generator) -> LabelledImage:
    """Cover the top, bottom, left or right half of each box with synthetic clutter."""
    pixels = image.image.copy()
    for label in image.labels:
        x, y, w, h = (max(round(value), 0) for value in label.box)
        crop = np.rot90(pixels[y : y + h, x : x + w], rng.integers(4))
        half = crop[: len(crop) // 2]
        half[:] = cv2.resize(render_clutter(rng), half.shape[1::-1], interpolation=cv2.INTER_AREA)
    return replace(image, image=pixels)


def measure_accuracy(options: Options) -> Rows:
    """Score the hierarchy. Bundles are scored only on the variants, which no other section has."""
    rows = {}
    for task in options.select_tasks(protocol.SINGLE_CLASS_TASKS):
        examples, images = protocol.read_split(task, 'train'), options.read_test_images(task)
        variants = {task: (examples, images)}
        if task in VARIANT_TASKS:
            rng = protocol.create_rng()
            variants[f'{task}, one training image'] = examples[:1], images
            variants[f'{task}, half occluded'] = examples, [occlude_half(x, rng) for x in images]
        for name, (train, test) in variants.items():
            model = protocol.train_model(train, method='hierarchy')
            rows[name] = protocol.compute_metrics(protocol.detect_images(model, test))
            if name != task:
                rows[name]['bundles_AP'] = protocol.compute_ap(protocol.train_model(train), test)
    return rows


def read_caltech_images(split: str, class_name: str, stride: int) -> list[np.ndarray]:
    paths = sorted((protocol.DATA_DIRECTORY / 'caltech' / split / class_name).iterdir())
    return [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths[::stride]]


def train_caltech_models(options: Options, part_count: int) -> list[Model]:
    """Train each class on its own images alone, with no bounding boxes."""
    models = []
    for name in CALTECH_CLASSES:
        examples = [
            LabelledImage(image, (Label(Box(0, 0, *image.shape[::-1]), name, is_loose=True),))
            for image in read_caltech_images('train', name, options.select(1, 16))
        ]
        models.append(protocol.train_model(examples, method='hierarchy', parts=part_count))
    return models


def measure_caltech(options: Options) -> Rows:
    """Return the error percentage of each pair of classes. A tie counts as an error."""
    rows = {f'{CALTECH_CLASSES[a]}, {CALTECH_CLASSES[b]}': {} for a, b in CALTECH_PAIRS}
    for part_count, published_errors in PUBLISHED_ERRORS.items():
        classifier, is_error = Classifier(train_caltech_models(options, part_count)), []
        for index, name in enumerate(CALTECH_CLASSES):
            images = read_caltech_images('test', name, options.select(1, 30))
            scores = np.array([classifier.compute_scores(image) for image in images])
            is_error.append(scores[:, [index]] <= scores)
        for row, (a, b), published in zip(
            rows.values(), CALTECH_PAIRS, published_errors, strict=True
        ):
            errors = np.concatenate([is_error[a][:, b], is_error[b][:, a]])
            row |= {
                f'error_{part_count}': 100 * errors.mean(),
                f'published_{part_count}': published,
            }
    return rows


def measure_speed(options: Options) -> Rows:
    """Time detection beside OpenCV's SIFT."""
    images = options.read_test_images('liquor')
    frames = [image.image for image in images]
    model, sift = protocol.train_task('liquor', method='hierarchy'), cv2.SIFT_create()
    workloads = {
        ', '.join(itertools.starmap('{}={}'.format, settings.items())) or 'defaults': (
            protocol.create_detect_function(model, **settings),
            frames,
        )
        for settings in SPEED_SETTINGS
    }
    grey_frames = [cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in frames]
    workloads['sift'] = lambda frame: sift.detectAndCompute(frame, None), grey_frames
    timings = protocol.time_interleaved(workloads, repeat_count=1)
    rows = {'sift': {'ms': timings.pop('sift').median_ms}}
    rows['detect'] = {name: timing.summarise(images) for name, timing in timings.items()}
    return rows
