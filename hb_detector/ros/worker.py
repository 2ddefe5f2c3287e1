"""A worker thread with a bounded queue that drops its oldest item when full."""

import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from hb_detector.ros.config import NODE

Item = TypeVar('Item')


class Worker(Generic[Item]):
    """Calls `process` on each item, at most `get_max_rate()` times a second (0 is unlimited).

    If `process` raises, `on_error` receives the traceback and the thread continues.
    """

    def __init__(
        self,
        process: Callable[[Item], None],
        on_error: Callable[[str], None],
        capacity: int = 1,
        get_max_rate: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self._get_max_rate, self._last_start_time = get_max_rate, -math.inf
        self._queue: deque[Item] = deque(maxlen=capacity)
        self._condition, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, args=(process, on_error), daemon=True)
        self._thread.start()

    def put(self, item: Item) -> bool:
        """Enqueue `item` without blocking. Return whether an older item was dropped."""
        with self._condition:
            was_full = len(self._queue) == self._queue.maxlen
            self._queue.append(item)
            self._condition.notify()
        return was_full

    def clear(self) -> None:
        """Drop the queued items."""
        with self._condition:
            self._queue.clear()

    def close(self) -> None:
        """Finish the current item and join the thread."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _run(self, process: Callable[[Item], None], on_error: Callable[[str], None]) -> None:
        for item in iter(self._wait_for_item, None):
            try:
                process(item)
            except Exception:
                on_error(traceback.format_exc())

    def _wait_for_item(self) -> Item | None:
        with self._condition:
            while not self._is_closed:
                max_rate = self._get_max_rate()
                delay = self._last_start_time + 1 / max_rate - time.monotonic() if max_rate else 0
                if self._queue and delay <= 0:
                    self._last_start_time = time.monotonic()
                    return self._queue.popleft()
                self._condition.wait(min(delay, NODE.poll_seconds) if self._queue else None)
        return None
