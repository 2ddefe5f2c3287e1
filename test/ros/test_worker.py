import queue
import threading

from hb_detector.ros.worker import Worker


def test_oldest_item_is_dropped_and_exception_does_not_end_thread():
    processed, tracebacks, released = queue.Queue(), [], threading.Event()

    def process(item):
        processed.put(item)
        released.wait()
        return 1 / item

    worker = Worker(process, tracebacks.append)
    worker.put(0)
    assert processed.get(timeout=60) == 0
    assert [worker.put(item) for item in (1, 2, 3)] == [False, True, True]
    released.set()
    assert processed.get(timeout=60) == 3
    worker.close()
    assert processed.empty()
    assert ['ZeroDivisionError' in traceback for traceback in tracebacks] == [True]
