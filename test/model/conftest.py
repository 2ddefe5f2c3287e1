import json
import zipfile
from pathlib import Path

import pytest

import hb_detector
from hb_detector import ModelError
from hb_detector.model.archive import compute_checksum


class EditableArchive:
    """A model file's index and members, read and written without the schema."""

    def __init__(self, source_path, output_path):
        with zipfile.ZipFile(source_path) as archive:
            self.members = {name: archive.read(name) for name in archive.namelist()}
        self.index = json.loads(self.members.pop('model.json'))
        del self.members['sha256']
        self.output_path = output_path

    def write(self, compression=zipfile.ZIP_STORED):
        """Write the file with a valid checksum, and return its path."""
        members = {'model.json': json.dumps(self.index).encode(), **self.members}
        with zipfile.ZipFile(self.output_path, 'w', compression) as archive:
            for name, data in {**members, 'sha256': compute_checksum(members)}.items():
                archive.writestr(name, data)
        return self.output_path


@pytest.fixture(scope='session')
def data_directory():
    """Its model files pin the released formats and must never be regenerated."""
    return Path(__file__).parents[1] / 'data'


@pytest.fixture
def open_archive(tmp_path):
    return lambda path: EditableArchive(path, tmp_path / 'edited.hbm')


@pytest.fixture
def archive(open_archive, data_directory):
    """A format 3 file whose classes are of the families bundles and hierarchy, in that order."""
    return open_archive(data_directory / 'format_3.hbm')


@pytest.fixture(scope='session')
def assert_rejected():
    def assert_rejected(path, pattern):
        with pytest.raises(ModelError, match=pattern) as error:
            hb_detector.load(path, with_crops=True)
        (line,) = str(error.value).splitlines()
        assert len(line) < len(str(path)) + 350

    return assert_rejected
