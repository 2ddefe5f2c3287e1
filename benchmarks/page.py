"""Render the results as docs/benchmarks.md and its plots."""

import functools
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import protocol
from matplotlib.figure import Figure
from run import COMMANDS
from sections.accuracy import FPPI_POINTS, RECALL_POINTS

TEMPLATE_PATH = Path(__file__).with_name('page.md.j2')
PLOT_COLOURS = {'bundles': 'tab:blue', 'paper': 'tab:orange', 'dlib': 'tab:gray'}  # by section
PLOTS = {  # the row's key, the x values and the axis labels, by file name
    'precision_recall': ('precision', RECALL_POINTS, 'recall', 'precision (%)'),
    'detection_rate': (
        'detection_rate',
        FPPI_POINTS,
        'false positives per image',
        'detection rate (%)',
    ),
}


def get_value(results: dict[str, Any], section: str, *keys: str) -> Any:
    """Return the value at `keys` in a section's rows, or None if it was not measured."""
    value = results.get(section, {}).get('rows')
    for key in keys:
        value = (value or {}).get(key)
    return value


def compute_mean(
    results: dict[str, Any], section: str, tasks: Iterable[str], *keys: str
) -> float | None:
    """Return the mean over `tasks`, or None unless all of them were measured."""
    values = [get_value(results, section, task, *keys) for task in tasks]
    return None if None in values else statistics.fmean(values)


def format_number(value: float | None, specifier: str = '.3f', unit: str = '') -> str:
    return '-' if value is None else f'{value:{specifier}} {unit}'.rstrip()


def format_target(value: float, specifier: str, comparison: str, limit: float) -> str:
    """Return `value` with its target, where `comparison` is 'at least' or 'at most'."""
    is_met = {'at least': value >= limit, 'at most': value <= limit}[comparison]
    verdict = 'met' if is_met else '**missed**'
    return f'{value:{specifier}} (target: {comparison} {limit:{specifier}}, {verdict})'


def format_task(task: str) -> str:
    return task + r'\*' * task.startswith(protocol.REPORT_ONLY_PREFIXES)


def render_page(results: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {'number': format_number, 'target': format_target, 'task': format_task}
    return environment.from_string(TEMPLATE_PATH.read_text()).render(
        results=results,
        commands={section: command for command, names in COMMANDS.items() for section in names},
        protocol=protocol,
        get=functools.partial(get_value, results),
        mean=functools.partial(compute_mean, results),
    )


def write_plots(results: dict[str, Any], output_directory: Path) -> None:
    tasks = get_value(results, 'bundles') or {}
    for file_name, (key, x_values, x_label, y_label) in PLOTS.items():
        figure = Figure(figsize=(11, 9), layout='constrained')
        for axes, task in zip(figure.subplots(4, 4).flat, tasks, strict=False):
            for section, colour in PLOT_COLOURS.items():
                if y_values := get_value(results, section, task, key):
                    axes.plot(x_values, y_values, color=colour, label=section)
            axes.set(title=task, xlim=(0, x_values[-1]), ylim=(0, 102))
            axes.grid(alpha=0.3)
        figure.supxlabel(x_label)
        figure.supylabel(y_label)
        if tasks:
            figure.axes[0].legend(loc='lower center')
        figure.savefig(output_directory / f'{file_name}.png', dpi=80)


def write_page(results: dict[str, Any], output_directory: Path) -> None:
    (output_directory / 'images').mkdir(parents=True, exist_ok=True)
    (output_directory / 'benchmarks.md').write_text(render_page(results))
    write_plots(results, output_directory / 'images')
