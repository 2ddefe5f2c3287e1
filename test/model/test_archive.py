"""Corrupt and oversized files give a one-line error, within bounded memory."""

import io
import random
import struct
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from corruptions import corrupt_bytes, corrupt_text

import hb_detector
from hb_detector import ModelError

MIB = 2**20
BOX = 'arrays/classes/1/box.npy'


@pytest.fixture
def assert_rejected_in_8_mib(assert_rejected):
    def assert_rejected_in_8_mib(path, pattern):
        tracemalloc.start()
        try:
            assert_rejected(path, pattern)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < 8 * MIB

    return assert_rejected_in_8_mib


@pytest.mark.parametrize('fraction', [0, 0.5, 0.999])
def test_truncated_file_is_rejected(data_directory, tmp_path, assert_rejected, fraction):
    data = (data_directory / 'format_3.hbm').read_bytes()
    (tmp_path / 'truncated.hbm').write_bytes(data[: int(fraction * len(data))])
    assert_rejected(tmp_path / 'truncated.hbm', r'truncated\.hbm is damaged')


def test_checksum_mismatch_is_rejected(archive, assert_rejected):
    with zipfile.ZipFile(archive.write(), 'a') as file:
        file.writestr('extra.npy', b'x')
    assert_rejected(archive.output_path, 'damaged.*checksum')


def test_unreferenced_member_is_rejected(archive, assert_rejected):
    archive.members['extra.npy'] = archive.members[BOX]
    assert_rejected(archive.write(), r'damaged.*extra\.npy')


@pytest.mark.parametrize('version', [0, True, 2.5, '3', None, ['x\n'] * 1000])
def test_invalid_version_is_rejected(archive, assert_rejected, version):
    archive.index['version'] = version
    assert_rejected(archive.write(), 'damaged.*version')


@pytest.mark.parametrize(
    ('key', 'value'),
    [
        ('family', None),
        ('label', 1),
        ('image_size', float('nan')),
        ('image_size', '1'),
        ('tree', []),
        ('box', 'absent.npy'),
        ('box', None),
    ],
)
def test_invalid_value_error_names_key(archive, assert_rejected, key, value):
    archive.index['classes'][1][key] = value
    assert_rejected(archive.write(), f'damaged.*classes/1/{key}')


def test_missing_key_error_names_key(archive, assert_rejected):
    del archive.index['classes'][1]['evidence_threshold']
    assert_rejected(archive.write(), "damaged.*no key 'evidence_threshold'")


@pytest.mark.parametrize(
    'array', [np.array([{}]), np.array(['a']), np.full(4, np.inf), np.ones((2, 2), order='F')]
)
def test_unsupported_array_is_rejected(archive, assert_rejected, array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    archive.members[BOX] = buffer.getvalue()
    assert_rejected(archive.write(), r'damaged.*box\.npy')


def test_repeated_class_is_rejected(archive, assert_rejected_in_8_mib):
    archive.index['classes'] *= 200
    assert_rejected_in_8_mib(archive.write(), 'damaged.*already used')


def test_repeated_array_reference_is_rejected(archive, assert_rejected_in_8_mib):
    archive.index['classes'][0]['view_set']['views'] *= 500
    assert_rejected_in_8_mib(archive.write(), 'damaged.*already used')


@pytest.mark.parametrize('shape', [(2**27,), (2**40, 2**40), (-1,)])
def test_false_shape_in_array_header_is_rejected(archive, assert_rejected_in_8_mib, shape):
    buffer = io.BytesIO()
    header = {'descr': '<f8', 'fortran_order': False, 'shape': shape}
    np.lib.format.write_array_header_1_0(buffer, header)
    archive.members[BOX] = buffer.getvalue() + bytes(32)
    assert_rejected_in_8_mib(archive.write(), 'damaged.*does not match shape')


def test_excessive_compression_ratio_is_rejected(archive, assert_rejected_in_8_mib):
    archive.members = {f'{index}.npy': bytes(MIB) for index in range(40)}
    assert_rejected_in_8_mib(archive.write(zipfile.ZIP_DEFLATED), 'too large: its content')


def test_oversized_index_is_rejected(archive, assert_rejected_in_8_mib):
    archive.index['record']['padding'] = [[]] * MIB
    assert_rejected_in_8_mib(archive.write(zipfile.ZIP_DEFLATED), r'too large: model\.json')


@pytest.mark.parametrize('compression', [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_understated_member_size_is_rejected(tmp_path, assert_rejected_in_8_mib, compression):
    path = tmp_path / 'understated.hbm'
    with zipfile.ZipFile(path, 'w', compression) as file:
        file.writestr('model.json', bytes(20 * MIB))
    path.write_bytes(path.read_bytes().replace(struct.pack('<I', 20 * MIB), struct.pack('<I', 9)))
    assert_rejected_in_8_mib(path, 'damaged')


def test_highly_compressible_valid_model_loads(data_directory, tmp_path):
    model = hb_detector.load(data_directory / 'format_1_paper.hbm')
    (class_model,) = model.classes
    prototypes = np.zeros((400, class_model.appearance.prototypes.shape[1]), np.float16)
    sparse = replace(class_model, appearance=replace(class_model.appearance, prototypes=prototypes))
    replace(model, classes=(sparse,) * 30).save(tmp_path / 'sparse.hbm')
    assert len(hb_detector.load(tmp_path / 'sparse.hbm').classes) == 30


@pytest.mark.parametrize('name', ['format_1_paper', 'format_2', 'format_3'])
def test_corruption_with_valid_checksum_loads_or_gives_one_line(data_directory, open_archive, name):
    error_count = 0
    for seed in range(100):
        rng, archive = random.Random(seed), open_archive(data_directory / f'{name}.hbm')
        if seed % 2:
            with zipfile.ZipFile(data_directory / f'{name}.hbm') as file:
                archive.members['model.json'] = corrupt_text(file.read('model.json'), rng)
        else:
            member = rng.choice(sorted(archive.members))
            header, payload = archive.members[member][:128], archive.members[member][128:]
            archive.members[member] = (
                rng.choice([corrupt_bytes, corrupt_text])(header, rng) + payload
            )
        try:
            hb_detector.load(archive.write())
        except ModelError as error:
            assert len(str(error).splitlines()) == 1
            error_count += 1
    assert error_count > 50
