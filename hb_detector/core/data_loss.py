"""Record the frames and labels that a reader had to omit, so that partial results are known."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_collected: ContextVar[dict[str, None]] = ContextVar('data_loss_messages')


def report_data_loss(message: str) -> None:
    """Log a warning that part of the input was omitted, and pass it to any active collector."""
    logger.warning('%s', message)
    _collected.get({})[message] = None


@contextmanager
def collect_data_loss() -> Iterator[dict[str, None]]:
    """Yield an ordered set that receives this thread's reports, whatever the log level."""
    token = _collected.set({})
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)
