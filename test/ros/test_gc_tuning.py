import gc
import weakref

from hb_detector.ros.gc_tuning import defer_garbage_collection, resume_garbage_collection


class Cycle:
    def __init__(self):
        self.self_reference = self


def test_cycles_are_collected_after_startup():
    def survives_allocations():
        cycle = weakref.ref(Cycle())
        allocations = [[] for _ in range(50_000)]
        return bool(allocations) and cycle() is not None

    gc.collect()
    defer_garbage_collection()
    try:
        assert survives_allocations()
    finally:
        resume_garbage_collection()
    assert not survives_allocations()
    gc.unfreeze()
