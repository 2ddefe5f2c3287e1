"""What a bundles model learns: each cue's contribution, and the stability of views and parts."""

import collections
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import protocol
from protocol import Options, Row, Rows

from hb_detector import Box, Detection, LabelledImage, Model
from hb_detector.bundles.scoring import CUE_NAMES
from hb_detector.core.boxes import compute_iou


def disable_cues(model: Model, cue_names: tuple[str, ...]) -> Model:
    (class_model,) = model.classes
    weights = class_model.scorer.weights * ~np.isin(CUE_NAMES, cue_names)
    scorer = replace(class_model.scorer, weights=weights)
    return replace(model, classes=(replace(class_model, scorer=scorer),))


def measure_cues(options: Options) -> Rows:
    ablations = {f'No {name}': (name,) for name in CUE_NAMES} | {'Template alone': CUE_NAMES[1:]}
    rows = {}
    for task in options.select_tasks(protocol.STUDY_TASKS):
        model, images = protocol.train_task(task), options.read_test_images(task)
        rows[task] = {
            title: protocol.compute_ap(disable_cues(model, cue_names), images)
            for title, cue_names in ablations.items()
        }
    return rows


def find_matches(model: Model, images: list[LabelledImage]) -> Iterator[tuple[int, Box, Detection]]:
    """Yield the index, labelled box and best true positive of each image that has one."""
    detect = protocol.create_detect_function(model)
    for index, image in enumerate(images):
        box = image.labels[0].box
        if matches := [each for each in detect(image.image) if compute_iou(each.box, box) >= 0.5]:
            yield index, box, matches[0]


def compute_azimuth_errors() -> Row:
    """Return the degrees, modulo 180, from each detection's azimuth to the medoid of its view."""
    model = protocol.train_task('views-car')
    entries = json.loads(protocol.get_split_path('views-car', 'test').read_text())['images']
    azimuths_by_view = collections.defaultdict(list)
    for index, _, detection in find_matches(model, protocol.read_split('views-car', 'test')):
        azimuths_by_view[detection.view].append(entries[index]['azimuth'])
    errors = []
    for azimuths in map(np.array, azimuths_by_view.values()):
        distances = np.abs((azimuths[:, None] - azimuths + 90) % 180 - 90)
        errors.extend(distances[distances.sum(axis=1).argmin()])
    return {'view_count': len(model.classes[0].view_set.views), 'mean_error': np.mean(errors)}


def compute_part_stability() -> Row:
    """Compare the parts of consecutive video frames, relative to the labelled box."""
    images = protocol.read_examples(protocol.EVALUATION_BAG)
    frames = []
    for index, (x, y, w, h), detection in find_matches(protocol.train_task('liquor'), images):
        centre, size = complex(x + w / 2, y + h / 2), np.sqrt(w * h)
        positions = {p.index: (complex(*p.box[:2]) - centre) / size for p in detection.parts}
        frames.append((index, detection.view, positions))
    pairs = [(a, b) for a, b in itertools.pairwise(frames) if b[0] == a[0] + 1]
    same_view = [(a[2], b[2]) for a, b in pairs if a[1] == b[1]]
    displacements = [abs(a[part] - b[part]) for a, b in same_view for part in a.keys() & b.keys()]
    return {
        'pair_count': len(pairs),
        'same_view_count': len(same_view),
        'rematched': len(displacements) / sum(len(previous) for previous, _ in same_view),
        'median_displacement': np.median(displacements),
    }


def measure_parts(options: Options) -> Rows:
    return {'views': compute_azimuth_errors(), 'parts': compute_part_stability()}
