from hb_detector.cli.demo import EVALUATION_BAG, prepare_directory
from hb_detector.demo.dataset import write_evaluation_bag


def test_second_run_removes_only_demo_files(tmp_path):
    prepare_directory(tmp_path)
    write_evaluation_bag(tmp_path / EVALUATION_BAG, frame_count=1)
    (tmp_path / 'notes.txt').write_text('user data')
    prepare_directory(tmp_path)
    assert not (tmp_path / EVALUATION_BAG).exists()
    assert (tmp_path / 'notes.txt').read_text() == 'user data'


def test_directory_of_released_version_is_reused(tmp_path):
    marker = '# Made by `hb-detector demo`, which replaces these files on each run.\n*\n'
    (tmp_path / '.gitignore').write_text(marker)
    (tmp_path / 'run_bag').mkdir()
    prepare_directory(tmp_path)
    assert not (tmp_path / 'run_bag').exists()
