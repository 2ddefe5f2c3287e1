import stat
import subprocess
import sys

import pytest

from hb_detector import OutputError
from hb_detector.core import output
from hb_detector.core.output import (
    lock_output,
    remove_abandoned_files,
    replace_atomically,
    write_atomically,
)


def test_interrupted_write_leaves_only_the_old_file(tmp_path):
    write_atomically(tmp_path / 'a', b'old')
    with pytest.raises(KeyboardInterrupt), replace_atomically(tmp_path / 'a') as temporary_path:
        temporary_path.write_bytes(b'new')
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b'old']


def test_directory_appears_only_when_complete(tmp_path):
    with replace_atomically(tmp_path / 'bag') as temporary_path:
        write_atomically(temporary_path / 'a', b'new')
        assert not (tmp_path / 'bag').exists()
    assert (tmp_path / 'bag/a').read_bytes() == b'new'


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_replaced_content_is_kept_as_numbered_backups(tmp_path, caplog):
    for content in (b'', b'first', b'first', b'second', b'third'):
        write_atomically(tmp_path / 'a.csv', content)
    assert read_directory(tmp_path) == {
        'a.csv': b'third',
        'a.csv.1': b'first',
        'a.csv.2': b'second',
    }
    assert [message.rpartition('/')[2] for message in caplog.messages] == ['a.csv.1.', 'a.csv.2.']


def test_owned_file_gets_no_backup(tmp_path):
    with lock_output(tmp_path / 'a'):
        for content in (b'first', b'second'):
            write_atomically(tmp_path / 'a', content, is_owned=True)
    assert read_directory(tmp_path) == {'a': b'second'}


@pytest.mark.parametrize('mode', [0o600, 0o664])
def test_file_and_backup_keep_the_mode(tmp_path, mode):
    (tmp_path / 'a').write_bytes(b'old')
    (tmp_path / 'a').chmod(mode)
    write_atomically(tmp_path / 'a', b'new')
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [mode, mode]


def test_read_only_file_is_refused(tmp_path):
    (tmp_path / 'a').write_bytes(b'old')
    (tmp_path / 'a').chmod(0o444)
    with pytest.raises(OutputError, match='read-only'):
        write_atomically(tmp_path / 'a', b'new')
    assert read_directory(tmp_path) == {'a': b'old'}


def test_second_writer_is_refused_also_through_a_symlink(tmp_path, monkeypatch):
    monkeypatch.setattr(output, 'LOCK_TIMEOUT_SECONDS', 0)
    (tmp_path / 'link').symlink_to('a')
    with replace_atomically(tmp_path / 'a') as temporary_path:
        temporary_path.write_bytes(b'first')
        with pytest.raises(OutputError, match='Another hb-detector'):
            write_atomically(tmp_path / 'link', b'second')
        with remove_abandoned_files([tmp_path]):
            pass
    assert read_directory(tmp_path) == {'a': b'first', 'link': b'first'}


def test_concurrent_processes_lose_no_version(tmp_path):
    program = (
        'import sys; from hb_detector.core import output; output.LOCK_TIMEOUT_SECONDS = 120\n'
        'for index in range(20):\n'
        '    output.write_atomically(sys.argv[1], f"{sys.argv[2]}{index}".encode())'
    )
    commands = [[sys.executable, '-c', program, tmp_path / 'a', name] for name in 'xyz']
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    assert [process.wait() for process in processes] == [0, 0, 0]
    expected = sorted(f'{name}{index}'.encode() for name in 'xyz' for index in range(20))
    assert sorted(read_directory(tmp_path).values()) == expected


def test_next_writer_removes_the_files_of_a_killed_one(tmp_path):
    program = (
        'import os, sys; from hb_detector.core.output import replace_atomically as replacing\n'
        'with replacing(sys.argv[1]) as path: path.write_text("partial"); os.kill(os.getpid(), 9)'
    )
    subprocess.run([sys.executable, '-c', program, tmp_path / 'a'])
    assert len(list(tmp_path.iterdir())) == 2
    write_atomically(tmp_path / 'a', b'new')
    assert read_directory(tmp_path) == {'a': b'new'}
