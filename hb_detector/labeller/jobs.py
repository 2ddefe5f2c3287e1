"""Background jobs, run one at a time. A stopped job ends at once, and has no effect."""

import secrets
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hb_detector.core.errors import HbError
from hb_detector.labeller.document import Change, ConflictError
from hb_detector.labeller.worker import Worker
from hb_detector.sources.frames import FrameSource


class JobResult(NamedTuple):
    """The outcome of a job."""

    message: str
    changes: Sequence[Change] = ()  # that it applied, for the page's undo history
    has_failed: bool = False


Commit = Callable[[], JobResult]  # applies a job's results; it is not called if the job is stopped


@dataclass
class Job:
    """A job's state, which the page polls."""

    name: str
    is_background: bool = False  # another job may replace it
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    result: JobResult | None = None  # None while it is running
    step: str = ''  # set by a job that has several
    stage: str = 'Starting'
    fraction: float | None = None  # of the stage that is complete, if known
    is_compiling: bool = False

    def report_progress(self, stage: str, done_count: int, total: int | None) -> None:
        """A ProgressCallback. The work that follows a complete stage has an unknown length."""
        self.stage = stage
        self.fraction = done_count / total if total and done_count < total else None

    def set_compiling(self, is_compiling: bool) -> None:
        self.is_compiling = is_compiling


class JobRunner:
    """Runs each job on a thread, which delegates its computation to a worker process."""

    def __init__(self, source: FrameSource) -> None:
        self.jobs: list[Job] = []
        self._source, self._lock = source, threading.RLock()
        self._worker: Worker | None = None  # reused until a job is stopped
        self._threads: list[threading.Thread] = []

    @property
    def running_job(self) -> Job | None:
        with self._lock:
            return next((job for job in self.jobs[-1:] if not job.result), None)

    def start_job(self, job: Job, run: Callable[[Job], Commit]) -> Job:
        """Start `run(job)`. Raise ConflictError if a job other than a background one is running."""
        with self._lock:
            if running := self.running_job:
                if not running.is_background:
                    raise ConflictError('Another job is running. Wait for it, or stop it.')
                self.stop_job(running.id)
            self.launch_job(job, run)
            return job

    def launch_job(self, job: Job, run: Callable[[Job], Commit]) -> None:
        """Start a job unconditionally, as the last step of another's Commit."""
        self.jobs.append(job)
        self._threads.append(threading.Thread(target=self._run_job, args=(job, run), daemon=True))
        self._threads[-1].start()

    def call_worker(self, job: Job, task: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result of a function of `tasks`. Raise CancelledError if `job` is stopped."""
        with self._lock:
            if job.result:
                raise CancelledError
            if not (self._worker and self._worker.is_alive()):
                self._worker = Worker(self._source)
            worker = self._worker
        return worker.run_task(task, arguments, job)

    def stop_job(self, job_id: str) -> None:
        """End a job if it is still running."""
        with self._lock:
            if (job := self.running_job) and job.id == job_id:
                effect = 'The model is kept.' if job.is_background else 'Nothing was changed.'
                job.result = JobResult(f'Stopped. {effect}')
                self._kill_worker()

    def close(self) -> None:
        """Stop the job and the worker, and wait until no thread reads the source."""
        with self._lock:
            if job := self.running_job:
                self.stop_job(job.id)
            self._kill_worker()
        for thread in self._threads:
            thread.join()

    def _kill_worker(self) -> None:
        if self._worker:
            self._worker.kill()
        self._worker = None

    def _run_job(self, job: Job, run: Callable[[Job], Commit]) -> None:
        try:
            commit = run(job)
            with self._lock:
                job.result = job.result or commit()
        except Exception as error:  # the labels are saved, so the server continues
            message = str(error)
            if not isinstance(error, HbError | CancelledError):
                message = 'The job failed unexpectedly. The terminal shows the cause.'
                traceback.print_exc()
            with self._lock:
                job.result = job.result or JobResult(message, has_failed=True)
