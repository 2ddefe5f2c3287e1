"""Keep the garbage collector from rescanning the long-lived objects created at startup."""

import gc

from hb_detector.ros.config import NODE

DEFAULT_THRESHOLDS = gc.get_threshold()


def defer_garbage_collection() -> None:
    """Raise the collection threshold."""
    gc.set_threshold(NODE.startup_gc_threshold)


def resume_garbage_collection() -> None:
    """Restore the thresholds, and freeze existing objects so that no full pass delays a frame."""
    gc.freeze()
    gc.set_threshold(*DEFAULT_THRESHOLDS)
