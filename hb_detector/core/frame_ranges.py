"""Sets of frame positions as inclusive ranges, such as 3-5,9."""

import re
from collections.abc import Iterable

from hb_detector.core.errors import SettingError

FrameRanges = list[list[int]]  # the first and last position of each range


def group_ranges(positions: Iterable[int]) -> FrameRanges:
    """Return the runs of consecutive `positions`, in ascending order."""
    ranges: FrameRanges = []
    for position in sorted(set(positions)):
        if ranges and ranges[-1][1] == position - 1:
            ranges[-1][1] = position
        else:
            ranges.append([position, position])
    return ranges


def format_ranges(ranges: FrameRanges, separator: str = ',') -> str:
    """Return text that `parse_ranges` reads."""
    return separator.join(f'{a}' if a == b else f'{a}-{b}' for a, b in ranges)


def parse_ranges(text: str, frame_count: int) -> list[int]:
    """Return the sorted positions in `text`, which must be from 1 to `frame_count`."""
    positions: set[int] = set()
    for part in text.split(','):
        match = re.fullmatch(r'([0-9]{1,9})(?:-([0-9]{1,9}))?', part.strip())
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= frame_count:
            raise SettingError(
                f'frames contains {part!r}. Give numbers from 1 to {frame_count}, as in 3-5,9.'
            )
        positions.update(range(first, last + 1))
    return sorted(positions)
