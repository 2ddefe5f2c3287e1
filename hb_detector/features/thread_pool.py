"""A low-overhead thread pool."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Job = TypeVar('Job')
Result = TypeVar('Result')


class ThreadPool:
    """The caller and `thread_count - 1` workers, which exit when the pool is collected.

    ThreadPoolExecutor's futures would take as long as the shortest jobs.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        for _ in range(thread_count - 1):
            threading.Thread(target=_run_worker, args=(self._calls,), daemon=True).start()
            weakref.finalize(self, self._calls.put, None)

    def split_range(self, count: int, min_length: int) -> list[slice]:
        """Split range(count) into at most one slice per thread, of `min_length` if possible."""
        parts = max(min(self.thread_count, count // min_length), 1)
        return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Return the results in order. Calls may nest, because none waits for an idle worker."""
        if self.thread_count == 1 or len(jobs) < 2:
            return [function(job) for job in jobs]
        results: list[Any] = [None] * len(jobs)
        pending, errors = enumerate(jobs), list[BaseException]()

        def run_jobs(lock: threading.Lock) -> None:
            with lock:
                try:
                    for index, job in pending:
                        results[index] = function(job)
                except BaseException as error:
                    errors.append(error)

        worker_locks = [threading.Lock() for _ in range(min(self.thread_count, len(jobs)) - 1)]
        for lock in worker_locks:
            self._calls.put(partial(run_jobs, lock))
        run_jobs(threading.Lock())
        for lock in worker_locks:
            with lock:  # joins a running worker; one that starts later finds no job left
                pass
        if errors:
            raise errors[0]
        return results


def _run_worker(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call  # it references a frame, which would keep the pool alive


SINGLE_THREAD = ThreadPool(1)
