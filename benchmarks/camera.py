"""A camera process for the node benchmarks, which publishes rgb8 frames reliably on `image`.

python benchmarks/camera.py FRAMES.npy RATE FRAME_COUNT MALFORMED_FRACTION
"""

import array
import struct
import sys
import time

import numpy as np
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from hb_detector.ros.lifecycle import open_node
from hb_detector.ros.publishers import make_bgr_message

DISCOVERY_SECONDS = 1.0
DRAIN_SECONDS = 1.5  # for the last result, and then the diagnostics
MALFORMED_FIELDS = {
    'data': array.array('B', bytes(100)),
    'step': 7,
    'height': 0,
    'encoding': 'h264',
}


def serialize_frame(image: np.ndarray, **overrides: object) -> bytes:
    message = make_bgr_message(Header(), image[..., ::-1])
    for name, value in {'encoding': 'rgb8', **overrides}.items():
        setattr(message, name, value)
    return serialize_message(message)


def publish_frames(
    images: np.ndarray, rate: float, frame_count: int, malformed_fraction: float
) -> None:
    """Publish `images` cyclically at `rate` Hz, each stamped with its time of publication."""
    # Serialized in advance, so that the camera takes no more CPU time than a compiled driver.
    valid_frames = [serialize_frame(image) for image in images]
    malformed_frames = [
        serialize_frame(np.zeros((48, 64, 3), np.uint8), **{name: value})
        for name, value in MALFORMED_FIELDS.items()
    ]
    ranks = np.random.default_rng(0).permutation(frame_count)
    with open_node('camera') as node:
        publisher = node.create_publisher(Image, 'image', 10)
        while not publisher.get_subscription_count():
            time.sleep(0.05)
        time.sleep(DISCOVERY_SECONDS)
        start = time.monotonic()
        for index, is_malformed in enumerate(ranks < malformed_fraction * frame_count):
            frames = malformed_frames if is_malformed else valid_frames
            frame = frames[index % len(frames)]
            time.sleep(max(start + index / rate - time.monotonic(), 0))
            stamp = struct.pack('=iI', *divmod(time.time_ns(), 10**9))  # follows the CDR header
            publisher.publish(b''.join([frame[:4], stamp, memoryview(frame)[12:]]))
        print((frame_count - 1) / (time.monotonic() - start), flush=True)  # the achieved rate
        time.sleep(DRAIN_SECONDS)


if __name__ == '__main__':
    publish_frames(np.load(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
