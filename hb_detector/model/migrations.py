"""Convert the JSON index of an older format version to the current one.

Every string here is a key in released files and must never change. Arrays keep their member names.
"""

from copy import deepcopy
from typing import Any

import numpy as np

from hb_detector.model.archive import Members, parse_array, serialize_array

# For the object (or list of objects) at each version 2 key: its keys that version 3 renamed.
_VERSION_3_RENAMES = {
    'classes': {
        'views': 'view_set',
        'limits': 'search_limits',
        'review': 'validation_report',
        'setting': 'context_weights',
        'photo_size': 'image_size',
        'typical': 'median_evidence',
        'halfway': 'evidence_threshold',
        'picture': 'mean_image',
    },
    'limits': {'min_share': 'min_relative_size'},
    'review': {
        'examples': 'example_count',
        'held_out_ap': 'cross_validated_ap',
        'misfits': 'outlier_examples',
        'rare': 'underrepresented_examples',
        'first': 'initial_example',
        'supervised': 'supervised_ranking',
        'held_out': 'held_out_count',
        'found': 'detected_count',
    },
    'views': {'each': 'views', 'channels': 'hog_pca'},
    'each': {'picture': 'mean_image', 'examples': 'example_count', 'coarse': 'coarse_templates'},
    'shape': {
        'layout': 'part_layout',
        'pairs': 'reference_pairs',
        'sigmas': 'relation_stds',
        'peaks': 'max_part_scores',
    },
    'template': {'steps': 'regression_weights'},
    'appearance': {'commonness': 'background_mean', 'colour_weights': 'color_weights'},
    'vocabulary': {'basis': 'projection', 'words': 'centroids'},
    'priors': {
        'small': 'min_typical_scale',
        'large': 'max_typical_scale',
        'turn': 'max_typical_rotation',
        'mirrored': 'mirrored_fraction',
    },
    'scorer': {'centres': 'offsets', 'ceilings': 'max_contributions', 'spread': 'scale'},
    'background': {'centre': 'whitening_offset', 'basis': 'whitening_matrix'},
    'tree': {
        'part_spreads': 'part_stds',
        'presence': 'presence_probabilities',
        'parents': 'parent_probabilities',
        'offsets': 'feature_offsets',
        'spreads': 'feature_stds',
        'means': 'descriptor_means',
        'variances': 'descriptor_variances',
    },
    'trials': {'parts': 'part_count', 'likelihood': 'log_likelihood_ratio'},
}


def migrate_index(index: dict[str, Any], version: int, members: Members) -> dict[str, Any]:
    """Return a copy of an index of format `version` in the current format. Updates `members`."""
    if version < 3:  # version 2 only added the hierarchy family to version 1
        index = _migrate_to_version_3(index)
    if version < 4 and 'shared' in index:
        index = _migrate_cascade_to_version_4(deepcopy(index), members)
    return index


def _migrate_cascade_to_version_4(index: dict[str, Any], members: Members) -> dict[str, Any]:
    """Add a discriminant that scores 0, and move each held-out AP to its class's report."""
    shared, feature_count = index['shared'], 2778
    name = shared['verifier'][1]['bias']
    shape = len(parse_array(name, members[name])), feature_count, len(index['classes'])
    if len(shared['fusions']) != shape[2] or shape[0] * shape[2] > len(members):
        raise ValueError(f'the cascade cannot have {shape[0]} members and {shape[2]} classes')
    arrays = {'mean': np.zeros(shape[1]), 'std': np.ones(shape[1]), 'weights': np.zeros(shape)}
    shared['discriminant'] = {key: f'discriminant/{key}' for key in arrays}
    for key, array in arrays.items():
        members[f'discriminant/{key}'] = serialize_array(array.astype(np.float32))
    for fusion, entry in zip(shared['fusions'], index['classes'], strict=True):
        name, fusion['is_scanned'] = fusion['weights'], False
        members[name] = serialize_array(np.append(parse_array(name, members[name]), 0))
        entry['validation_report']['cross_validated_ap'] = fusion.pop('held_out_ap')
    return index


def _migrate_to_version_3(index: dict[str, Any]) -> dict[str, Any]:
    classes = [
        {'family': 'hierarchy' if 'tree' in entry else 'bundles', **_rename_keys(entry, 'classes')}
        for entry in index['classes']
    ]
    return {**index, 'classes': classes}


def _rename_keys(value: Any, parent_key: str) -> Any:
    if isinstance(value, list):
        return [_rename_keys(item, parent_key) for item in value]
    if isinstance(value, dict):
        renames = _VERSION_3_RENAMES.get(parent_key, {})
        return {renames.get(key, key): _rename_keys(item, key) for key, item in value.items()}
    return value
