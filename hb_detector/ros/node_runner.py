"""Play a bag through a detector node process over DDS, and collect its output."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rclpy.node import Node
from rclpy.serialization import deserialize_message

from hb_detector.bags.reader import BagReader, choose_image_topic
from hb_detector.core.boxes import Array
from hb_detector.core.errors import HbError
from hb_detector.core.progress import ProgressCallback, ignore_progress
from hb_detector.messages.detections import get_stamp
from hb_detector.messages.images import decode_image
from hb_detector.ros.config import NODE, PLAYBACK
from hb_detector.ros.lifecycle import create_executor, open_node
from hb_detector.ros.processes import ChildProcess, start_node, use_private_domain
from hb_detector.ros.publishers import OUTPUT_TOPICS
from hb_detector.ros.replay import check_rate, pace_messages
from hb_detector.ros.subscriptions import IMAGE_CLASSES

NAMESPACE = '/hb_detector_live'


class NodeError(HbError):
    """The detector node failed to start, or exited."""


class NodeResult(NamedTuple):
    """The node's output for one frame. For a skipped frame, only `stamp` is set."""

    stamp: int  # the frame's header stamp, in nanoseconds
    detections: Any  # a Detection2DArray: see `read_scored_labels`
    parts: Any  # a Detection2DArray
    debug_image: Array | None = None  # BGR, if `debug_images` was set


def play_through_node(
    model: Path,
    bag: Path,
    threshold: float | None = None,
    *,
    rate: float | None = 1.0,
    debug_images: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> list[NodeResult]:
    """Return a result for each frame of the bag's camera topic. All traffic stays on localhost.

    `rate` multiplies the recorded frame rate, so a slow node skips frames. With `rate=None`, each
    frame is published after the previous frame's result.
    """
    if rate is not None:
        check_rate(rate)
    parameters = {'model': model, 'threshold': threshold}
    topics = ['detections', 'parts', 'debug_image'] if debug_images else ['detections', 'parts']
    with BagReader(bag) as reader, use_private_domain(), open_node('hb_detector_live') as node:
        camera = reader.topics[choose_image_topic(reader)]
        frames = reader.read_raw_messages([camera.name])
        stamps = [get_stamp(reader.deserialize(frame)) for frame in frames]
        with start_node('detector_node', parameters, {'__ns': NAMESPACE}) as child:
            recorder = _OutputRecorder(node, child, topics)
            image_class = IMAGE_CLASSES[camera.msgtype]
            publisher = node.create_publisher(
                image_class, f'{NAMESPACE}/image', PLAYBACK.queue_depth
            )
            progress('starting the node', 0, None)
            if not recorder.spin_until(
                publisher.get_subscription_count, PLAYBACK.start_timeout_seconds
            ):
                raise NodeError(f'The node did not subscribe. Its output:\n{child.read_output()}')
            recorder.spin_until(lambda: False, PLAYBACK.discovery_seconds)

            frames = reader.read_raw_messages([camera.name])
            for index, frame in enumerate(pace_messages(frames, rate) if rate else frames):
                publisher.publish(frame.data)
                if rate is None or index == len(stamps) - 1:
                    recorder.wait_for_result(stamps[index])
                else:
                    for _ in range(2 * len(topics)):
                        recorder.executor.spin_once(timeout_sec=0)
                progress('playing through the node', index + 1, len(stamps))
    columns = [recorder.match_stamps(topic, stamps) for topic in topics]
    return list(map(NodeResult, stamps, *columns))


class _OutputRecorder:
    """Stores messages serialized, to take little CPU time from the running node."""

    def __init__(self, node: Node, child: ChildProcess, topics: list[str]) -> None:
        self.executor, self._child = create_executor(node), child
        self._received: dict[str, list[bytes]] = {topic: [] for topic in topics}
        for topic, received in self._received.items():
            message_class, name = OUTPUT_TOPICS[topic][0], f'{NAMESPACE}/{topic}'
            node.create_subscription(
                message_class, name, received.append, PLAYBACK.queue_depth, raw=True
            )

    def spin_until(self, predicate: Callable[[], object], timeout_seconds: float) -> bool:
        """Receive messages until `predicate` is true. Return False on timeout."""
        deadline = time.monotonic() + timeout_seconds
        while not predicate():
            if self._child.process.poll() is not None:
                raise NodeError(f'The node exited. Its output:\n{self._child.read_output()}')
            if time.monotonic() > deadline:
                return False
            self.executor.spin_once(timeout_sec=NODE.poll_seconds)
        return True

    def wait_for_result(self, stamp: int) -> None:
        """Wait for a new message with `stamp` on every topic, or until the timeout."""
        starts = {topic: len(received) for topic, received in self._received.items()}

        def has_result(topic: str) -> bool:
            return stamp in map(get_stamp, self._read_messages(topic, starts[topic]))

        self.spin_until(lambda: all(map(has_result, starts)), PLAYBACK.result_timeout_seconds)

    def match_stamps(self, topic: str, stamps: list[int]) -> list[Any]:
        """Return `topic`'s message, or None, for each stamp. Equal stamps are matched in order."""
        queues: dict[int, deque[Any]] = defaultdict(deque)
        for message in self._read_messages(topic):
            content = decode_image(message) if topic == 'debug_image' else message
            queues[get_stamp(message)].append(content)
        return [queues[stamp].popleft() if queues[stamp] else None for stamp in stamps]

    def _read_messages(self, topic: str, start_index: int = 0) -> Iterator[Any]:
        for data in self._received[topic][start_index:]:
            yield deserialize_message(data, OUTPUT_TOPICS[topic][0])
