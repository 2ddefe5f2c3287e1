"""Run tasks on a Dask cluster whose workers or scheduler may die."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from hb_detector.core.errors import HbError
from hb_detector.core.progress import ignore_progress

TIMEOUT_SECONDS = 20  # to wait for the scheduler, and for a worker when there is none
POLL_SECONDS = 1.0
_TIMEOUT_ERRORS = TimeoutError, asyncio.TimeoutError  # distinct before Python 3.11


def run_on_cluster(tasks: Sequence[Callable[[], Any]], address: str) -> Iterator[Any]:
    """Yield each task's result in order, or None for a task that keeps killing its workers."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise HbError('--cluster needs Dask. Run: pip install distributed') from error
    logging.getLogger('distributed.client').setLevel(logging.CRITICAL)  # it logs tracebacks
    try:
        client = Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise HbError(f'No Dask scheduler responds at {address}. Check the address.') from error
    try:
        _check_installation(client, address)
        pending = deque(client.submit(task, pure=False) for task in tasks)
        for task in tasks:
            if isinstance(_wait_for_future(client, future := pending.popleft()), KilledWorker):
                for other in pending:  # Dask blames every task of a dying worker: retry it alone
                    _wait_for_future(client, other)
                future = client.submit(task, pure=False)
            is_killed = isinstance(_wait_for_future(client, future), KilledWorker)
            yield None if is_killed else future.result(timeout=TIMEOUT_SECONDS)
    except (OSError, CancelledError, *_TIMEOUT_ERRORS) as error:
        raise HbError(
            f'The Dask cluster at {address} lost its scheduler or all of its workers. '
            'Restart them, and run the command again.'
        ) from error
    finally:
        with suppress(OSError, *_TIMEOUT_ERRORS):
            client.close(timeout=2 * POLL_SECONDS)


def _check_installation(client: Any, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=TIMEOUT_SECONDS)
        client.run(ignore_progress, '', 0, 0)  # any function of the package would do
        client.run_on_scheduler(ignore_progress, '', 0, 0)
    except Exception as error:  # Dask reraises some errors as a bare Exception
        raise HbError(
            f'The cluster at {address} has no worker, or lacks hb_detector ({error}). '
            'Start its scheduler and workers in an environment like this one.'
        ) from error


def _wait_for_future(client: Any, future: Any) -> BaseException | None:
    """Return the task's exception, if any. Time out once the cluster has no worker."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            with suppress(*_TIMEOUT_ERRORS):
                return future.exception(timeout=POLL_SECONDS)
            if client.nthreads(callback_timeout=TIMEOUT_SECONDS):
                deadline = time.monotonic() + TIMEOUT_SECONDS
        except Exception as error:  # a closed client raises various types
            raise ConnectionError from error
    raise TimeoutError
