"""Accuracy of bundles, of `--paper`, and of the ready models."""

import numpy as np
import protocol
from protocol import ImageResults, Options, Row, Rows

import hb_detector

RECALL_POINTS = np.linspace(0, 1, 41)
FPPI_POINTS = np.linspace(0, 1.5, 31)  # false positives per image
FIVE_IMAGE_TASKS = *protocol.ETHZ_TASKS, 'horses-0'
PAPER_TASKS = *protocol.ETHZ_TASKS, 'views-car', 'liquor'
READY_MODELS = 'bottle', 'mug', 'horse', 'car'
TRIAL_COUNT = 5  # of each ETHZ class


def summarise_with_curves(results: ImageResults) -> Row:
    """Return the metrics, and the class means of both curves in percent at fixed points."""
    precisions, detection_rates = [], []
    for curve in protocol.compute_class_curves(results):
        recall, precision = curve.compute_precision_curve()
        precisions.append([precision[recall >= x].max(initial=0) for x in RECALL_POINTS])
        fppi, rate = curve.compute_detection_rate_curve()
        detection_rates.append([rate[fppi <= x].max(initial=0) for x in FPPI_POINTS])
    return protocol.compute_metrics(results) | {
        key: np.rint(100 * np.mean(values, axis=0)).astype(int)
        for key, values in [('precision', precisions), ('detection_rate', detection_rates)]
    }


def detect_task(options: Options, task: str, split: str = 'train', **settings) -> ImageResults:
    model = protocol.train_model(protocol.read_split(task, split), **settings)
    return protocol.detect_images(model, options.read_test_images(task))


def measure_bundles(options: Options) -> Rows:
    rows = {}
    for task in options.select_tasks(protocol.SINGLE_CLASS_TASKS + protocol.ROBOT_TASKS):
        results = detect_task(options, task)
        rows[task] = summarise_with_curves(results) | {
            'class_count': len(protocol.compute_class_curves(results)),
            'train_count': len(protocol.read_split(task, 'train')),
            'test_count': len(results),
        }
    return rows


def measure_paper(options: Options) -> Rows:
    return {
        task: summarise_with_curves(detect_task(options, task, paper=True))
        for task in options.select_tasks(PAPER_TASKS)
    }


def measure_five_images(options: Options) -> Rows:
    return {
        task: protocol.compute_metrics(detect_task(options, task, 'train5'))
        for task in options.select(FIVE_IMAGE_TASKS, FIVE_IMAGE_TASKS[:1])
    }


def measure_trials(options: Options, **settings) -> Rows:
    """Return the AP of each ETHZ class in the trials after the first."""
    return {
        task: {
            'APs': [
                protocol.compute_metrics(detect_task(options, f'{task[:-1]}{trial}', **settings))[
                    'AP'
                ]
                for trial in range(1, options.select(TRIAL_COUNT, 2))
            ]
        }
        for task in options.select(protocol.ETHZ_TASKS, protocol.ETHZ_TASKS[:1])
    }


def measure_ready_models(options: Options) -> Rows:
    rows = {}
    for name in READY_MODELS:
        model = hb_detector.load(name)
        task = model.record['source']
        rows[name] = {
            'task': task,
            'AP': protocol.compute_ap(model, options.read_test_images(task)),
        }
    return rows
