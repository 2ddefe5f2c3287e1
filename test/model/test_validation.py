"""Inconsistent arrays are rejected at load time, because the kernels do not check indices."""

from dataclasses import fields, replace

import numpy as np
import pytest

import hb_detector
from hb_detector.hierarchy.tree import Tree


@pytest.fixture(scope='module')
def bundles_class(data_directory):
    return hb_detector.load(data_directory / 'format_1.hbm').classes[0]


@pytest.fixture(scope='module')
def hierarchy_class(data_directory):
    return hb_detector.load(data_directory / 'format_2.hbm').classes[0]


@pytest.fixture
def assert_invalid(tmp_path, assert_rejected):
    def assert_invalid(class_model):
        hb_detector.Model({}, (class_model,)).save(tmp_path / 'invalid.hbm')
        assert_rejected(tmp_path / 'invalid.hbm', 'damaged')

    return assert_invalid


def test_invalid_bundles_array_is_rejected(bundles_class, assert_invalid):
    appearance = bundles_class.appearance
    truncated = replace(appearance, word_weights=appearance.word_weights[1:])
    assert_invalid(replace(bundles_class, appearance=truncated))


@pytest.mark.parametrize('name', [field.name for field in fields(Tree)])
def test_invalid_tree_array_is_rejected(hierarchy_class, assert_invalid, name):
    tree = hierarchy_class.tree
    array = getattr(tree, name)
    for invalid in (array[1:], array[..., None], array.astype(np.float32), array * 1e30):
        assert_invalid(replace(hierarchy_class, tree=replace(tree, **{name: invalid})))


def test_invalid_hierarchy_field_is_rejected(hierarchy_class, assert_invalid):
    valid, background = hierarchy_class, hierarchy_class.background
    for invalid in (
        replace(
            valid,
            background=replace(background, whitening_matrix=background.whitening_matrix[:, :16]),
        ),
        replace(valid, box=valid.box * (1, 1, 0, 1)),
        replace(valid, box=valid.box * (1, 1, 50, 50)),
        replace(valid, context_weights=valid.context_weights[1:]),
        replace(valid, evidence_threshold=0.0),
        replace(valid, image_size=float('nan')),
        replace(valid, search_limits=replace(valid.search_limits, max_rotation=1e9)),
        replace(valid, mean_image=valid.mean_image[0]),
    ):
        assert_invalid(invalid)
