import re

import page
import pytest
from results_file import RESULTS_PATH, read_results
from run import CHECKOUT, COMMANDS

PAGE_PATH = CHECKOUT / 'docs/benchmarks.md'
RESULTS = read_results(RESULTS_PATH)
SECTIONS = [name for names in COMMANDS.values() for name in names]
LINKED_ANCHORS = {
    'accuracy',
    'commands',
    'detection-speed',
    'hierarchy',
    'input-formats',
    'node',
    'propagation',
    'robustness',
    'training-time',
}


def find_table_figures(markdown):
    """Return the decimal numbers in the rows of tables."""
    rows = '\n'.join(line for line in markdown.splitlines() if line.startswith('|'))
    return set(re.findall(r'\d+\.\d+', rows))


def test_committed_page_equals_the_rendered_results():
    assert PAGE_PATH.read_text() == page.render_page(RESULTS), 'Run benchmarks/run.py page.'


def test_readme_figures_are_in_the_page_summary():
    summary = PAGE_PATH.read_text().partition('## Summary')[2].partition('\n## ')[0]
    readme_figures = find_table_figures((CHECKOUT / 'README.md').read_text())
    assert readme_figures, 'README.md has no table of headline figures.'
    assert readme_figures <= find_table_figures(summary), 'Copy the Summary table to README.md.'


def test_results_contain_only_existing_sections():
    assert set(RESULTS) <= set(SECTIONS)


def test_page_without_results_has_every_anchor_and_command():
    text = page.render_page({})
    headings = re.findall(r'^#+ (.*)', text, re.MULTILINE)
    assert {heading.lower().replace(' ', '-') for heading in headings} >= LINKED_ANCHORS
    assert text.count('| not measured |') == len(SECTIONS)
    assert not find_table_figures(text.partition('## Protocol')[0])


@pytest.mark.parametrize('section', RESULTS)
def test_section_renders_without_the_others(section):
    assert f'| `{RESULTS[section]["command"]}` | 1 |' in page.render_page(
        {section: RESULTS[section]}
    )


@pytest.mark.parametrize(
    ('value', 'comparison', 'verdict'),
    [
        (0.98, 'at least', '**missed**'),
        (0.99, 'at least', 'met'),
        (0.99, 'at most', 'met'),
        (0.991, 'at most', '**missed**'),
    ],
)
def test_target_states_whether_it_is_met(value, comparison, verdict):
    assert page.format_target(value, '.1%', comparison, 0.99).endswith(f'99.0%, {verdict})')


def test_mean_is_omitted_if_a_task_is_missing():
    results = {'default': {'rows': {'a': {'AP': 0.5}, 'b': {'AP': 1.0}}}}
    assert page.compute_mean(results, 'default', 'ab', 'AP') == 0.75
    assert page.compute_mean(results, 'default', 'abc', 'AP') is None
