"""The shipped RViz configuration must match the node's topics."""

from pathlib import Path

import pytest

pytest.importorskip('rclpy')

import yaml

from hb_detector.ros.publishers import OUTPUT_TOPICS

CONFIG_PATH = Path(__file__).parents[2] / 'config/detector.rviz'


def test_displays_match_topic_types_and_only_camera_is_disabled():
    displays = yaml.safe_load(CONFIG_PATH.read_text())['Visualization Manager']['Displays']
    actual = [
        (
            display['Class'].split('/')[1],
            OUTPUT_TOPICS[display['Topic']['Value']][0].__name__,
            display['Enabled'],
        )
        for display in displays
    ]
    assert actual == [
        ('Image', 'Image', True),
        ('MarkerArray', 'MarkerArray', True),
        ('Camera', 'Image', False),
    ]
