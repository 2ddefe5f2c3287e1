"""launch_test replay_commands.py bag:=BAG expects_commands:=BOOL [topics:=... all_topics:=...]"""

import unittest

from geometry_msgs.msg import Twist
from harness import describe_launch, wait_for_message
from sensor_msgs.msg import Image

from hb_detector.ros.lifecycle import open_node

LOOP_COUNT = 10  # the bag has one command and one frame


def generate_test_description():
    return describe_launch('replay', 'bag', model='mug', autostart='false', rviz='false')


class TestRunning(unittest.TestCase):
    def test_commands_are_published_only_on_request(self, test_args):
        commands, frames = [], []
        with open_node('robot') as node:
            node.create_subscription(Twist, '/cmd_vel', commands.append, 10)
            node.create_subscription(Image, '/camera/image_raw', frames.append, 10)
            wait_for_message(node, Image, '/camera/image_raw', lambda _: len(frames) >= LOOP_COUNT)
            if test_args['expects_commands'] == 'True':
                self.assertEqual(wait_for_message(node, Twist, '/cmd_vel').linear.x, 0.5)
            else:
                self.assertEqual((commands, node.count_publishers('/cmd_vel')), ([], 0))
