"""Progress bars, warnings and errors, on standard error."""

import logging
import sys
from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext

import typer

from hb_detector.core.progress import ProgressCallback

PARTIAL_RESULT_EXIT_CODE = 3


def escape_control_characters(text: str) -> str:
    """Escape line breaks and terminal control codes, which names from files may contain."""
    return ''.join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def exit_if_incomplete(failures: Sized, data_losses: Sized = ()) -> None:
    """Exit with PARTIAL_RESULT_EXIT_CODE if any source or frame was skipped."""
    if failures or data_losses:
        cause = f'Sources skipped: {len(failures)}' if failures else 'Some frames were unreadable'
        print(f'Error: {cause}. The results are partial: see the warnings.', file=sys.stderr)
        raise typer.Exit(PARTIAL_RESULT_EXIT_CODE)


class _UniqueWarningHandler(logging.Handler):
    """Prints each warning once, although a source may be read several times."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._printed:
            self._printed.add(message)
            # rich replaces sys.stderr to keep text above the bar, so it is looked up each time.
            print(escape_control_characters(f'Warning: {message}'), file=sys.stderr)


@contextmanager
def report_progress() -> Iterator[ProgressCallback]:
    """Print the package's warnings and, on a terminal, a progress bar for the current stage."""
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn('{task.description}', markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def update_bar(stage: str, done_count: int, total: int | None) -> None:
        if stage not in tasks:
            if tasks:
                bar.remove_task(tasks.popitem()[1])
            tasks[stage] = bar.add_task(stage[:1].upper() + stage[1:], total=total)
        bar.update(tasks[stage], completed=done_count, total=total)

    logger, handler = logging.getLogger('hb_detector'), _UniqueWarningHandler()
    logger.addHandler(handler)
    try:
        with bar if bar.console.is_terminal else nullcontext():
            yield update_bar
    finally:
        logger.removeHandler(handler)
