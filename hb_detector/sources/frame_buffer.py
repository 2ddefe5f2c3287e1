"""Buffer a live camera's frames within time and memory limits, without importing ROS."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cv2

from hb_detector.core.boxes import Array
from hb_detector.core.errors import SourceError
from hb_detector.messages.detections import format_stamp, get_stamp
from hb_detector.messages.images import decode_image
from hb_detector.messages.pixels import decompress_image


@dataclass(frozen=True)
class BufferConfig:
    """Limits of the frame buffer and of clips."""

    max_bytes: int = 2**28  # of buffered image data
    max_seconds: float = 30  # between the oldest and the newest buffered frame
    max_age_seconds: float = 5  # of the newest frame, for a bounding box with stamp 0
    stamp_tolerance_ns: int = 50_000_000  # in case the bounding box's own frame was dropped
    clip_fps: int = 15  # the maximum frame rate of a clip
    jpeg_quality: int = 95  # of a clip's frames, 0 to 100


CONFIG = BufferConfig()


class ReceivedFrame(NamedTuple):
    """An Image or CompressedImage, and its arrival time in seconds on the monotonic clock."""

    message: Any
    time: float


class FrameBuffer:
    """The latest frames, undecoded. A bounding box arrives later than the frame it refers to."""

    def __init__(self) -> None:
        self._frames: deque[ReceivedFrame] = deque()
        self._byte_count = 0

    def add(self, frame: ReceivedFrame) -> None:
        """Append a frame, and evict the oldest frames that exceed the limits."""
        self._frames.append(frame)
        self._byte_count += len(frame.message.data)
        min_time = frame.time - CONFIG.max_seconds
        while len(self._frames) > 1 and (
            self._byte_count > CONFIG.max_bytes or self._frames[0].time < min_time
        ):
            self._byte_count -= len(self._frames.popleft().message.data)

    def get_frames_since(self, stamp: int) -> list[ReceivedFrame]:
        """Return the frame at `stamp` (nanoseconds; 0 for the newest) and all later frames."""
        frames = list(self._frames)
        if not frames or (
            not stamp and time.monotonic() - frames[-1].time > CONFIG.max_age_seconds
        ):
            raise SourceError(
                f'No image received in {CONFIG.max_age_seconds} s. Start the camera, and republish '
                'the bounding box.'
            )
        if not stamp:
            return frames[-1:]
        offsets = [abs(get_stamp(frame.message) - stamp) for frame in reversed(frames)]
        if min(offsets) > CONFIG.stamp_tolerance_ns:
            first, last = (format_stamp(get_stamp(frames[index].message)) for index in (0, -1))
            raise SourceError(
                f'The bounding box has the stamp {format_stamp(stamp)}, but the buffered frames '
                f'have {first} to {last}. Box a newer frame, or use stamp 0 for the newest.'
            )
        return frames[-1 - offsets.index(min(offsets)) :]


class Clip:
    """The frames from `past_frames` until `duration` seconds from now, for concurrent use.

    Positions count time slots from 1, and a slot may stay empty.
    """

    def __init__(self, past_frames: list[ReceivedFrame], duration: float) -> None:
        self._start_time, self._end_time = past_frames[0].time, time.monotonic() + duration
        self.positions = range(1, self._get_position(self._end_time) + 1)
        self._decoders: dict[int, Callable[[], Array]] = {}
        self._condition = threading.Condition()
        for message, arrival_time in past_frames:
            position = self._get_position(arrival_time)
            self._decoders.setdefault(position, partial(decode_image, message))
        self._last_position = max(self._decoders)

    @property
    def remaining_seconds(self) -> float:
        return max(self._end_time - time.monotonic(), 0)

    def add(self, frame: ReceivedFrame) -> None:
        """Store a frame, compressed, if its slot is free. Raises FrameError if it is malformed."""
        position = self._get_position(frame.time)
        if position > self._last_position and frame.time < self._end_time:
            decode = partial(decode_image, frame.message)
            if hasattr(frame.message, 'encoding'):
                options = cv2.IMWRITE_JPEG_QUALITY, CONFIG.jpeg_quality
                _, jpeg = cv2.imencode('.jpg', decode(), options)
                decode = partial(decompress_image, jpeg.ravel(), follow_exif=False)
            with self._condition:
                self._decoders[position], self._last_position = decode, position
                self._condition.notify_all()

    def finish(self) -> None:
        """End the clip now."""
        with self._condition:
            self._end_time = min(self._end_time, time.monotonic())
            self._condition.notify_all()

    def read(self, position: int) -> Array | None:
        """Wait until the slot at `position` has passed, and return its image if it has one."""
        with self._condition:
            while self._last_position < position and self.remaining_seconds:
                self._condition.wait(self.remaining_seconds)
            if self._last_position < position:
                self._last_position = self.positions[-1] + 1  # reject late frames
            decode = self._decoders.get(position)
        return decode() if decode else None

    def _get_position(self, arrival_time: float) -> int:
        return 1 + int((arrival_time - self._start_time) * CONFIG.clip_fps)
