"""AP floors on real images. No model is scored on an image that it was trained on."""

import json

import protocol
import pytest

import hb_detector

pytestmark = pytest.mark.accuracy_floor


def read_image_paths(labels_path):
    images = json.loads(labels_path.read_text())['images']
    return {(labels_path.parent / image['file_name']).resolve() for image in images}


def measure_ap(model, task_directory, stride=1):
    """Return the AP on every `stride`-th test image of the task that `model` was trained on."""
    test_path = task_directory / 'test.json'
    assert read_image_paths(test_path).isdisjoint(read_image_paths(task_directory / 'train.json'))
    return protocol.compute_ap(model, protocol.read_examples(test_path)[::stride])


@pytest.mark.parametrize(('task', 'min_ap'), [('liquor', 0.94), ('lmo-can', 0.92)])
def test_bundles_reaches_ap_floor(shared_directory, task, min_ap):
    task_directory = shared_directory / 'data/tasks' / task
    model = hb_detector.learn(task_directory / 'train.json', method='bundles')
    assert measure_ap(model, task_directory) >= min_ap


def test_paper_preset_reaches_ap_floor(shared_directory):
    """The floor has a wide margin, because this preset's AP is sensitive to rounding."""
    task_directory = shared_directory / 'data/tasks/liquor'
    model = hb_detector.learn(task_directory / 'train.json', paper=True)
    assert measure_ap(model, task_directory, stride=4) >= 0.5


@pytest.mark.parametrize(
    ('name', 'task', 'min_ap'),
    [
        ('bottle', 'ethz-bottle-0', 0.97),
        ('mug', 'ethz-mug-0', 0.90),
        ('horse', 'horses-0', 0.94),
        ('car', 'sysu-car', 0.87),
    ],
)
def test_ready_model_reaches_ap_floor(shared_directory, name, task, min_ap):
    """Each floor is about 0.02 under the AP in docs/benchmarks.md."""
    model = hb_detector.load(name)
    assert model.record['source'] == task
    assert measure_ap(model, shared_directory / 'data/tasks' / task) >= min_ap
