# mypy: allow-untyped-decorators
"""The operations of `llvm.py` on small arrays, in plain numba. Each allocates, so it is slow."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numba import njit, types
from numba.extending import overload, register_jitable

from hb_detector.core.boxes import Array
from hb_detector.features.simd.lanes import LANES, SHORT_LANES


class Vector(NamedTuple):
    """Wraps the lanes, so that arithmetic keeps their type and `min` works lane by lane."""

    lanes: Array


def make_load(count: int | None, step: int = 1) -> Any:
    @register_jitable
    def load(array: Array, index: int) -> Vector:
        lanes = np.empty(count or (SHORT_LANES if array.itemsize <= 2 else LANES), array.dtype)
        for lane in range(len(lanes)):
            lanes[lane] = array.flat[np.intp(index) + step * lane]
        return Vector(lanes)

    return load


def make_shuffle(order: Iterable[int]) -> Any:
    indices = np.array(list(order))
    return njit(lambda first, second: Vector(np.concatenate((first[0], second[0]))[indices]))


def splat(value: Any) -> None:
    raise TypeError('splat can only be called from a kernel')


@overload(splat, strict=False)
def _select_splat(value: Any) -> Any:
    count, dtype = (SHORT_LANES, np.int16) if value == types.int16 else (LANES, np.float32)
    return lambda value: Vector(np.full(count, value, dtype))


@register_jitable
def store(array: Array, index: int, vector: Vector) -> None:
    for lane, value in enumerate(vector.lanes):
        array.flat[np.intp(index) + lane] = value


@register_jitable
def gather(array: Array, indices: Vector) -> Vector:
    words = np.zeros(LANES, np.int32)
    for lane, index in enumerate(indices.lanes):
        for i in range(4 // array.itemsize):
            words[lane] |= np.int64(array.flat[index + i]) << 8 * array.itemsize * i
    return Vector(words)


@register_jitable
def find_first_at_least(vector: Vector, threshold: int) -> int:
    for lane, value in enumerate(vector.lanes):
        if value >= threshold:
            return lane
    return len(vector.lanes)


load_broadcast = make_load(None, step=0)
convert = njit(lambda vector, dtype: Vector(vector.lanes.astype(dtype)))
rint = njit(lambda vector: Vector(np.rint(vector.lanes)))
absolute = njit(lambda vector: Vector(np.abs(vector.lanes)))
sqrt = njit(lambda vector: Vector(np.sqrt(vector.lanes)))
reduce_sum = njit(lambda vector: np.float32(vector.lanes.sum()))
reduce_max = njit(lambda vector: vector.lanes.max())


def _overload_binary(function: Any) -> None:
    @overload(function, strict=False, jit_options={'error_model': 'numpy'})
    def select_implementation(a: Any, b: Any) -> Any:
        if getattr(a, 'instance_class', None) is not Vector:
            return None
        dtype = a[0].dtype
        if function is operator.rshift:  # a logical shift
            dtype = types.Integer.from_bitwidth(dtype.bitwidth, signed=False)
        get_lane = njit((lambda b, i: b.lanes[i]) if a == b else (lambda b, i: b))

        def apply_function(a: Vector, b: Any) -> Vector:
            lanes = np.empty_like(a.lanes)
            for i in range(len(lanes)):
                lanes[i] = function(dtype(a.lanes[i]), dtype(get_lane(b, i)))
            return Vector(lanes)

        return apply_function


for _name in ('add', 'iadd', 'sub', 'mul', 'truediv', 'and_', 'rshift'):
    _overload_binary(getattr(operator, _name))
_overload_binary(min)
_overload_binary(max)
