"""Write a video file, through PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2

from hb_detector.core.boxes import Array
from hb_detector.core.output import replace_atomically

DEFAULT_FPS = 30.0
VIDEO_CODECS = {'.mp4': 'mpeg4', '.mov': 'mpeg4', '.mkv': 'mpeg4', '.avi': 'mjpeg'}
CONSTANT_QUALITY = {'qmin': '3', 'qmax': '3'}


@contextmanager
def open_video_writer(path: Path, fps: float) -> Iterator[Callable[[Array], None]]:
    """Yield a function that appends a BGR image, letterboxed to the size of the first."""
    import av  # slow to import, and other outputs do not need it

    def write_frame(image: Array) -> None:
        if not encoder.is_open:  # the codecs need an even width and height
            encoder.width, encoder.height = (side + side % 2 for side in image.shape[1::-1])
        padded = _letterbox_image(image, encoder.width, encoder.height)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(padded, format='bgr24')))

    codec = VIDEO_CODECS[path.suffix.lower()]
    with replace_atomically(path) as temporary_path, av.open(str(temporary_path), 'w') as container:
        rate = Fraction(fps).limit_denominator(100)
        stream: Any = container.add_stream(codec, rate, CONSTANT_QUALITY)
        encoder = stream.codec_context
        encoder.pix_fmt = 'yuvj420p' if codec == 'mjpeg' else 'yuv420p'
        yield write_frame
        container.mux(stream.encode())


def _letterbox_image(image: Array, width: int, height: int) -> Array:
    scale = min(width / image.shape[1], height / image.shape[0])
    if scale < 1:
        size = [max(1, int(side * scale)) for side in image.shape[1::-1]]
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    bottom, right = height - image.shape[0], width - image.shape[1]
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT)
