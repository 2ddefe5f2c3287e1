import threading

import pytest

from hb_detector.features.thread_pool import ThreadPool


@pytest.mark.parametrize('thread_count', [1, 2, 5])
def test_nested_map_preserves_order(thread_count):
    pool = ThreadPool(thread_count)
    rows = pool.map(lambda i: pool.map(lambda j: i * j, range(i)), range(20))
    assert rows == [[i * j for j in range(i)] for i in range(20)]


def test_jobs_run_concurrently_and_worker_error_propagates():
    barrier, caller = threading.Barrier(2), threading.current_thread()

    def run_job(_):
        barrier.wait(timeout=60)
        if threading.current_thread() is not caller:
            raise KeyError('from the worker')

    with pytest.raises(KeyError, match='from the worker'):
        ThreadPool(2).map(run_job, range(2))


@pytest.mark.parametrize('count', range(12))
def test_split_range_partitions_the_range(count):
    parts = [range(count)[part] for part in ThreadPool(3).split_range(count, 2)]
    assert [item for part in parts for item in part] == list(range(count))
    assert len(parts) == 1 or min(map(len, parts)) >= 2


def test_workers_exit_when_pool_is_collected():
    before = set(threading.enumerate())
    pool = ThreadPool(3)
    workers = set(threading.enumerate()) - before
    assert pool.map(lambda job, pool=pool: job * pool.thread_count, range(4)) == [0, 3, 6, 9]
    del pool
    for worker in workers:
        worker.join(timeout=60)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)
