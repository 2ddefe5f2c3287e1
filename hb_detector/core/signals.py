"""Turn stop signals into KeyboardInterrupt, although native code may convert or discard it."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

CLEANUP_SECONDS = 3.0  # supervisors signal twice; a repeat within this time is ignored
RETRY_SECONDS = 0.05

_received_signal = 0
_masked_until = 0.0  # the time.monotonic() before which a signal is only recorded


@contextmanager
def exit_on_signal(signal_numbers: Iterable[int]) -> Iterator[None]:
    """Raise KeyboardInterrupt on one of these signals, then exit with 128 plus its number.

    A body that treats the signal as its normal end still exits with 0.
    """
    global _received_signal, _masked_until
    _received_signal, _masked_until = 0, 0.0
    previous_handlers = {number: signal.signal(number, _handle_signal) for number in signal_numbers}
    try:
        yield
    except BaseException as error:
        if not _received_signal or (isinstance(error, SystemExit) and not error.code):
            raise
        sys.exit(128 + _received_signal)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_IGN if _received_signal else handler)


def defer_interrupts() -> None:
    """From now on, only record a stop signal. The caller polls `raise_if_stopping`."""
    global _masked_until
    _masked_until = math.inf


def raise_if_stopping() -> None:
    """Raise KeyboardInterrupt if a stop signal has arrived."""
    if _received_signal:
        raise KeyboardInterrupt


def _handle_signal(number: int, _: Any) -> None:
    global _received_signal, _masked_until
    _received_signal = _received_signal or number
    if time.monotonic() >= _masked_until:
        _masked_until = time.monotonic() + CLEANUP_SECONDS
        sys.unraisablehook = _resend_signal
        raise KeyboardInterrupt


def _resend_signal(unraisable: Any) -> None:
    """Retry when a finalizer or a callback of the compiler has discarded the exception."""
    global _masked_until
    if unraisable.exc_type is KeyboardInterrupt:
        _masked_until = 0.0
        timer = threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), _received_signal))
        timer.daemon = True
        timer.start()
