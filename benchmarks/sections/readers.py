"""The readers: one bag in every format, truncated bags, and corrupted files."""

import logging
import tempfile
from collections import Counter
from logging.handlers import BufferingHandler
from pathlib import Path

import bag_forms
import corruptions
import joblib
import protocol
from protocol import Options, Row, Rows

import hb_detector
from hb_detector.demo.dataset import write_training_bag
from hb_detector.sources.spec import open_source

TRUNCATED_FRACTION = 0.6  # of the file that remains
CORRUPTION_COUNT = 300


def hash_examples(path: Path) -> list[str]:
    """Return a hash of the pixels and labels of each example that training would read."""
    with open_source(path) as source:
        examples = (frame.read_example() for frame in source.match_labels())
        return [joblib.hash((example.image, repr(example.labels))) for example in examples]


def read_truncated_bag(path: Path, expected_hashes: list[str]) -> Row:
    data = path.read_bytes()
    path.write_bytes(data[: int(TRUNCATED_FRACTION * len(data))])
    handler, logger = BufferingHandler(capacity=10**6), logging.getLogger('hb_detector')
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        hashes = hash_examples(path)
    finally:
        logger.removeHandler(handler)
    return {
        'recovered': len(set(hashes) & set(expected_hashes)) / len(expected_hashes),
        'has_warning': bool(handler.buffer),
    }


def measure_bag_formats(options: Options) -> Rows:
    messages = bag_forms.read_bag_messages(protocol.TRAINING_BAG)
    expected_hashes, rows = hash_examples(protocol.TRAINING_BAG), {}
    for name in options.select(bag_forms.BAG_WRITERS, ['mcap', 'bare_mcap']):
        with tempfile.TemporaryDirectory() as directory:
            path = bag_forms.BAG_WRITERS[name](messages, Path(directory, name))
            rows[name] = {'is_identical': hash_examples(Path(path)) == expected_hashes}
            if name in bag_forms.SINGLE_FILE_FORMS:
                rows[name] |= read_truncated_bag(path, expected_hashes)
    return rows


def measure_corruption(options: Options) -> Rows:
    """Count the outcomes by file type, and print each case that is not handled."""
    counts = {
        file_type: Counter(result=0, error=0, other=0) for file_type in corruptions.FILE_TYPES
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_training_bag(directory / 'training_bag', frame_count=24)
        hb_detector.learn(
            directory / 'training_bag', method='bundles', output=directory / 'teapot.hbm'
        )
        seeds = range(options.select(CORRUPTION_COUNT, 6))
        for seed, file_type, outcome, text in corruptions.run_trials(
            directory, directory / 'teapot.hbm', seeds
        ):
            if outcome not in corruptions.ACCEPTED_OUTCOMES:
                print(f'Seed {seed} ({file_type}): {outcome}\n{text}', flush=True)
                outcome = 'other'
            counts[file_type][outcome] += 1
    return counts
