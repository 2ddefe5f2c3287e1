"""MOT's gt.txt: frame, track, x, y, width, height, evaluation flag, class, visibility."""

import configparser
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from hb_detector.core.annotations import Label
from hb_detector.core.boxes import Box
from hb_detector.core.errors import SourceError
from hb_detector.labels import values
from hb_detector.labels.entries import ImageEntry, ImageSize, build_track_entries
from hb_detector.labels.table import Table, find_table, make_number_parser
from hb_detector.labels.values import locate_errors, parse_integer, read_lines

MIN_COLUMNS = 7
INTEGER_PATTERN = re.compile(r'-?[0-9]+([.,]0*)?(e\+?[0-9]+)?', re.IGNORECASE)


def find_mot_table(lines: list[str]) -> Table | None:
    """Return the table, if its rows start with a frame and a track id, and it has no header."""

    def is_mot_row(cells: list[str]) -> bool:
        return len(cells) >= MIN_COLUMNS and all(map(INTEGER_PATTERN.fullmatch, cells[:2]))

    table = find_table(lines, is_mot_row)
    return None if table and any(sum(map(bool, row)) > 4 for row in table.title_rows) else table


def read_mot(path: Path, table: Table) -> list[ImageEntry]:
    """Read the tracks, with the names in labels.txt and the length in seqinfo.ini, if present."""
    names_path = path.with_name('labels.txt')
    name_lines = read_lines(names_path) if names_path != path and names_path.is_file() else []
    names = dict(enumerate(filter(str.strip, name_lines), 1))
    coordinates = (cell for _, cells in table.rows for cell in cells[2:6])
    parse_cell, rows = make_number_parser(coordinates, table.delimiter), []
    for line_number, cells in table.rows:
        with locate_errors(f'Line {line_number}'):
            numbers = list(map(parse_cell, cells if cells[-1] else cells[:-1]))
            rows.append(_parse_row(numbers, names))
    evaluated_names = {label.name for _, label in rows if not label.ignore}
    labels = defaultdict(list)
    for frame, label in rows:
        # MOTChallenge gives its distractors and occluders separate classes.
        is_distractor = label.ignore and len(evaluated_names) == 1
        labels[frame].append(replace(label, name=min(evaluated_names)) if is_distractor else label)
    length, size = _read_sequence_info(path)
    positions = range(1, length + 1) if length else range(min(labels), max(labels) + 1)
    return build_track_entries(labels, positions, size)


def _parse_row(numbers: list[float], names: dict[int, str]) -> tuple[int, Label]:
    if len(numbers) < MIN_COLUMNS:
        raise ValueError(f'it has {len(numbers)} values; expected 7 to 10 in MOT')
    frame, box, ignore = parse_integer(numbers[0]), Box(*numbers[2:6]), numbers[6] == 0
    if frame < 1:
        raise ValueError(f'its frame is {frame}, but MOT counts from 1')
    if len(numbers) not in (8, 9) or (key := parse_integer(numbers[7])) < 0:  # 10: a 3D position
        return frame, Label(box, ignore=ignore)
    return frame, Label(box, values.parse_name(names.get(key, key)), key, ignore)


def _read_sequence_info(path: Path) -> tuple[int, ImageSize | None]:
    for directory in path.absolute().parents[:2]:
        if (file := directory / 'seqinfo.ini').is_file():
            parser = configparser.ConfigParser(interpolation=None)
            try:
                parser.read_file(read_lines(file))
            except configparser.Error:
                raise SourceError(f'{file} is not an INI file.') from None
            with locate_errors(str(file)):
                fields = parser['Sequence']
                size = values.parse_image_size(fields.get('imWidth'), fields.get('imHeight'))
                return parse_integer(fields.get('seqLength', '0')), size
    return 0, None
