"""Frame counters, timings and warnings, for the log and /diagnostics."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Mapping

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from hb_detector.ros.config import DIAGNOSTICS, NODE

COUNTER_NAMES = ('received', 'answered', 'skipped', 'malformed', 'failed')


class Diagnostics:
    """Thread-safe. Rates and timings cover the interval since the last `publish_status`."""

    def __init__(self, node: Node) -> None:
        self._node, self._lock = node, threading.Lock()
        self._publisher = node.create_publisher(DiagnosticArray, '/diagnostics', NODE.queue_depth)
        self._counts = dict.fromkeys(COUNTER_NAMES, 0)
        self._previous_counts, self._publish_time = dict(self._counts), time.monotonic()
        self._timings: dict[str, list[float]] = defaultdict(list)
        self._warnings: dict[str, tuple[str, float]] = {}  # category: text and expiry time
        self._throttled: dict[str, dict[str, float]] = defaultdict(dict)  # the same, for the log

    def count_frame(self, counter_name: str) -> None:
        """Increment one of COUNTER_NAMES."""
        with self._lock:
            self._counts[counter_name] += 1

    def record_timings(self, timings: Mapping[str, float]) -> None:
        """Record durations in seconds, by stage name."""
        with self._lock:
            for name, seconds in timings.items():
                self._timings[name].append(seconds)

    def record_frame_age(self, stamp_ns: int) -> None:
        """Record the time since `stamp_ns` on the node's clock, unless `stamp_ns` is 0."""
        if stamp_ns:
            age_ns = self._node.get_clock().now().nanoseconds - stamp_ns
            self.record_timings({'frame age': age_ns / 1e9})

    def report_warning(self, category: str, text: str) -> None:
        """Add a warning to the status, and log it with throttling."""
        now = time.monotonic()
        with self._lock:
            self._warnings[category] = text, now + DIAGNOSTICS.warning_lifetime_seconds
            recent = {line: end for line, end in self._throttled[category].items() if now < end}
            if text in recent or len(recent) >= DIAGNOSTICS.max_lines_per_category:
                return
            self._throttled[category] = {**recent, text: now + DIAGNOSTICS.log_throttle_seconds}
        self._node.get_logger().warning(text)

    def report_bug(self, traceback: str) -> None:
        """Report an unexpected exception from processing a frame."""
        self.count_frame('failed')
        self.report_warning('bug', f'Internal error in hb_detector. Please report it.\n{traceback}')

    def publish_status(self, state: str, details: Mapping[str, str]) -> None:
        """Publish `state`, `details`, the active warnings and the metrics."""
        now = time.monotonic()
        with self._lock:
            warnings = {key: text for key, (text, end) in self._warnings.items() if now < end}
            values = {'state': state, **details, **self._flush_metrics(now)}
        level = DiagnosticStatus.WARN if warnings else DiagnosticStatus.OK
        status = DiagnosticStatus(
            level=DiagnosticStatus.ERROR if warnings.keys() & {'bug', 'timeout'} else level,
            name=f'{self._node.get_fully_qualified_name().lstrip("/")}: detector',
            message=' '.join(warnings.values()) or state,
            hardware_id=self._node.resolve_topic_name('image'),
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

    def _flush_metrics(self, now: float) -> dict[str, str]:
        metrics = {}
        for key, name in [('camera rate (Hz)', 'received'), ('rate (Hz)', 'answered')]:
            frame_count = self._counts[name] - self._previous_counts[name]
            metrics[key] = f'{frame_count / (now - self._publish_time):.1f}'
        metrics |= {f'frames {name}': str(count) for name, count in self._counts.items()}
        for name, seconds in self._timings.items():
            metrics[f'{name} (ms)'] = f'{1000 * statistics.median(seconds):.2f}'
        if 'frame age' in self._timings:
            metrics['worst frame age (ms)'] = f'{1000 * max(self._timings["frame age"]):.2f}'
        self._previous_counts, self._publish_time = dict(self._counts), now
        self._timings.clear()
        return metrics
