"""Divide a source into folds, each of which is held out of training in turn."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from hb_detector.labeller.config import CONFIG


class Folds(NamedTuple):
    """Runs of frames that alternate among the folds. Runs keep similar neighbours together."""

    boundaries: tuple[int, ...] = ()  # the first position of each run but the first

    def get_index(self, position: int) -> int:
        """Return the fold of any frame, labelled or not."""
        return bisect_right(self.boundaries, position) % CONFIG.fold_count

    def rebalance_runs(self, positions: Collection[int]) -> 'Folds':
        """Return folds for these training frames. Keeping them spares retraining the last model."""
        counts = Counter(map(self.get_index, positions))
        if max(counts.values()) <= len(positions) / 2:
            return self
        ordered, run_count = sorted(positions), CONFIG.fold_count * CONFIG.runs_per_fold
        indices = {len(ordered) * run // run_count for run in range(run_count)} - {0}
        return Folds(tuple(ordered[index] for index in sorted(indices)))
