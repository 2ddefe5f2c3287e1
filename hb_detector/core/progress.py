"""Progress callbacks."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

# Called with the stage name, the completed step count, and the total if it is known.
ProgressCallback = Callable[[str, int, int | None], None]

Item = TypeVar('Item')


def ignore_progress(stage: str, done_count: int, total: int | None) -> None:
    """Discard a progress report."""


def iterate_with_progress(
    items: Iterable[Item], total: int, stage: str, progress: ProgressCallback
) -> Iterator[Item]:
    """Yield `items`, and report each after it is processed. The last report is always 100%."""
    done_count = 0
    progress(stage, done_count, total)
    for done_count, item in enumerate(items, 1):
        yield item
        progress(stage, done_count, total)
    if done_count != total:
        progress(stage, done_count, done_count)
