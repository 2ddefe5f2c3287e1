"""The peers: dlib's HOG detector with one template, and a YOLO network for timing."""

import functools
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import dlib
import numpy as np
import protocol
from protocol import Options, Rows

from hb_detector import Box, LabelledImage
from hb_detector.core.arrays import convert_to_bgr
from hb_detector.core.settings import DEFAULT_THRESHOLD
from hb_detector.evaluation.metrics import ScoredBox
from sections.accuracy import summarise_with_curves

DLIB_SCRIPT_PATH = protocol.SHARED_DIRECTORY / 'dlib_peer.py'
DLIB_TASKS = *protocol.ETHZ_TASKS, *protocol.LMO_TASKS, 'liquor'
DLIB_MIRRORED_TASKS = ('liquor',)  # where mirrored examples raise its AP most
DLIB_WINDOW_SIZE = 80  # pixels: the smallest object that it detects without upsampling
DLIB_MIN_SCORE = -1.5  # keeps weak candidates, for AP; dlib's own threshold is 0
DLIB_MAX_DETECTION_COUNT = 30  # for each image


@functools.cache
def load_dlib_trainer() -> Callable:
    sys.path.append(str(protocol.SHARED_DIRECTORY))  # the script imports a module beside it
    return runpy.run_path(str(DLIB_SCRIPT_PATH))['train']


def train_dlib(task: str, output_path: Path) -> None:
    """Train one template."""
    labels_path = protocol.get_split_path(task, 'train')
    with tempfile.TemporaryDirectory() as directory:
        load_dlib_trainer()(labels_path, 1, task in DLIB_MIRRORED_TASKS, Path(directory))
        shutil.move(Path(directory, '0.svm'), output_path)


def create_dlib_function(
    task: str, upsample_count: int = 0, min_score: float = 0, scale: float = 1
) -> Callable[[np.ndarray], list[ScoredBox]]:
    """Return a function that detects in an RGB or grey image that was enlarged by `scale`.

    Scores are offset, so that dlib's threshold coincides with the package's default threshold.
    """
    inputs = DLIB_SCRIPT_PATH, protocol.get_split_path(task, 'train')
    key = repr([dlib.__version__, task in DLIB_MIRRORED_TASKS, *map(Path.read_text, inputs)])
    path = protocol.cache_file(key, '.svm', functools.partial(train_dlib, task))
    detector = dlib.fhog_object_detector(str(path))
    class_name = next(x.name for image in protocol.read_split(task, 'test') for x in image.labels)

    def detect(image: np.ndarray) -> list[ScoredBox]:
        rectangles, scores, _ = detector.run(image, upsample_count, min_score)
        boxes = [np.divide((r.left(), r.top(), r.width(), r.height()), scale) for r in rectangles]
        return [
            ScoredBox(class_name, score + DEFAULT_THRESHOLD, Box(*box))
            for score, box in zip(scores[:DLIB_MAX_DETECTION_COUNT], boxes, strict=False)
        ]

    return detect


def measure_dlib_accuracy(options: Options) -> Rows:
    rows = {}
    for task in options.select_tasks(DLIB_TASKS):
        detect = create_dlib_function(task, upsample_count=1, min_score=DLIB_MIN_SCORE)
        results = [
            (image.labels, detect(cv2.cvtColor(convert_to_bgr(image.image), cv2.COLOR_BGR2RGB)))
            for image in options.read_test_images(task)
        ]
        rows[task] = summarise_with_curves(results)
    return rows


def create_dlib_workload(task: str, images: list[LabelledImage], min_size: float) -> tuple:
    """Return dlib's function, and grey frames that are enlarged so that it reaches `min_size`."""
    scale = DLIB_WINDOW_SIZE / min_size
    grey_frames = (cv2.cvtColor(image.image, cv2.COLOR_BGR2GRAY) for image in images)
    frames = [cv2.resize(frame, None, fx=scale, fy=scale) for frame in grey_frames]
    return create_dlib_function(task, scale=scale), frames


def create_yolo_workload(onnx_path: Path, images: list[LabelledImage]) -> tuple:
    """Return a function that runs the network alone on one thread, and its input tensors."""
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = session_options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_path, session_options, ['CPUExecutionProvider'])
    (network_input,) = session.get_inputs()
    tensors = [cv2.dnn.blobFromImage(x.image, 1 / 255, (640, 480), swapRB=True) for x in images]
    return lambda tensor: session.run(None, {network_input.name: tensor}), tensors
