"""Scalars and counts that detection cannot use are rejected at load time."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hb_detector
from hb_detector.bundles.views import Shape


@pytest.fixture(scope='module')
def class_model():
    return hb_detector.load(Path(__file__).parents[1] / 'data/format_1.hbm').classes[0]


@pytest.fixture
def assert_damaged(tmp_path, class_model):
    def assert_damaged(pattern, **changes):
        hb_detector.Model({}, (replace(class_model, **changes),)).save(tmp_path / 'invalid.hbm')
        with pytest.raises(hb_detector.ModelError, match=f'damaged.*{pattern}'):
            hb_detector.load(tmp_path / 'invalid.hbm')

    return assert_damaged


@pytest.mark.parametrize(
    ('section', 'name', 'values'),
    [
        ('priors', 'mirrored_fraction', [0, 1]),
        ('priors', 'min_typical_scale', [0, 1e300]),
        ('priors', 'max_typical_scale', [0, 1e300]),
        ('priors', 'max_typical_rotation', [-1, 4]),
        ('scorer', 'threshold', [-1e300, 1e300]),
        ('scorer', 'scale', [0, 1e300]),
        ('search_limits', 'min_size', [0, 1e300]),
        ('search_limits', 'min_relative_size', [0, 1e300]),
        ('search_limits', 'max_rotation', [-1, 1e9]),
    ],
)
def test_scalar_out_of_range_is_rejected(class_model, assert_damaged, section, name, values):
    for value in values:
        invalid = replace(getattr(class_model, section), **{name: value})
        assert_damaged(f'{name} is', **{section: invalid})


@pytest.mark.parametrize('count', [0, 65])
def test_view_count_out_of_range_is_rejected(class_model, assert_damaged, count):
    view_set = replace(class_model.view_set, views=class_model.view_set.views[:1] * count)
    assert_damaged(f'view count is {count}', view_set=view_set)


@pytest.mark.parametrize(
    ('changes', 'pattern'),
    [
        ({'shape': Shape.from_fixed_stds(np.ones((1, 6)))}, 'part count is 1'),
        ({'shape': Shape.from_fixed_stds(np.ones((129, 6)))}, 'part count is 129'),
        ({'shape': Shape.from_fixed_stds(np.ones((2, 6)), np.tile([0, 1], (65, 1)))}, 'is 65'),
        ({'coarse_templates': np.zeros((2, 18, 101, 1, 16), np.float32)}, 'side is 101'),
    ],
)
def test_view_dimension_out_of_range_is_rejected(class_model, assert_damaged, changes, pattern):
    first, *others = class_model.view_set.views
    view_set = replace(class_model.view_set, views=(replace(first, **changes), *others))
    assert_damaged(pattern, view_set=view_set)
