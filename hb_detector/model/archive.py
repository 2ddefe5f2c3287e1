"""The container of every format version: a zip of a JSON index, .npy arrays and a checksum."""

import hashlib
import io
import json
import math
import zipfile
from typing import Any, BinaryIO

import numpy as np

from hb_detector.core.boxes import Array

Members = dict[str, bytes]  # uncompressed contents by member name

FORMAT_NAME = 'hb_detector model'
INDEX_NAME = 'model.json'
CHECKSUM_NAME = 'sha256'

_MIB = 2**20
_MAX_UNCOMPRESSED_BYTES = 1024 * _MIB
_MAX_COMPRESSION_RATIO = 100  # typical models have 2 to 3
_MAX_NPY_HEADER_BYTES = 256  # numpy writes 118


class UnsupportedContentError(Exception):
    """The file has a version, family or key that only a newer release defines."""


class SizeLimitError(Exception):
    """The file's uncompressed size exceeds a limit."""


def pack_archive(version: int, index: dict[str, Any], members: Members) -> bytes:
    """Return the file's bytes. The same arguments always give the same bytes."""
    index = {'format': FORMAT_NAME, 'version': version, **index}
    members = {**members, INDEX_NAME: json.dumps(index, indent=1, default=np.generic.item).encode()}
    members[CHECKSUM_NAME] = compute_checksum(members)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, 'w') as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def read_archive(file: BinaryIO, max_version: int) -> tuple[int, dict[str, Any], Members]:
    """Return the version, the index without `format` and `version`, and the array members."""
    file_size = file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        # Parsed JSON takes up to 30 times its size, so the index has its own limit.
        index_entry = archive.getinfo(INDEX_NAME)
        _check_size(INDEX_NAME, index_entry.file_size, _MIB + file_size)
        index = json.loads(_read_member(archive, index_entry))
        if index['format'] != FORMAT_NAME:
            raise ValueError(f'format is {index["format"]!r}; expected {FORMAT_NAME!r}')
        version = index['version']
        if type(version) is not int or version < 1:
            raise ValueError(f'version is {version!r}; expected a positive integer')
        if version > max_version:  # before the checksum, which a newer version may redefine
            raise UnsupportedContentError(f'format version {version}')
        entries = archive.infolist()
        total_size = sum(entry.file_size for entry in entries)
        _check_size('its content', total_size, 16 * _MIB + _MAX_COMPRESSION_RATIO * file_size)
        members = {entry.filename: _read_member(archive, entry) for entry in entries}
    if members.pop(CHECKSUM_NAME) != compute_checksum(members):
        raise ValueError('its content does not match its checksum')
    del index['format'], index['version'], members[INDEX_NAME]
    return version, index, members


def compute_checksum(members: Members) -> bytes:
    """Return the hex SHA-256 of the members' contents, concatenated in name order."""
    digest = hashlib.sha256()
    for name in sorted(members):
        digest.update(members[name])
    return digest.hexdigest().encode()


def serialize_array(array: Array) -> bytes:
    """Return the array in .npy format."""
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


def parse_array(name: str, data: bytes) -> Array:
    """Return the finite, numeric array in the .npy member `name`.

    Unlike `np.load`, this allocates nothing until the header agrees with the length of `data`.
    """
    buffer = io.BytesIO(data)
    if np.lib.format.read_magic(buffer) != (1, 0):
        raise ValueError(f'{name} is not in .npy format 1.0')
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(buffer, _MAX_NPY_HEADER_BYTES)
    if fortran_order or dtype.kind not in 'fiu':
        raise ValueError(f'{name} is not a numeric array in C order')
    if math.prod(shape) * dtype.itemsize != len(data) - buffer.tell():
        raise ValueError(f'{name} has {len(data)} bytes, which does not match shape {shape}')
    array = np.frombuffer(data, dtype, offset=buffer.tell()).reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError(f'{name} contains NaN or infinity')
    return array.copy()  # numba compiles separate kernels for read-only arrays


def _check_size(description: str, size: int, max_size: int) -> None:
    limit = min(max_size, _MAX_UNCOMPRESSED_BYTES)
    if size > limit:
        raise SizeLimitError(
            f'{description} decompresses to {size:,} bytes; the limit is {limit:,}'
        )


def _read_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """Decompress at most the declared size, which zipfile ensures only for a sized deflate read."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f'{entry.filename} has compression method {entry.compress_type}')
    with archive.open(entry) as member:
        return member.read(entry.file_size)
