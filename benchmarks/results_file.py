"""The JSON file of results: for each section, its command, machine, source digest and rows."""

import json
from pathlib import Path
from typing import Any

RESULTS_PATH = Path(__file__).with_name('results.json')
DECIMAL_COUNT = 5


def read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def update_results(path: Path, section: str, record: dict[str, Any]) -> None:
    """Replace one section's record atomically, and keep the others."""
    text = json.dumps(record, allow_nan=False, default=lambda array: array.tolist())
    rounded = json.loads(text, parse_float=lambda number: round(float(number), DECIMAL_COUNT))
    results = dict(sorted((read_results(path) | {section: rounded}).items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix('.tmp')
    temporary_path.write_text(_format_json(results, depth=3) + '\n')
    temporary_path.replace(path)


def _format_json(value: Any, depth: int, indent: str = '') -> str:
    """Indent only `depth` levels, so that a row is one line of a diff."""
    if not (depth and isinstance(value, dict)):
        return json.dumps(value, separators=(',', ':'))
    lines = ',\n'.join(
        f'{indent} {json.dumps(key)}: {_format_json(item, depth - 1, indent + " ")}'
        for key, item in value.items()
    )
    return f'{{\n{lines}\n{indent}}}'
