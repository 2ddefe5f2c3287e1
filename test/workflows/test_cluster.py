"""A Dask scheduler and workers as real processes, which die during a run."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from hb_detector.ros.processes import ChildProcess

pytest.importorskip('distributed')

CLIENT = """
import functools, signal, subprocess, sys
from hb_detector import HbError
from hb_detector.workflows import cluster
cluster.TIMEOUT_SECONDS = int(sys.argv[2])
kill_worker = functools.partial(signal.raise_signal, signal.SIGKILL)
kill_process = lambda pid: functools.partial(subprocess.run, f'kill -9 {pid}; sleep 5', shell=True)
try:
    print(list(cluster.run_on_cluster(eval(sys.argv[3]), sys.argv[1])))
except HbError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def start_cluster(tmp_path, monkeypatch):
    """Return the scheduler's address and process id, once it has a worker."""
    monkeypatch.setenv('DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES', '0')
    monkeypatch.setenv('DASK_TEMPORARY_DIRECTORY', str(tmp_path))
    file = tmp_path / 'scheduler.json'
    flags = ['--host=127.0.0.1', '--no-dashboard', '--dashboard-address=127.0.0.1:0']

    def start_process(*arguments):
        command = [sys.executable, '-m', 'dask', *arguments, *flags, f'--scheduler-file={file}']
        return stack.enter_context(ChildProcess(command))

    def start_processes(*worker_flags):
        scheduler = start_process('scheduler', '--port=0')
        start_process('worker', '--nthreads=1', *worker_flags)
        deadline = time.monotonic() + 120
        while 'Starting worker compute stream' not in scheduler.read_output():
            assert time.monotonic() < deadline, scheduler.read_output()
            time.sleep(0.1)
        return json.loads(file.read_text())['address'], scheduler.process.pid

    with ExitStack() as stack:
        yield start_processes


def run_client(address, timeout_seconds, tasks):
    command = [sys.executable, '-c', CLIENT, address, str(timeout_seconds), tasks]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def test_killed_worker_loses_only_its_task(start_cluster):
    address, _ = start_cluster('--nanny')
    result = run_client(address, 60, '[int, kill_worker, str]')
    assert (result.stdout, result.stderr) == ("[0, None, '']\n", '')


@pytest.mark.parametrize('tasks', ['[kill_worker] * 9', '[kill_process({scheduler})]'])
def test_dead_cluster_gives_one_line(start_cluster, tasks):
    address, scheduler = start_cluster('--no-nanny')
    result = run_client(address, 4, tasks.format(scheduler=scheduler))
    assert result.returncode == 1
    assert result.stderr.count('\n') == 1
    assert 'lost its scheduler or all of its workers' in result.stderr
