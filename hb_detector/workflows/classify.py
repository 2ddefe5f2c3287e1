"""Score whole images by their likelihood under several models."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hb_detector.core.boxes import Array
from hb_detector.core.errors import OutputError, SettingError
from hb_detector.core.output import check_output_path
from hb_detector.core.paths import PathLike
from hb_detector.core.progress import ProgressCallback, ignore_progress
from hb_detector.features.frame import FrameFeatures
from hb_detector.hierarchy.class_model import HierarchyModel
from hb_detector.hierarchy.search import compute_log_likelihood_ratio
from hb_detector.model.model import Model, load
from hb_detector.sources.frames import Frame
from hb_detector.sources.spec import Paths, list_sources
from hb_detector.workflows.jobs import SourceBatch, SourceFailure
from hb_detector.workflows.results import has_other_content, write_results

Models = Model | PathLike | Sequence[Model | PathLike]


class Classifier:
    """Scores images by each hierarchy model's log likelihood ratio of object to background.

    All models share the background, so their scores are comparable.
    """

    def __init__(self, models: Models) -> None:
        self._hierarchies = [_load_hierarchies(model) for model in _list_models(models)]
        if not self._hierarchies:
            raise SettingError('models is empty. Give one or more.')

    def compute_scores(self, image: Array) -> list[float]:
        """Return each model's maximum score over its classes, for a uint8 BGR or grey image."""
        frame = FrameFeatures(image)
        return [
            max(compute_log_likelihood_ratio(hierarchy, frame) for hierarchy in hierarchies)
            for hierarchies in self._hierarchies
        ]


def classify(
    models: Models,
    source: Paths,
    output: PathLike | None = None,
    *,
    image_topic: str | None = None,
    progress: ProgressCallback = ignore_progress,
    failures: list[SourceFailure] | None = None,
) -> list[dict[str, Any]]:
    """Return the `file_name` and `scores` of each image, and write them to `output` if given.

    Unreadable sources are skipped with a warning, and appended to `failures`.
    """
    specs = list_sources(source, None, image_topic)
    batch = SourceBatch(specs, failures=[] if failures is None else failures)
    if path := None if output is None else Path(output).expanduser():
        files = [Path(model) for model in _list_models(models) if not isinstance(model, Model)]
        check_output_path(path, [*files, *batch.input_paths])
        if path.suffix.lower() != '.json':
            raise OutputError(f'Scores are written as JSON. Give {path} the suffix .json.')
        if has_other_content(path, keys=['scores']):
            raise OutputError(f'{path} holds other data than scores. Choose another path.')
    classifier, results = Classifier(models), []
    for spec in specs:
        origin = {} if spec.is_only_source else {'source': spec.name}
        with batch.skip_on_error(spec), spec.open() as frames:
            images = frames.decode_frames(Frame.read, None, 'Classifying', progress)
            scored = [(frame.name, classifier.compute_scores(image)) for frame, image in images]
            for name, scores in scored:  # a source that fails midway adds no result
                rounded = [round(score, 3) for score in scores]
                results.append({**origin, 'file_name': name, 'scores': rounded})
    if path:
        write_results(path, results)
    return results


def _list_models(models: Models) -> list[Model | PathLike]:
    return [models] if isinstance(models, Model | str | os.PathLike) else list(models)


def _load_hierarchies(model: Model | PathLike) -> list[HierarchyModel]:
    loaded = model if isinstance(model, Model) else load(model)
    hierarchies = [member for member in loaded.classes if isinstance(member, HierarchyModel)]
    if not hierarchies or len(hierarchies) < len(loaded.classes):
        name = f'The model of {", ".join(loaded.labels)}' if model is loaded else model
        raise SettingError(
            f'{name} is not a hierarchy, so it has no likelihood. '
            'Train it with --method hierarchy, or use `detect`.'
        )
    return hierarchies
