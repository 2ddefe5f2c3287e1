"""`hb-detector replay` as a process, received over DDS."""

import math

import pytest

pytest.importorskip('rclpy')

from geometry_msgs.msg import TransformStamped, Twist
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rclpy.serialization import serialize_message
from rosbags import interfaces
from rosbags.rosbag2 import Writer
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from std_msgs.msg import Header, String
from tf2_msgs.msg import TFMessage

from hb_detector.bags.reader import BagReader
from hb_detector.bags.records import RawMessage, load_typestore
from hb_detector.core.errors import SettingError
from hb_detector.ros import replay
from hb_detector.ros.config import PLAYBACK
from hb_detector.ros.replay import pace_messages, replay_bag, select_topics

START_NS = 100 * 10**9
PERIOD_NS = 10**7
FRAME_IDS = [str(index) for index in range(30)]
ZERO_DURATION = interfaces.QosTime(0, 0)
LATCHED_QOS = interfaces.Qos(
    interfaces.QosHistory.KEEP_LAST,
    1,
    interfaces.QosReliability.RELIABLE,
    interfaces.QosDurability.TRANSIENT_LOCAL,
    ZERO_DURATION,
    ZERO_DURATION,
    interfaces.QosLiveliness.AUTOMATIC,
    ZERO_DURATION,
    False,
)


@pytest.fixture(scope='module')
def bag(tmp_path_factory):
    """Full-size frames, a motor command, a latched message, and a type that is not installed."""
    path = tmp_path_factory.mktemp('replay') / 'bag'
    with Writer(path, version=8) as writer:
        camera = writer.add_connection(
            '/camera', 'sensor_msgs/msg/Image', typestore=load_typestore()
        )
        notice = writer.add_connection(
            '/notice',
            'std_msgs/msg/String',
            typestore=load_typestore(),
            offered_qos_profiles=[LATCHED_QOS],
        )
        unknown = writer.add_connection(
            '/odd', 'absent_msgs/msg/Odd', msgdef='string data', rihs01='RIHS01_' + '0' * 64
        )
        topic_types = {
            '/cmd_vel': 'geometry_msgs/msg/Twist',
            '/camera_info': 'sensor_msgs/msg/CameraInfo',
            '/depth/compressed': 'sensor_msgs/msg/CompressedImage',
            '/tf': 'tf2_msgs/msg/TFMessage',
            '/tf_static': 'tf2_msgs/msg/TFMessage',
            '/clock': 'rosgraph_msgs/msg/Clock',
        }
        connections = {
            topic: writer.add_connection(topic, type_name, typestore=load_typestore())
            for topic, type_name in topic_types.items()
        }
        writer.write(connections['/cmd_vel'], START_NS, serialize_message(Twist()))
        for connection in (notice, unknown):
            writer.write(connection, START_NS, serialize_message(String(data='hello')))
        frame = Image(height=480, width=640, encoding='mono8', step=640)
        frame.data.frombytes(bytes(640 * 480))
        for index, name in enumerate(FRAME_IDS):
            frame.header = Header(frame_id=name)
            writer.write(camera, START_NS + index * PERIOD_NS, serialize_message(frame))
    return path


def get_frame_ids(frames):
    return [frame.header.frame_id for frame in frames]


def test_late_subscriber_receives_every_frame(client, bag):
    player = client.run_cli('replay', bag, '--rate', 100, '--all-topics')
    client.wait_for_output(player, 'Waiting for a subscriber to /camera')
    frames = client.subscribe(Image, '/camera')
    assert client.wait_for_exit(player) == 0
    client.wait_until(lambda: len(frames) == len(FRAME_IDS))
    assert get_frame_ids(frames) == FRAME_IDS
    assert 'Skipping /odd: absent_msgs/msg/Odd is not installed' in player.read_output()


def test_loop_and_clock(client, bag):
    ticks = client.subscribe(Clock, '/clock', qos_profile_sensor_data)
    frames = client.subscribe(Image, '/camera')
    player = client.run_cli('replay', bag, '--loop', '--clock')
    client.wait_until(lambda: ticks and len(frames) >= 2 * len(FRAME_IDS))
    assert get_frame_ids(frames)[: 2 * len(FRAME_IDS)] == 2 * FRAME_IDS
    for tick in ticks:
        assert (
            START_NS
            <= tick.clock.sec * 10**9 + tick.clock.nanosec
            < START_NS + len(FRAME_IDS) * PERIOD_NS
        )
    assert player.stop() == 0
    assert 'Traceback' not in player.read_output()


def test_latched_topic_reaches_late_subscriber(client, bag):
    frames = client.subscribe(Image, '/camera')
    client.run_cli('replay', bag, '--rate', 0.001, '--topic', 'camera', '--topic', '/notice')
    client.wait_until(lambda: frames)
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    notices = client.subscribe(String, '/notice', latched)
    client.wait_until(lambda: notices)
    assert notices[0].data == 'hello'


@pytest.mark.parametrize(('flags', 'expected_count'), [([], 0), (['--all-topics'], 1)])
def test_motor_commands_are_published_only_on_request(client, bag, flags, expected_count):
    commands, frames = client.subscribe(Twist, '/cmd_vel'), client.subscribe(Image, '/camera')
    player = client.run_cli('replay', bag, *flags)
    assert client.wait_for_exit(player) == 0
    client.wait_until(lambda: len(frames) == len(FRAME_IDS) and len(commands) >= expected_count)
    assert len(commands) == expected_count
    assert 'Publishing /camera' in player.read_output()
    assert ('Not publishing /notice, /odd, /cmd_vel.' in player.read_output()) == (not flags)


def test_transforms_are_published_by_default(client, tmp_path):
    expected = {
        '/tf': TFMessage(transforms=[TransformStamped(child_frame_id='base_link')]),
        '/tf_static': TFMessage(transforms=[TransformStamped(child_frame_id='camera')]),
    }
    with Writer(tmp_path / 'bag', version=8) as writer:
        for topic, profiles in [('/tf', []), ('/tf_static', [LATCHED_QOS])]:
            connection = writer.add_connection(
                topic,
                'tf2_msgs/msg/TFMessage',
                typestore=load_typestore(),
                offered_qos_profiles=profiles,
            )
            writer.write(connection, START_NS, serialize_message(expected[topic]))
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)  # as tf2 subscribes
    dynamic = client.subscribe(TFMessage, '/tf')
    static = client.subscribe(TFMessage, '/tf_static', latched)
    client.run_cli('replay', tmp_path / 'bag', '--loop')
    client.wait_until(lambda: dynamic and static)
    assert {'/tf': dynamic[0], '/tf_static': static[0]} == expected


def test_topic_selection(bag):
    def select_names(*arguments):
        return {topic.name for topic in select_topics(source, *arguments)}

    with BagReader(bag) as source:
        expected = {'/camera', '/camera_info', '/depth/compressed', '/tf', '/tf_static', '/clock'}
        assert select_names([], False) == expected
        assert select_names(['cmd_vel'], False) == {'/cmd_vel'}
        with pytest.raises(SettingError, match='no topic /absent'):
            select_names(['/absent'], False)
        with pytest.raises(SettingError, match='mutually exclusive'):
            select_names(['/camera'], True)


@pytest.mark.parametrize('rate', [0, -1, math.nan, math.inf])
def test_invalid_rate_is_rejected(bag, rate):
    with pytest.raises(SettingError, match='Give a number above 0'):
        replay_bag(bag, rate)


class FakeTime:
    """A `time` module whose clock advances only in `sleep`."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize('rate', [0.5, 1, 4])
def test_messages_and_ticks_keep_recorded_timing(monkeypatch, rate):
    fake_time = FakeTime()
    monkeypatch.setattr(replay, 'time', fake_time)
    offsets = [0, 0.01, 0.5, 0.5, 2]
    messages = [RawMessage('/a', START_NS + round(offset * 1e9), b'') for offset in offsets]
    ticks = []
    paced = pace_messages(messages, rate, lambda now: ticks.append((fake_time.now, now)))
    assert [fake_time.now * rate for _ in paced] == pytest.approx(offsets)
    assert len(ticks) >= 2 / rate / PLAYBACK.tick_seconds
    for wall_time, now in ticks:
        assert (now - START_NS) / 1e9 == pytest.approx(wall_time * rate, abs=1e-6)
