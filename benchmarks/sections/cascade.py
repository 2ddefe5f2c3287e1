"""Accuracy of `--method cascade`, what each of its cues adds, and its speed."""

import itertools
from dataclasses import replace

import cv2
import numpy as np
import protocol
from protocol import Options, Row, Rows

import hb_detector
from hb_detector import LabelledImage, Model
from hb_detector.sources.spec import open_source
from sections import accuracy, peers, robustness

ABLATION_TASKS = 'ethz-bottle-0', 'ethz-giraffe-0', 'horses-0', 'robot-soccer'
# The factors on the fusion's weights, in the order of CUE_NAMES.
ABLATIONS = {
    'No parse': (1, 1, 1, 0, 1, 1, 1),
    'No parse or template': (1, 1, 0, 0, 0, 1, 1),
    'No discriminant': (1, 1, 1, 1, 1, 1, 0),
    'No verifier perceptron': (0, 1, 1, 1, 1, 1, 1),
    'No proposer score': (1, 0, 1, 1, 1, 1, 1),
}
TIMED_TASKS = 'robot-soccer', 'robot-buoys', 'robot-cones', 'robot-bin', 'liquor'
TIMED_FRAME_COUNT = 16
METHODS = 'cascade', 'bundles'


def score_model(options: Options, task: str, split: str = 'train', **settings: int) -> Row:
    results = accuracy.detect_task(options, task, split, method='cascade', **settings)
    return protocol.compute_metrics(results)


def measure_accuracy(options: Options) -> Rows:
    """A robot task's row is that of the seed with the median AP."""
    rows, tasks = {}, (task for task in protocol.SINGLE_CLASS_TASKS if task != 'views-car')
    for task in options.select_tasks([*protocol.ROBOT_TASKS, *tasks]):
        runs = [score_model(options, task)]
        if task in protocol.ROBOT_TASKS:
            runs += [score_model(options, task, seed=seed) for seed in (1, 2)]
        rows[task] = sorted(runs, key=lambda row: row['AP'])[len(runs) // 2]
        if protocol.get_split_path(task, 'train5').exists():
            rows[task]['five_images_AP'] = score_model(options, task, 'train5')['AP']
    return rows


def measure_trials(options: Options) -> Rows:
    return accuracy.measure_trials(options, method='cascade')


def measure_cues(options: Options) -> Rows:
    """Use the models of five images, whose AP leaves room for a difference."""
    rows = {}
    for task in options.select(ABLATION_TASKS, ABLATION_TASKS[:1]):
        model = protocol.train_model(protocol.read_split(task, 'train5'), method='cascade')
        variants = {
            name: [replace(x, weights=x.weights * factors) for x in model.cascade.fusions]
            for name, factors in ABLATIONS.items()
        }
        variants['No template scan'] = [replace(x, is_scanned=False) for x in model.cascade.fusions]
        rows[task] = {
            name: protocol.compute_ap(
                replace(model, cascade=replace(model.cascade, fusions=tuple(fusions))),
                options.read_test_images(task),
            )
            for name, fusions in variants.items()
        }
    return rows


def repaint_blue_as_red(image: np.ndarray) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    hsv[(hsv[..., 0] > 90) & (hsv[..., 0] < 135), 0] = 0
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)


def count_blue_cones(model: Model, images: list[LabelledImage]) -> int:
    results = protocol.detect_images(model, images, threshold=0.5)
    return sum(d.label == 'blue_cone' for _, detections in results for d in detections)


def measure_robustness(options: Options) -> Rows:
    """Repaint objects, remove training boxes, rotate training images, and rescale frames."""
    cones, rng = options.read_test_images('robot-cones'), protocol.create_rng()
    model = protocol.train_task('robot-cones', method='cascade')
    repainted = [replace(x, image=repaint_blue_as_red(x.image)) for x in cones]
    incomplete = [
        replace(x, labels=tuple(label for label in x.labels if rng.random() < 0.5))
        for x in protocol.read_split('robot-cones', 'train')
    ]
    rows = {
        'colour': {
            'blue': count_blue_cones(model, cones),
            'red': count_blue_cones(model, repainted),
        },
        'half_labels': {
            'AP': protocol.compute_ap(protocol.train_model(incomplete, method='cascade'), cones)
        },
    }
    for task in options.select_tasks(protocol.STUDY_TASKS):
        splits = protocol.read_split(task, 'train'), options.read_test_images(task)
        rows[task] = robustness.score_rotated_examples(*splits, rng, method='cascade')
    for method, scale in itertools.product(METHODS, (0.4, 2.5)):
        images = [rescale_image(x, scale) for x in options.read_test_images('liquor')[::3]]
        results = protocol.detect_images(protocol.train_task('liquor', method=method), images)
        rows[f'{method}_{scale}'] = protocol.compute_metrics(results)
    return rows


def rescale_image(example: LabelledImage, scale: float) -> LabelledImage:
    """Pad a reduced image to its former size, as if the object were further away."""
    image = cv2.resize(example.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    margins = np.maximum(np.subtract(example.image.shape, image.shape), 0)
    labels = (replace(x, box=hb_detector.Box(*np.multiply(x.box, scale))) for x in example.labels)
    return LabelledImage(np.pad(image, [(0, margin) for margin in margins]), tuple(labels))


def paste_copy(example: LabelledImage) -> LabelledImage:
    """Paste the labelled object at the further side of the frame."""
    (x, y, w, h), image = map(int, example.labels[0].box), example.image.copy()
    left = 10 if x > (image.shape[1] - w) / 2 else image.shape[1] - w - 10
    image[y : y + h, left : left + w] = example.image[y : y + h, x : x + w]
    return replace(example, image=image)


def measure_copies(options: Options) -> Rows:
    """Train on liquor frames that show the bottle without a label."""
    with open_source(protocol.TRAINING_BAG) as source:
        labels = {frame.stamp: frame.labels for frame in source.match_labels()}
        video = [LabelledImage(frame.read(), labels.get(frame.stamp) or ()) for frame in source]
    examples, images = protocol.read_split('liquor', 'train'), options.read_test_images('liquor')
    variants = {'plain': examples, 'pasted': list(map(paste_copy, examples)), 'video': video}
    return {
        method: {
            name: protocol.compute_metrics(
                protocol.detect_images(protocol.train_model(variant, method=method), images)
            )
            for name, variant in variants.items()
        }
        for method in METHODS
    }


def measure_speed(options: Options) -> Rows:
    rows = {}
    for task in options.select_tasks(TIMED_TASKS):
        images = options.read_test_images(task)
        images = images[:: max(len(images) // TIMED_FRAME_COUNT, 1)]
        detect = protocol.create_detect_function(protocol.train_task(task, method='cascade'))
        workloads = {'cascade': (detect, [image.image for image in images])}
        if options.yolo_path:
            workloads['yolo'] = peers.create_yolo_workload(options.yolo_path, images)
        timings = protocol.time_interleaved(workloads, options.repeat_count)
        rows[task] = timings['cascade'].summarise(images)
        rows[task]['yolo_ms'] = timings['yolo'].median_ms if options.yolo_path else None
    path = protocol.get_split_path('liquor', 'train')
    rows['liquor']['training_seconds'], _ = protocol.time_call(
        lambda: hb_detector.learn(path, method='cascade')
    )
    return rows
