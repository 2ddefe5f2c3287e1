import pytest

from hb_detector import SettingError, SourceError
from hb_detector.sources.spec import list_sources


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_directory_expands_to_distinct_recordings(tmp_path):
    create_empty_files(
        tmp_path,
        'mon/run/a_0.mcap',
        'mon/run/a_1.mcap',
        'tue/run/a.db3',
        'b10.bag',
        'b2.mp4',
        'c.mcap',
        'd.mcap',
    )
    specs = list_sources([tmp_path, tmp_path / 'mon/run/metadata.yaml'])
    assert [spec.name for spec in specs] == ['b2', 'b10', 'c', 'd', 'mon_run', 'tue_run']


def test_directory_of_bags_and_images_is_rejected(tmp_path):
    create_empty_files(tmp_path, 'run/a.mcap', 'a.jpg')
    with pytest.raises(SourceError, match='both bags and images'):
        list_sources(tmp_path)


def test_labels_are_shared_or_per_source():
    assert [(s.labels.name, s.shares_labels) for s in list_sources(['a', 'b'], 'x')] == [
        ('x', True)
    ] * 2
    assert [s.labels.name for s in list_sources(['a', 'b'], ['x', 'y'])] == ['x', 'y']
    with pytest.raises(SettingError, match='3 sources and 2 --labels'):
        list_sources(['a', 'b', 'c'], ['x', 'y'])
