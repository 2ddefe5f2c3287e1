"""What the node benchmarks share: a private ROS domain, the detector, a camera and a subscriber."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from vision_msgs.msg import Detection2DArray

from hb_detector.messages.detections import get_stamp
from hb_detector.ros.lifecycle import create_executor, open_node
from hb_detector.ros.processes import ChildProcess, start_node, use_private_domain

CAMERA_PATH = Path(__file__).with_name('camera.py')
TIMEOUT_SECONDS = 600  # a first start compiles the kernels


class NodeFixture:
    """A node that records the detector's results and diagnostics."""

    def __init__(self, node, directory: Path) -> None:
        self.node, self.directory, self._executor = node, directory, create_executor(node)
        self.results: list[tuple[int, int]] = []  # the header stamp and the arrival time, in ns
        self.diagnostics: dict[str, str] = {}
        self.detector: ChildProcess | None = None
        node.create_subscription(Detection2DArray, 'detections', self._record_result, 1000)
        node.create_subscription(DiagnosticArray, 'diagnostics', self._record_diagnostics, 10)

    def _record_result(self, message: Detection2DArray) -> None:
        self.results.append((get_stamp(message), time.time_ns()))

    def _record_diagnostics(self, message: DiagnosticArray) -> None:
        self.diagnostics |= {entry.key: entry.value for entry in message.status[0].values}

    def wait_until(self, predicate: Callable[[], object]) -> None:
        """Spin until `predicate()` is true. Raise if the detector exits, or on a timeout."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not predicate():
            if self.detector and self.detector.process.poll() is not None:
                raise RuntimeError(f'The detector node exited:\n{self.detector.read_output()}')
            if time.monotonic() > deadline:
                raise TimeoutError(f'{predicate.__qualname__} stayed false for {TIMEOUT_SECONDS} s')
            self._executor.spin_once(timeout_sec=0.1)

    def spin_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline)

    @contextmanager
    def start_detector(self, **parameters: object) -> Iterator[ChildProcess]:
        """Run the detector node, and yield once it is ready and has discovered this node."""
        with start_node('detector_node', parameters) as self.detector:
            self.wait_until(lambda: 'Ready.' in self.detector.read_output())
            self.diagnostics.clear()
            self.wait_until(lambda: self.diagnostics)
            yield self.detector
        self.detector = None

    def read_resident_megabytes(self) -> float:
        page_count = int(Path(f'/proc/{self.detector.process.pid}/statm').read_text().split()[1])
        return page_count * os.sysconf('SC_PAGESIZE') / 1e6

    def run_camera(
        self,
        images: Sequence[np.ndarray],
        rate: float,
        frame_count: int,
        malformed_fraction: float = 0,
        on_spin: Callable[[], None] = lambda: None,
    ) -> tuple[float, np.ndarray]:
        """Run a camera process to its end. Return its achieved Hz, and the latencies in ms."""
        np.save(frames_path := self.directory / 'frames.npy', images)
        self.results.clear()
        arguments = CAMERA_PATH, frames_path, rate, frame_count, malformed_fraction
        with ChildProcess([sys.executable, *map(str, arguments)]) as camera:
            self.wait_until(lambda: on_spin() or camera.process.poll() is not None)
            if camera.process.returncode:
                raise RuntimeError(f'The camera process failed:\n{camera.read_output()}')
            achieved_rate = float(camera.read_output().split()[-1])
        return achieved_rate, np.array([arrival - stamp for stamp, arrival in self.results]) / 1e6


@contextmanager
def open_node_fixture() -> Iterator[NodeFixture]:
    with (
        tempfile.TemporaryDirectory() as directory,
        use_private_domain(),
        open_node('benchmark') as node,
    ):
        yield NodeFixture(node, Path(directory))
