import numpy as np
import pytest
from results_file import read_results, update_results


def test_update_replaces_only_its_own_section(tmp_path):
    path = tmp_path / 'results.json'
    update_results(path, 'first', {'rows': {'old': {'AP': 0.5}}})
    update_results(path, 'second', {'rows': {'task': {'curve': np.arange(2)}}})
    update_results(path, 'first', {'rows': {'new': {'AP': np.float32(1 / 3)}}})
    assert read_results(path) == {
        'first': {'rows': {'new': {'AP': 0.33333}}},
        'second': {'rows': {'task': {'curve': [0, 1]}}},
    }


def test_nan_is_rejected_and_the_file_is_kept(tmp_path):
    path = tmp_path / 'results.json'
    update_results(path, 'first', {'rows': {}})
    with pytest.raises(ValueError, match='JSON compliant'):
        update_results(path, 'first', {'rows': {'task': {'AP': np.nan}}})
    assert read_results(path) == {'first': {'rows': {}}}
