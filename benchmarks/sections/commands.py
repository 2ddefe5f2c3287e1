"""Time and peak memory of whole commands, on a short and a long recording."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import bag_forms
import numpy as np
import protocol
from protocol import Options, Row, Rows

import hb_detector
from hb_detector.bags.records import make_header
from hb_detector.messages.detections import get_stamp
from hb_detector.ros.processes import ChildProcess
from hb_detector.sources.spec import open_source
from hb_detector.sources.video_writer import open_video_writer

COMMAND = sys.executable, '-m', 'hb_detector'
FRAME_RATE = 30
LOOP_COUNTS = 1, 3  # how often a recording repeats the evaluation bag
LABELLING_LOOP_COUNT = 20
FETCH_COUNT = 100
SERVER_TIMEOUT_SECONDS = 120
# A child inherits its parent's peak RSS, so a small process starts the command and reports it.
MEMORY_WRAPPER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""


def loop_messages(messages: list, loop_count: int) -> Iterator[tuple]:
    """Yield the messages `loop_count` times, with increasing stamps."""
    duration_ns = messages[-1][1] - messages[0][1] + 10**9 // FRAME_RATE
    for offset in range(0, loop_count * duration_ns, duration_ns):
        for topic, receive_time, message in messages:
            header = make_header(get_stamp(message) + offset, message.header.frame_id)
            yield topic, receive_time + offset, replace(message, header=header)


def time_command(arguments: list, directory: Path, repeat_count: int) -> Row:
    """Return the median seconds and peak megabytes. Each run has a new working directory."""
    command, runs = [sys.executable, '-c', MEMORY_WRAPPER, *COMMAND, *arguments], []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = subprocess.run(
            command, capture_output=True, text=True, cwd=tempfile.mkdtemp(dir=directory)
        )
        if result.returncode:
            raise RuntimeError(f'hb-detector {arguments[0]} failed:\n{result.stderr}')
        runs.append((time.perf_counter() - start, float(result.stdout)))
    return dict(zip(('seconds', 'megabytes'), np.median(runs, axis=0), strict=True))


def count_frames(path: Path) -> int:
    with open_source(path) as source:
        return len(source)


def measure_commands(options: Options) -> Rows:
    model_path = protocol.train_model_file(protocol.read_split('liquor', 'train'))
    messages = bag_forms.read_bag_messages(protocol.EVALUATION_BAG)[: options.select(None, 12)]
    commands = {  # the arguments that precede the bag
        'detect': ['detect', '-o', 'detections.json', model_path],
        'evaluate --report': ['evaluate', '--report', 'report.html', model_path],
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        bags = [
            bag_forms.write_bag_directory(loop_messages(messages, count), directory / str(count))
            for count in options.select(LOOP_COUNTS, (1, 2))
        ]
        summary = hb_detector.evaluate(model_path, bags[0]).summary()  # also caches the kernels
        rows = {'input': {'frame_counts': list(map(count_frames, bags)), 'F1': summary['F1']}}
        for title, arguments in commands.items():
            runs = [time_command([*arguments, b], directory, options.repeat_count) for b in bags]
            rows[title] = {'runs': runs}
        rows['--help'] = {'runs': [time_command(['--help'], directory, options.repeat_count)]}
    return rows


def fetch_path(port: int, path: str) -> bytes:
    connection = HTTPConnection('127.0.0.1', port)
    connection.request('GET', path)
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f'GET {path} returned {response.status}: {response.read()!r}')
    return response.read()


def time_label_server(source: Path, frame_count: int) -> tuple[float, float]:
    """Return the seconds until `label` serves its first frame, and the ms for a random frame."""
    start = time.perf_counter()
    flags = ['--no-browser', '--port=0', f'--labels={source}.json']
    with ChildProcess([*COMMAND, 'label', str(source), *flags]) as server:
        while not (url := re.search(r'127\.0\.0\.1:(\d+)/\?(\S+)\s', server.read_output())):
            has_timed_out = time.perf_counter() - start > SERVER_TIMEOUT_SECONDS
            if has_timed_out or server.process.poll() is not None:
                raise RuntimeError(f'`label` printed no URL:\n{server.read_output()}')
            time.sleep(0.01)
        port, query = int(url[1]), url[2]
        api_path = json.loads(fetch_path(port, f'/api/source?{query}'))['api']

        def fetch_frame(index: int) -> bytes:
            return fetch_path(port, f'{api_path}/frames/{index}?{query}')

        fetch_frame(1)
        startup_seconds = time.perf_counter() - start
        indices = 1 + protocol.create_rng().permutation(frame_count)[:FETCH_COUNT]
        seconds = [protocol.time_call(fetch_frame, index)[0] for index in indices]
    return startup_seconds, 1000 * np.median(seconds)


def write_video(path: Path, frame_count: int) -> Path:
    with open_source(protocol.TRAINING_BAG) as source:
        images = [frame.read() for frame in source]
    with open_video_writer(path, FRAME_RATE) as write_frame:
        for image in itertools.islice(itertools.cycle(images), frame_count):
            write_frame(image)
    return path


def measure_labelling(options: Options) -> Rows:
    """Time `label` and `learn --propagate` on the training bag, and `label` on long recordings."""
    messages = [m for m in bag_forms.read_bag_messages(protocol.TRAINING_BAG) if m[0] != '/labels']
    messages = messages[: options.select(None, 12)]
    looped_messages = list(loop_messages(messages, options.select(LABELLING_LOOP_COUNT, 2)))
    first_box = protocol.read_examples(protocol.TRAINING_BAG)[0].labels[0]
    rows = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        sources = {
            'MCAP bag': bag_forms.BAG_WRITERS['mcap'](messages, directory / 'short'),
            'Long MCAP bag': bag_forms.BAG_WRITERS['mcap'](looped_messages, directory / 'mcap'),
            'Long SQLite bag': bag_forms.BAG_WRITERS['sqlite3'](looped_messages, directory / 'db'),
            'MP4 video': write_video(directory / 'video.mp4', len(looped_messages) // 4),
        }
        for title, source in sources.items():
            frame_count = count_frames(source)
            runs = [time_label_server(source, frame_count) for _ in range(options.repeat_count)]
            startup_seconds, seek_ms = np.median(runs, axis=0)
            rows[title] = {'frame_count': frame_count, 'startup': startup_seconds, 'ms': seek_ms}
        labels_path = directory / 'box.csv'
        row = ','.join(map(str, [1, first_box.name, *first_box.box]))
        labels_path.write_text(f'frame,label,x,y,width,height\n{row}\n')
        arguments = ['learn', sources['MCAP bag'], '--labels', labels_path, '--propagate']
        arguments += ['--method', 'bundles']
        rows['MCAP bag'] |= time_command(
            [*arguments, '-o', 'model.hbm'], directory, options.repeat_count
        )
    return rows
