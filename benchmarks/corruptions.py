"""Corrupt model, label and bag files, and classify the outcome of a command that reads each.

Each case runs the real command line, in a worker process that isolates a crash or a hang.
"""

import io
import multiprocessing
import os
import random
import re
import shutil
import sys
import traceback
import warnings
import zipfile
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
from bag_forms import BAG_WRITERS, read_bag_messages, write_bag_directory
from label_forms import LABEL_WRITERS

from hb_detector.cli.main import main as run_cli
from hb_detector.demo.dataset import write_evaluation_bag
from hb_detector.sources.image_files import write_image
from hb_detector.sources.spec import open_source
from hb_detector.workflows.detect import detect_sources

FILE_TYPES = ('model', 'labels', 'bag')
ACCEPTED_OUTCOMES = ('result', 'error')
TIMEOUT_SECONDS = 120  # the first case may compile the kernels
FRAME_COUNT = 3
REPLACEMENT_TOKENS = (
    b'',
    b'0',
    b'-1',
    b'1e308',
    b'NaN',
    b'9' * 30,
    b'99999',
    b'null',
    b'[]',
    b'"x\\n"',
    b'0.001',
)
TOKEN = re.compile(rb'-?[0-9][0-9.]*|"[^"]*"|[a-z]+')


def write_valid_files(directory, model):
    """Write the valid input files, and return their paths by file type."""
    shutil.copy(model, directory / 'model.hbm')
    write_evaluation_bag(directory / 'bag', frame_count=FRAME_COUNT)
    images = []
    with open_source(directory / 'bag') as source:
        for frame in source.match_labels():
            write_image(directory / f'images/{frame.image_id}.jpg', frame.read())
            images.append((f'{frame.image_id}.jpg', frame.labels))
    messages = read_bag_messages(directory / 'bag')
    bags = [write(messages, directory / name) for name, write in BAG_WRITERS.items()]
    for output in ('detections', 'detections.json', 'video.avi', 'video.mp4'):
        detect_sources(model, directory / 'bag', directory / output, threshold=0)
    bags += [
        write_bag_directory(
            [*messages, *read_bag_messages(directory / 'detections')], directory / 'recorded'
        ),
        *directory.glob('video.*'),
    ]
    labels = [write(directory / name, images) for name, write in LABEL_WRITERS.items()]
    return {
        'model': [directory / 'model.hbm'],
        'labels': [*labels, directory / 'detections.json'],
        'bag': sorted(bags),
    }


def corrupt_bytes(data, rng):
    """Return the bytes truncated, or with a range deleted, inserted or overwritten."""
    data = bytearray(data)

    def sample_offset():  # most of a file's structure is at its ends
        distance = min(int(rng.expovariate(1 / 600)), len(data))
        return rng.choice([distance, len(data) - distance, rng.randint(0, len(data))])

    start, length = sample_offset(), rng.choice([1, 4, 8, 64, 4096])
    match rng.randrange(6):
        case 0:
            del data[start:]
        case 1:
            del data[start : start + length]
        case 2:
            data[start:start] = rng.randbytes(length)
        case 3:
            data[start : start + length] = rng.choice([b'\0', b'\xff']) * length
        case 4:
            data[start:] = bytes(len(data) - start)
        case _:
            for start in (sample_offset() for _ in range(rng.choice([1, 3, 30]))):
                data[start : start + 1] = rng.randbytes(1)
    return bytes(data)


def corrupt_text(data, rng):
    """Return the text with a value replaced, which often leaves it well-formed."""
    if not (tokens := list(TOKEN.finditer(data))) or rng.random() < 0.3:
        return corrupt_bytes(data, rng)
    token = rng.choice(tokens)
    return data[: token.start()] + rng.choice(REPLACEMENT_TOKENS) + data[token.end() :]


def corrupt_model(data, rng):
    """Return the archive with corrupt bytes, or as a valid zip with one corrupt member."""
    if rng.random() < 0.3:
        return corrupt_bytes(data, rng)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    suffix = rng.choice(['.json', '.npy'])
    name = rng.choice([name for name in members if name.endswith(suffix)])
    if suffix == '.json':
        members[name] = corrupt_text(members[name], rng)
    elif rng.random() < 0.4:
        members[name] = corrupt_bytes(members[name], rng)
    else:
        array, buffer = np.load(io.BytesIO(members[name])), io.BytesIO()
        variants = [array[:0], array[1:], array.T, array.ravel(), array.astype(int), 0 * array]
        np.save(buffer, rng.choice([*variants, -1.0 * array, 1e30 * array.astype(float)]))
        members[name] = buffer.getvalue()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, 'w') as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def make_case(directory, valid_paths, file_type, seed):
    """Corrupt a copy of a file, and return a command that reads it."""
    rng, case = random.Random(seed), directory / 'case'
    shutil.rmtree(case, ignore_errors=True)
    case.mkdir()
    original = rng.choice(valid_paths[file_type])
    path = (shutil.copytree if original.is_dir() else shutil.copy)(original, case / original.name)
    files = sorted(f for f in path.rglob('*') if f.is_file() and f.suffix != '.yaml') or [path]
    file = rng.choice(files)
    corrupt = {'model': corrupt_model, 'labels': corrupt_text, 'bag': corrupt_bytes}[file_type]
    file.write_bytes(corrupt(file.read_bytes(), rng))

    model, report = directory / 'model.hbm', ['--report', case / 'report.html']
    if path.name == 'detections.json':
        return ['evaluate', path, directory / 'bag', *report]
    if path.name == 'recorded':
        return ['evaluate', '--recorded', path, *report]
    source = {
        'model': [directory / 'bag'],
        'labels': [directory / 'images', '--labels', path],
        'bag': [path],
    }[file_type]
    if path.stem == 'video':
        source = [path, '--labels', directory / 'mot']
    model = path if file_type == 'model' else model
    output = case / rng.choice(['out.json', 'out.csv', 'out.avi', 'out'])
    commands = [['evaluate', model, *source, *report], ['detect', model, *source, '-o', output]]
    if file_type == 'model':
        commands.append(['inspect', model, '-o', case / 'parts.png'])
    else:
        commands.append(['learn', *source, '--method', 'bundles', '-o', case / 'out.hbm'])
    if file_type == 'bag':
        commands.append(['frames', path, '-o', case / 'frames'])
    return rng.choice(commands)


def run_command(arguments):
    """Run a command, and return its outcome and its error output."""
    sys.argv, stderr = ['hb-detector', *map(str, arguments)], io.StringIO()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(stderr), warnings.catch_warnings():
            warnings.simplefilter('always', RuntimeWarning)
            run_cli()
    except SystemExit as system_exit:
        lines = [
            line for line in stderr.getvalue().splitlines() if not line.startswith('Warning: ')
        ]
        if not system_exit.code and not lines:
            return 'result', ''
        if system_exit.code in (1, 3) and len(lines) == 1 and lines[0].startswith('Error: '):
            return 'error', lines[0]
    except Exception:
        return 'traceback', traceback.format_exc(limit=-4)
    return 'other output', stderr.getvalue()


def run_trials(directory, model, seeds):
    """Yield the seed, file type, outcome and error output of each case."""
    valid_paths, context = write_valid_files(directory, model), multiprocessing.get_context('spawn')
    os.environ['OPENCV_LOG_LEVEL'] = 'OFF'  # as the command sets it, before OpenCV is loaded
    pool = context.Pool(1)
    try:
        for seed in seeds:
            file_type = FILE_TYPES[seed % len(FILE_TYPES)]
            arguments = make_case(directory, valid_paths, file_type, seed)
            result = pool.apply_async(run_command, [arguments])
            try:
                yield seed, file_type, *result.get(TIMEOUT_SECONDS)
            except multiprocessing.TimeoutError:
                pool.terminate()
                pool = context.Pool(1)
                yield seed, file_type, 'crash or hang', ' '.join(map(str, arguments))
    finally:
        pool.terminate()
