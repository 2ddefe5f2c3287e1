"""Helpers for the launch_testing suites."""

import time
from pathlib import Path

from ament_index_python import get_package_share_directory
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_testing.actions import ReadyToTest
from launch_testing.util import KeepAliveProc

from hb_detector.ros.lifecycle import create_executor
from launch import LaunchDescription

TIMEOUT_SECONDS = 180


def describe_launch(name, *forwarded_names, **arguments):
    """Return the test description for an installed launch file."""
    path = Path(get_package_share_directory('hb_detector'), 'launch', f'{name}.launch.py')
    arguments |= {argument: LaunchConfiguration(argument) for argument in forwarded_names}
    source = PythonLaunchDescriptionSource(str(path))
    include = IncludeLaunchDescription(source, launch_arguments=arguments.items())
    return LaunchDescription([include, KeepAliveProc(), ReadyToTest()])


def wait_for_message(
    node, message_class, topic, predicate=lambda message: True, on_poll=lambda: None
):
    """Return the first message on `topic` that satisfies `predicate`."""
    received = []
    node.create_subscription(message_class, topic, received.append, 10)
    executor = create_executor(node)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(map(predicate, received)):
        assert time.monotonic() < deadline, f'No matching message on {topic}'
        on_poll()
        executor.spin_once(timeout_sec=0.1)
    executor.remove_node(node)
    return next(filter(predicate, received))
