import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hb_detector import SourceError
from hb_detector.bags.records import get_rosbags_class, make_header
from hb_detector.messages.detections import get_stamp
from hb_detector.sources import frame_buffer
from hb_detector.sources.frame_buffer import CONFIG, BufferConfig, Clip, FrameBuffer, ReceivedFrame


def make_frame(second, arrival_time=None):
    """A 100-byte frame whose stamp and grey level are `second`."""
    data, header = np.full(100, second, np.uint8), make_header(second * 10**9, '')
    message = get_rosbags_class('sensor_msgs/msg/Image')(header, 10, 10, 'mono8', 0, 10, data)
    return ReceivedFrame(message, time.monotonic() if arrival_time is None else arrival_time)


def get_stamp_seconds(frames):
    return [get_stamp(frame.message) // 10**9 for frame in frames]


def test_stamp_finds_frame_within_memory_limit(monkeypatch):
    monkeypatch.setattr(frame_buffer, 'CONFIG', BufferConfig(max_bytes=500, max_age_seconds=1000))
    buffer = FrameBuffer()
    with pytest.raises(SourceError, match='Start the camera'):
        buffer.get_frames_since(0)
    for second in range(1, 21):
        buffer.add(make_frame(second))
    assert get_stamp_seconds(buffer.get_frames_since(16 * 10**9)) == [16, 17, 18, 19, 20]
    assert get_stamp_seconds(buffer.get_frames_since(19 * 10**9 + 10**7)) == [19, 20]
    assert get_stamp_seconds(buffer.get_frames_since(0)) == [20]
    with pytest.raises(SourceError, match=r'16\.0+ to 20\.0+'):
        buffer.get_frames_since(15 * 10**9)


def test_expired_frames_are_evicted_and_rejected():
    buffer, now = FrameBuffer(), time.monotonic()
    buffer.add(make_frame(1, now - 100))
    buffer.add(make_frame(2, now - 50))
    for stamp in (0, 10**9):
        with pytest.raises(SourceError):
            buffer.get_frames_since(stamp)


def test_clip_subsamples_fast_camera_and_waits_for_slow_camera():
    start = time.monotonic()
    clip = Clip([make_frame(1, start)], duration=1000)
    with ThreadPoolExecutor(1) as pool:
        images = pool.map(clip.read, range(1, 7))
        for level, slots in ((50, 0.5), (100, 1.2), (150, 1.7), (200, 3.5)):
            clip.add(make_frame(level, start + slots / CONFIG.clip_fps))
        clip.finish()
        levels = [None if image is None else int(image.mean()) for image in images]
    assert levels == [1, 100, None, 200, None, None]
