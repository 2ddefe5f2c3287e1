"""Convert between objects and the JSON index, as a schema specifies.

A specification is a `Struct`, `Families`, `ListOf`, `Nullable`, `Private`, `np.ndarray` or a JSON
type.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hb_detector.model.archive import Members, UnsupportedContentError, parse_array, serialize_array


class Struct:
    """A JSON object that stores a `python_type`. Each keyword is attribute=(key, specification)."""

    def __init__(self, python_type: type, /, **fields: tuple[str, Any]) -> None:
        self.python_type, self.fields = python_type, fields


@dataclass(frozen=True)
class Families:
    """A JSON object whose value at `key` selects one of `structs`."""

    key: str
    structs: dict[str, Struct]


@dataclass(frozen=True)
class ListOf:
    """A JSON list that stores a tuple."""

    item_spec: Any


@dataclass(frozen=True)
class Nullable:
    """A value, or null for None."""

    value_spec: Any


@dataclass(frozen=True)
class Omittable(Nullable):
    """A field whose key is absent for None, so that a reader without it opens the other files."""


@dataclass(frozen=True)
class Private:
    """Content of the training images. The index holds null, and a second file holds the value."""

    value_spec: Any
    default: Any = None  # without that file


@dataclass
class Storage:
    """What an index refers to: its arrays, and the second file's JSON data and arrays."""

    members: Members = field(default_factory=dict)
    private_values: dict[str, Any] = field(default_factory=dict)  # by path
    private_members: Members = field(default_factory=dict)


def encode_value(spec: Any, value: Any, path: str, storage: Storage) -> Any:
    """Return `value` as JSON data, and add its arrays to `storage` with names under `path`."""
    match spec:
        case Private(value_spec, default):
            if isinstance(value, np.ndarray) or value != default:
                private = Storage(storage.private_members)
                storage.private_values[path] = encode_value(value_spec, value, path, private)
            return None
        case Struct():
            return {
                key: encode_value(field_spec, getattr(value, attribute), f'{path}/{key}', storage)
                for attribute, (key, field_spec) in spec.fields.items()
                if not isinstance(field_spec, Omittable) or getattr(value, attribute) is not None
            }
        case Families(key, structs):
            family = {struct.python_type: name for name, struct in structs.items()}[type(value)]
            return {key: family, **encode_value(structs[family], value, path, storage)}
        case ListOf(item_spec):
            return [encode_value(item_spec, v, f'{path}/{i}', storage) for i, v in enumerate(value)]
        case Nullable(value_spec):
            return None if value is None else encode_value(value_spec, value, path, storage)
    if spec is np.ndarray:
        storage.members[name := f'{path}.npy'] = serialize_array(value)
        return name
    return value


def decode_value(spec: Any, value: Any, path: str, storage: Storage) -> Any:
    """Return the object that the JSON data `value` stores. `path` locates it in error messages.

    Each array is removed from `storage`, so a file cannot multiply its size by repeated references.
    """
    match spec:
        case Private(value_spec, default):
            if value is None:  # before version 4, the index itself holds the value
                value, storage = storage.private_values.get(path), Storage(storage.private_members)
            return default if value is None else decode_value(value_spec, value, path, storage)
        case Struct():
            return _decode_struct(spec, _check_type(value, dict, path), path, storage)
        case Families(key, structs):
            fields = dict(_check_type(value, dict, path))
            family = _check_type(fields.pop(key, None), str, f'{path}/{key}')
            if family not in structs:
                raise UnsupportedContentError(f'a class of the {key} {family!r}')
            return _decode_struct(structs[family], fields, path, storage)
        case ListOf(item_spec):
            items = enumerate(_check_type(value, list, path))
            return tuple(decode_value(item_spec, v, f'{path}/{i}', storage) for i, v in items)
        case Nullable(value_spec):
            return None if value is None else decode_value(value_spec, value, path, storage)
    if spec is np.ndarray:
        if _check_type(value, str, path) not in storage.members:
            raise ValueError(f'{path} references {value!r}, which is missing or already used')
        return parse_array(value, storage.members.pop(value))
    if spec is float:
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f'{path} is not a finite number')
        return value
    return _check_type(value, spec, path)


def _decode_struct(struct: Struct, value: dict[str, Any], path: str, storage: Storage) -> Any:
    keys = {key for key, _ in struct.fields.values()}
    if unknown_keys := value.keys() - keys:
        raise UnsupportedContentError(f'the key {min(unknown_keys)!r} in {path}')
    value = {
        key: None for key, spec in struct.fields.values() if isinstance(spec, Omittable)
    } | value
    if missing_keys := keys - value.keys():
        raise ValueError(f'{path} has no key {min(missing_keys)!r}')
    attributes = {
        attribute: decode_value(field_spec, value[key], f'{path}/{key}', storage)
        for attribute, (key, field_spec) in struct.fields.items()
    }
    return struct.python_type(**attributes)


def _check_type(value: Any, expected_type: type, path: str) -> Any:
    if not isinstance(value, expected_type):
        raise ValueError(
            f'{path} has type {type(value).__name__}; expected {expected_type.__name__}'
        )
    return value
