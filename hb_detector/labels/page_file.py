"""Where the label page saves a source's labels, and what that file says of its origin."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from hb_detector.core.paths import get_source_name
from hb_detector.labels.coco import is_native
from hb_detector.labels.reading import convert_read_errors


class PageFile(NamedTuple):
    """A label file that hb_detector wrote, with its `info` section."""

    path: Path
    info: dict[str, Any]

    def resolve_path(self, key: str) -> Path | None:
        """Return the path that `format_relative_path` stored at `key`, if it still exists."""
        value = self.info.get(key)
        path = self.path.resolve().parent / value if isinstance(value, str) else None
        return path.resolve() if path and os.path.exists(path) else None  # noqa: PTH110


def get_default_label_path(source: Path) -> Path:
    """Return NAME_labels.json, in the current directory."""
    return Path(f'{get_source_name(source)}_labels.json')


def format_relative_path(path: Path, label_path: Path) -> str:
    """Return `path` relative to a label file, so that both can be moved together."""
    return os.path.relpath(path.resolve(), label_path.resolve().parent)


def read_page_file(path: Path) -> PageFile | None:
    """Return None if `path` is not a label file that hb_detector wrote."""
    if path.suffix.lower() != '.json' or not os.path.isfile(path):  # noqa: PTH113
        return None
    with convert_read_errors(path):
        document = json.loads(path.read_bytes())
    return PageFile(path, document['info']) if is_native(document) else None


def find_page_file(source: Path) -> PageFile | None:
    """Return the page's file for `source`, from the current directory or beside the source."""
    name = get_default_label_path(source)
    for file in filter(None, map(read_page_file, (name, source.parent / name))):
        if file.resolve_path('source') in (None, source.resolve()):  # or another source's
            return file
    return None
