import os
import subprocess
import sys
from pathlib import Path

import pytest

import hb_detector

CALLEE = """
from hb_detector.features.jit import kernel
@kernel
def get_number():
    return {}
"""
CALLER = """
from hb_detector.callee import get_number
from hb_detector.features.jit import kernel
@kernel
def double_number():
    return 2 * get_number()
"""
MODULE_CALLER = CALLER.replace('.callee import get_number', ' import callee').replace(
    '* ', '* callee.'
)
PROGRAM = """
import hb_detector, os, resource, sys
if 'FILE_SIZE_LIMIT' in os.environ:
    resource.setrlimit(resource.RLIMIT_FSIZE, [int(os.environ['FILE_SIZE_LIMIT'])] * 2)
hb_detector.__path__.append(sys.argv[1])
from hb_detector.caller import double_number
print(double_number(), sum(double_number.stats.cache_hits.values()))
"""


def run_kernel(directory, number, **variables):
    """Return the kernel's result, and its cache hit count."""
    (directory / 'callee.py').write_text(CALLEE.format(number))
    variables = {'PYTHONPATH': str(Path(hb_detector.__file__).parents[1]), **variables}
    command = [sys.executable, '-B', '-c', PROGRAM, directory]
    return subprocess.check_output(command, env=os.environ | variables, text=True).split()


@pytest.mark.parametrize('caller', [CALLER, MODULE_CALLER], ids=['function', 'module'])
def test_cache_is_invalidated_when_an_imported_callee_changes(tmp_path, caller):
    (tmp_path / 'caller.py').write_text(caller)
    results = [run_kernel(tmp_path, number) for number in (1, 1, 30)]
    assert results == [['2', '0'], ['2', '1'], ['60', '0']]


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / 'caller.py').write_text(CALLER)
    (tmp_path / '__pycache__').write_text('a file, which even root cannot write into')
    unwritable = dict.fromkeys(['HOME', 'XDG_CACHE_HOME', 'NUMBA_CACHE_DIR'], '/dev/null/home')
    assert [run_kernel(tmp_path, 1, **unwritable) for _ in range(2)] == [['2', '0']] * 2


@pytest.mark.parametrize(
    ('pattern', 'corrupt'),
    [
        ('*.nbi', lambda content: b''),
        ('*.nbc', lambda content: content[: len(content) // 2]),
        ('*.nb?', lambda content: bytes(len(content))),
    ],
)
def test_corrupt_cache_file_is_rebuilt(tmp_path, pattern, corrupt):
    (tmp_path / 'caller.py').write_text(CALLER)
    run_kernel(tmp_path, 1)
    for file in tmp_path.rglob(pattern):
        file.write_bytes(corrupt(file.read_bytes()))
    assert [run_kernel(tmp_path, 1) for _ in range(2)] == [['2', '0'], ['2', '1']]


def test_kernels_run_when_the_cache_disk_is_full(tmp_path):
    (tmp_path / 'caller.py').write_text(CALLER)
    assert run_kernel(tmp_path, 1, FILE_SIZE_LIMIT='100') == ['2', '0']
    assert not list(tmp_path.rglob('*.nbc*'))


def test_compilation_error_is_still_raised(tmp_path):
    (tmp_path / 'caller.py').write_text(CALLER)
    with pytest.raises(subprocess.CalledProcessError):
        run_kernel(tmp_path, 'undefined_name')
