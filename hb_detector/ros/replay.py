"""Publish a bag's messages, on machines without rosbag2."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.time import Time
from rosbags.interfaces import QosDurability
from rosgraph_msgs.msg import Clock

from hb_detector.bags.reader import BagReader
from hb_detector.bags.records import RawMessage, Topic
from hb_detector.core.errors import SettingError, SourceError
from hb_detector.ros.config import NODE, PLAYBACK
from hb_detector.ros.lifecycle import import_message_class, open_node
from hb_detector.ros.subscriptions import IMAGE_CLASSES, INFO_CLASSES

CLOCK_TOPIC = '/clock'
DEFAULT_TYPES = {*IMAGE_CLASSES, *INFO_CLASSES, 'tf2_msgs/msg/TFMessage', 'rosgraph_msgs/msg/Clock'}


def replay_bag(
    bag: Path,
    rate: float = 1.0,
    loop: bool = False,
    clock: bool = False,
    topic_names: Sequence[str] = (),
    all_topics: bool = False,
) -> None:
    """Publish a bag's DEFAULT_TYPES, or `topic_names`, at `rate` times the recorded speed.

    Playback starts when a camera topic has a subscriber, or any topic if the bag has no camera.
    With `clock`, the recorded time is published on /clock. Ctrl-C returns normally.
    """
    check_rate(rate)
    with (
        suppress(KeyboardInterrupt),
        BagReader(bag) as reader,
        open_node('hb_detector_replay') as node,
    ):
        logger, topics = node.get_logger(), select_topics(reader, topic_names, all_topics)
        publishers = _create_publishers(node, topics, skips_clock=clock)
        if not publishers:
            raise SourceError(
                f'{bag} has no selected topic with messages of an installed type. '
                f'Choose with --topic among {", ".join(reader.topics)}.'
            )
        logger.info(f'Publishing {", ".join(publishers)}.')
        if omitted := [topic.name for topic in reader.topics.values() if topic not in topics]:
            logger.info(f'Not publishing {", ".join(omitted)}. See --topic and --all-topics.')
        on_tick = _create_clock_publisher(node) if clock else None
        cameras = [name for name in publishers if reader.topics[name].msgtype in IMAGE_CLASSES]
        awaited = [publishers[name] for name in cameras or publishers]
        names = ' or '.join(publisher.topic_name for publisher in awaited)
        logger.info(f'Waiting for a subscriber to {names}.')
        while not any(publisher.get_subscription_count() for publisher in awaited):
            time.sleep(NODE.poll_seconds)

        logger.info(f'Playing {bag}.')
        for iteration in itertools.count() if loop else [0]:
            time.sleep(PLAYBACK.loop_delay_seconds if iteration else PLAYBACK.discovery_seconds)
            for message in pace_messages(reader.read_raw_messages(publishers), rate, on_tick):
                publishers[message.topic].publish(message.data)
        for publisher in publishers.values():
            publisher.wait_for_all_acked(Duration(seconds=PLAYBACK.ack_timeout_seconds))
        logger.info('Playback finished.')


def select_topics(bag: BagReader, topic_names: Sequence[str], all_topics: bool) -> list[Topic]:
    """Return the topics to publish. The default has none that could command a robot."""
    if topic_names and all_topics:
        raise SettingError('--topic and --all-topics are mutually exclusive. Give one of them.')
    by_name = {name.strip('/'): topic for name, topic in bag.topics.items()}
    if missing := [name for name in topic_names if name.strip('/') not in by_name]:
        choices = ', '.join(bag.topics)
        raise SettingError(f'{bag.path} has no topic {missing[0]}. Choose among {choices}.')
    if topic_names:
        return [by_name[name] for name in dict.fromkeys(name.strip('/') for name in topic_names)]
    return [topic for topic in bag.topics.values() if all_topics or topic.msgtype in DEFAULT_TYPES]


def check_rate(rate: float) -> None:
    """Raise SettingError unless `rate` is positive and finite."""
    if not 0 < rate < math.inf:
        raise SettingError(f'rate is {rate}. Give a number above 0: 1 is the recorded speed.')


def pace_messages(
    messages: Iterable[RawMessage], rate: float, on_tick: Callable[[int], None] | None = None
) -> Iterator[RawMessage]:
    """Yield each message when it is due. `on_tick` periodically receives the bag time in ns."""
    on_tick = on_tick or (lambda _: None)
    for index, message in enumerate(messages):
        if index == 0:
            start_time, first_ns = time.monotonic(), message.time
        due_time = start_time + (message.time - first_ns) / 1e9 / rate
        while (delay := due_time - time.monotonic()) > PLAYBACK.tick_seconds:
            time.sleep(PLAYBACK.tick_seconds)
            on_tick(message.time - round((delay - PLAYBACK.tick_seconds) * rate * 1e9))
        time.sleep(max(delay, 0))
        on_tick(message.time)
        yield message


def _create_publishers(node: Node, topics: list[Topic], skips_clock: bool) -> dict[str, Publisher]:
    """All are reliable, which matches every subscriber. Latched topics stay latched."""
    publishers = {}
    for topic in topics:
        if not topic.message_count or (skips_clock and topic.name == CLOCK_TOPIC):
            continue
        if (message_class := import_message_class(topic.msgtype)) is None:
            node.get_logger().warning(f'Skipping {topic.name}: {topic.msgtype} is not installed.')
            continue
        qos = QoSProfile(depth=PLAYBACK.queue_depth)
        if any(offered.durability == QosDurability.TRANSIENT_LOCAL for offered in topic.qos):
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        publishers[topic.name] = node.create_publisher(message_class, topic.name, qos)
    return publishers


def _create_clock_publisher(node: Node) -> Callable[[int], None]:
    publisher = node.create_publisher(Clock, CLOCK_TOPIC, 1)
    return lambda time_ns: publisher.publish(Clock(clock=Time(nanoseconds=time_ns).to_msg()))
