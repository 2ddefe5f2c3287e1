"""Hashes of the training images, by which an evaluation recognises them."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from hb_detector.core.annotations import LabelledImage
from hb_detector.core.boxes import Array

RECORD_KEY = 'image_fingerprints'  # in Model.record


def compute_image_fingerprint(image: Array) -> str:
    """Return 12 hexadecimal digits that depend only on the pixels. Models store this hash."""
    return hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:12]


def collect_fingerprints(
    examples: Iterable[LabelledImage], fingerprints: set[str]
) -> Iterator[LabelledImage]:
    """Yield `examples` unchanged, and add their fingerprints to `fingerprints`."""
    for example in examples:
        yield example  # first, so that training validates the image
        fingerprints.add(compute_image_fingerprint(example.image))


def get_training_fingerprints(record: dict[str, Any]) -> frozenset[str]:
    """Return the fingerprints in a model's record. Models from before 0.3.0 have none."""
    values = record.get(RECORD_KEY)
    return frozenset(map(str, values if isinstance(values, list) else ()))
