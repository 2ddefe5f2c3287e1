import runpy

import protocol
import pytest

from hb_detector import Box, Label
from hb_detector.evaluation.metrics import ScoredBox


def test_metrics_equal_the_independent_scorer_on_several_classes(shared_directory):
    rng, names = protocol.create_rng(), ['ball', 'robot', 'only_ignored']
    results, annotations, detections = [], [], []
    for image_id in range(30):
        labels, scored_boxes = [], []
        for class_index in rng.choice(3, 4, p=[0.7, 0.2, 0.1]):
            box, is_ignored = Box(*rng.uniform(20, 200, 4)), class_index == 2 or rng.random() < 0.1
            detected_box, score = Box(*rng.normal(box, 8)), rng.random()
            labels.append(Label(box, names[class_index], ignore=is_ignored))
            scored_boxes.append(ScoredBox(names[class_index], score, detected_box))
            ids = {'image_id': image_id, 'category_id': class_index}
            annotations.append(ids | {'id': len(annotations), 'bbox': box, 'iscrowd': is_ignored})
            detections.append(ids | {'bbox': detected_box, 'score': score})
        results.append((labels, scored_boxes))
    coco = {'categories': names, 'images': results, 'annotations': annotations}
    expected = runpy.run_path(str(shared_directory / 'score.py'))['score'](coco, detections)
    actual = protocol.compute_metrics(results)
    assert 0 < expected['AP'] < 1
    assert (actual['AP'], actual['DR@0.4']) == pytest.approx((expected['AP'], expected['DR@0.4']))


def test_timed_functions_alternate_after_a_warm_up():
    calls = []

    def record_call(value):
        calls.append(value)
        return value.upper()

    workloads = {'first': (record_call, 'ab'), 'second': (record_call, 'xy')}
    timings = protocol.time_interleaved(workloads, repeat_count=2)
    assert ''.join(calls) == 'ax' + 'axby' * 2
    assert timings['second'].outputs == ['X', 'Y']
    assert timings['second'].input_ms.shape == (2,)


def test_cache_writes_each_key_once_and_keeps_no_partial_file(monkeypatch, tmp_path):
    def write_and_fail(path):
        path.write_text('partial')
        raise KeyboardInterrupt

    monkeypatch.setattr(protocol, 'CACHE_DIRECTORY', tmp_path)
    with pytest.raises(KeyboardInterrupt):
        protocol.cache_file('key', '.txt', write_and_fail)
    path = protocol.cache_file('key', '.txt', lambda path: path.write_text('complete'))
    assert protocol.cache_file('key', '.txt', write_and_fail).read_text() == 'complete'
    assert protocol.cache_file('other key', '.txt', lambda path: path.touch()) != path
