"""launch_test learner.py source:=BAG output:=MODEL"""

import unittest

import launch_testing
from harness import TIMEOUT_SECONDS, describe_launch

import hb_detector


def generate_test_description():
    return describe_launch(
        'learner', 'source', 'output', seed='3', paper='true', label_topic='/labels'
    )


class TestRunning(unittest.TestCase):
    def test_node_exits_after_training(self, proc_info, proc_output):
        proc_output.assertWaitFor('Wrote', timeout=TIMEOUT_SECONDS)
        proc_info.assertWaitForShutdown(process='learner_node', timeout=TIMEOUT_SECONDS)


@launch_testing.post_shutdown_test()
class TestAfterShutdown(unittest.TestCase):
    def test_exit_code_is_0_and_model_is_written(self, proc_info, test_args):
        launch_testing.asserts.assertExitCodes(proc_info, process='learner_node')
        self.assertEqual(list(hb_detector.load(test_args['output']).labels), ['teapot'])
