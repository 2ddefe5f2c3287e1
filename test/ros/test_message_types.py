"""The vision_msgs and tf2_msgs in use, generated or installed, must be upstream's types."""

import json
import os
from pathlib import Path

import pytest

packages = pytest.importorskip('ament_index_python.packages')

UPSTREAM_HASHES = {
    'Detection2DArray': '214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968',
    'Detection3DArray': '793f5eab9595ac1c0da07873cc859db42eae51f0ee76056db8562515d830e018',
    'VisionInfo': '95d3116a17484ad91c9a2686e1d54890bbfc3ff6c6a2de137738c4950d45d284',
}


def test_tf_message_has_the_upstream_fields():
    from tf2_msgs.msg import TFMessage

    expected = {'transforms': 'sequence<geometry_msgs/TransformStamped>'}
    assert TFMessage.get_fields_and_field_types() == expected


@pytest.mark.skipif(os.environ.get('ROS_DISTRO') == 'humble', reason='Humble has no type hashes')
@pytest.mark.parametrize('name', UPSTREAM_HASHES)
def test_type_hash_matches_upstream(name):
    path = Path(packages.get_package_share_directory('vision_msgs'), 'msg', f'{name}.json')
    entry = json.loads(path.read_text())['type_hashes'][0]
    assert entry['type_name'] == f'vision_msgs/msg/{name}'
    assert entry['hash_string'] == f'RIHS01_{UPSTREAM_HASHES[name]}'
