"""Detect that a track switched to another object, by tracking it again in reverse.

A tracker that switched follows the second object back, away from the first one's boxes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hb_detector.core.boxes import Box, compute_iou
from hb_detector.tracking.correlation import ColourPyramid, CorrelationTracker


@dataclass(frozen=True)
class ConsistencyConfig:
    """Tuning constants of the reverse pass."""

    min_confidence: float = 0.3  # below which it restarts from the track's box
    max_iou: float = 0.2  # with the track's box, below which it is on another object


CONSISTENCY = ConsistencyConfig()


def find_identity_switch(
    positions: Sequence[int],
    boxes: Mapping[int, Box],
    read_frame: Callable[[int], ColourPyramid | None],
) -> int | None:
    """Return the index in `positions` after which the track of `boxes` is in doubt, or None."""
    tracker, switch_index = None, None
    for index in reversed(range(len(positions))):
        box = boxes.get(positions[index])
        if not (tracker or box) or not (frame := read_frame(positions[index])):
            continue
        if tracker:
            state = tracker.locate_object(frame, tracker.oriented_box)
            if state.confidence >= CONSISTENCY.min_confidence:
                if not box or compute_iou(state.box, box) >= CONSISTENCY.max_iou:
                    tracker = tracker.update_filter(frame, state.oriented_box, 1)
                    continue
                switch_index = index
        tracker = CorrelationTracker.from_box(frame, box) if box else None
    return switch_index
