"""Connect `evaluate` to the label page: use its edits, and open it on the failing frames."""

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from hb_detector.core.errors import SettingError
from hb_detector.core.frame_ranges import format_ranges, group_ranges
from hb_detector.labels.page_file import PageFile, find_page_file, read_page_file
from hb_detector.sources.spec import SourceSpec


def select_labels(spec: SourceSpec, needs_image_ids: bool) -> SourceSpec:
    """Return `spec` with the labels that the page has edited, or refuse if that is ambiguous.

    The page renumbers the images, which matters to detections that `needs_image_ids`.
    """
    if not (file := find_unused_edits(spec)):
        return spec
    if spec.labels and spec.labels.resolve() != file.resolve_path('import'):
        return spec
    if spec.labels or spec.label_topic or needs_image_ids:
        raise SettingError(
            f'The label page has saved edits of these labels in {file.path}. '
            'Give that file as the only --labels, or give --ignore-edits.'
        )
    return replace(spec, labels=file.path)


def find_unused_edits(spec: SourceSpec) -> PageFile | None:
    """Return the page's file for a source, if it has edits and is not `spec.labels`."""
    file = find_page_file(spec.path)
    if not file or file.info.get('edited') is False:
        return None
    return None if spec.labels and spec.labels.resolve() == file.path.resolve() else file


def format_review_command(
    spec: SourceSpec, positions: Iterable[int], flags: Mapping[str, Any]
) -> str:
    """Return the `label` command for `positions`. A value in `flags` may be a list, or None."""
    is_editable = spec.labels and not spec.shares_labels and read_page_file(spec.labels)
    page_file = find_page_file(spec.path)
    edited_path = spec.labels if is_editable else page_file and page_file.path
    options = {
        'labels': edited_path,
        'import': None if edited_path else spec.labels,
        'image_topic': spec.image_topic,
        'label_topic': None if edited_path else spec.label_topic,
        **flags,
        'frames': format_ranges(group_ranges(positions)),
    }
    source = str(spec.path)
    words = ['hb-detector', 'label', f'.{os.sep}{source}' if source.startswith('-') else source]
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            words += [] if value is None else [f'--{name.replace("_", "-")}', str(value)]
    return shlex.join(words)
