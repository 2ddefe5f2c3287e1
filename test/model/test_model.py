import gc
import shutil
import tracemalloc

import cv2
import numpy as np
import pytest

import hb_detector
from hb_detector import Detector, LearnError
from hb_detector.drawing.model import draw_model
from hb_detector.model.model import find_shipped_models
from hb_detector.sources.spec import open_source


def test_loaded_model_detects_like_trained_model(model, model_path, evaluation_bag):
    with open_source(evaluation_bag) as source:
        image = next(iter(source)).read()
    loaded = hb_detector.load(model_path, with_crops=True)
    assert Detector(loaded).detect(image) == Detector(model).detect(image) != []
    assert (loaded.record, loaded.account()) == (model.record, model.account())
    assert {'source', 'seed', 'eta', 'part_examples', 'paper', 'boxes'} <= loaded.record.keys()


def test_same_seed_gives_same_bytes(training_bag, model_path, tmp_path):
    for seed in (0, 1):
        hb_detector.learn(training_bag, method='bundles', seed=seed).save(tmp_path / f'{seed}.hbm')
    assert (tmp_path / '0.hbm').read_bytes() == model_path.read_bytes()
    weights = [
        hb_detector.load(tmp_path / f'{seed}.hbm').classes[0].appearance.word_weights
        for seed in (0, 1)
    ]
    assert not np.array_equal(*weights)


def test_model_file_holds_no_image_and_no_frame_name(data_directory, open_archive, tmp_path):
    model = hb_detector.load(data_directory / 'format_3.hbm')
    model.save(tmp_path / 'a.hbm')
    name = model.classes[1].validation_report.initial_example
    assert name not in str(open_archive(tmp_path / 'a.hbm').index)
    assert name in hb_detector.load(tmp_path / 'a.hbm', with_crops=True).account()
    (tmp_path / 'a.hbm.crops').unlink()
    shared = hb_detector.load(tmp_path / 'a.hbm', with_crops=True)
    assert shared.classes[0].view_set.views[0].mean_image is shared.classes[1].mean_image is None
    assert draw_model(shared).shape == draw_model(model).shape


@pytest.mark.parametrize('source_name', ['format_4.hbm.crops', 'flag.png'])
def test_foreign_crops_file_is_ignored(model_path, data_directory, tmp_path, caplog, source_name):
    shutil.copy(model_path, tmp_path / 'a.hbm')
    shutil.copy(data_directory / source_name, tmp_path / 'a.hbm.crops')
    model = hb_detector.load(tmp_path / 'a.hbm', with_crops=True)
    assert model.classes[0].view_set.views[0].mean_image is None
    assert 'Ignored' in caplog.text


def test_unavailable_backbone_selects_bundles_unless_cascade_is_requested(data_directory, caplog):
    arguments = cv2.imread(str(data_directory / 'flag.png')), (10, 10, 90, 90)
    assert hb_detector.learn(*arguments).record['method'] == 'bundles'
    assert 'Using the method bundles, not cascade. Cannot download' in caplog.text
    with pytest.raises(LearnError, match='--backbone'):
        hb_detector.learn(*arguments, method='cascade')


def test_missing_file_error_names_path(tmp_path, assert_rejected):
    assert_rejected(tmp_path / 'absent', r'Cannot read the model .*absent')


@pytest.mark.parametrize('name', ['bottle', 'car', 'horse', 'mug'])
def test_shipped_model_loads_by_name_and_has_credit(name):
    model = hb_detector.load(name)
    assert name in find_shipped_models()
    assert model.labels == (name,)
    assert model.record['credit']


def test_unreferenced_model_is_freed_without_cycle_collector():
    hb_detector.load('mug')
    gc.disable()
    tracemalloc.start()
    try:
        hb_detector.load('mug')
        current_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert current_bytes < 0.1 * peak_bytes
