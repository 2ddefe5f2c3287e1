"""Small files that describe huge label sets are rejected within a memory limit."""

import subprocess
import sys

import pytest


def write_cvat_tracks(path, track_count, frame_count):
    box = '<box frame="{}" xtl="1" ytl="1" xbr="50" ybr="50"/>'
    track = f'<track label="mug">{box.format(0)}{box.format(frame_count)}</track>'
    path.write_text(f'<annotations>{track * track_count}</annotations>')


def write_many_tracks(directory):
    write_cvat_tracks(directory / 'a.xml', 30, 900_000)
    return 'boxes, over 1,000,000'


def write_many_files(directory):
    for index in range(100):
        (directory / f'{index}.txt').write_text('1,1,5,5,50,50,1\n200000,1,5,5,50,50,1\n')
    return 'several sets of labels'


@pytest.mark.parametrize('write_labels', [write_many_tracks, write_many_files])
def test_label_limits_cover_whole_input(tmp_path, write_labels):
    expected_text = write_labels(tmp_path)
    program = (
        'import pathlib, resource, sys\n'
        'from hb_detector.labels.reading import read_label_files\n'
        'pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])\n'
        'limit = pages * resource.getpagesize() + 200 * 2**20\n'
        'resource.setrlimit(resource.RLIMIT_AS, (limit, limit))\n'
        'read_label_files(pathlib.Path(sys.argv[1]))'
    )
    result = subprocess.run(
        [sys.executable, '-c', program, tmp_path], capture_output=True, text=True
    )
    error = result.stderr.splitlines()[-1]
    assert 'SourceError' in error and expected_text in error
