"""SIMD vectors for kernels, and a matrix product that uses them.

numba does not keep vectors in registers across loop iterations; this type does. Array indices are
flat offsets into a C-contiguous array, and are not checked. `llvm.py` documents each operation.
"""

import logging
from typing import Any

import numpy as np
from numba.extending import register_jitable

from hb_detector.core.boxes import Array
from hb_detector.features.jit import INNER_OPTIONS, inner_kernel, kernel
from hb_detector.features.simd import lanes

try:
    from hb_detector.features.simd import llvm as backend
except (ImportError, AttributeError) as error:
    from hb_detector.features.simd import plain as backend  # type: ignore[no-redef]

    INNER_OPTIONS.clear()  # its vectors are allocated
    logging.getLogger(__name__).warning('SIMD is off (%s). Reinstall numba and llvmlite.', error)

LANES, SHORT_LANES = lanes.LANES, lanes.SHORT_LANES
load, load_four, store = backend.make_load(None), backend.make_load(4), backend.store
splat, load_broadcast, gather = backend.splat, backend.load_broadcast, backend.gather
convert, rint, absolute, sqrt = backend.convert, backend.rint, backend.absolute, backend.sqrt
make_shuffle, find_first_at_least = backend.make_shuffle, backend.find_first_at_least
reduce_sum, reduce_max = backend.reduce_sum, backend.reduce_max

_BLOCK = 8  # output rows that `matmul_into` accumulates in registers


@register_jitable
def allocate_aligned(count: int, dtype: Any) -> Array:
    """Return an uninitialised array that is aligned to a 64-byte cache line."""
    buffer = np.empty(count + 64, dtype)
    start = -np.intp(buffer.ctypes.data) % 64 // buffer.itemsize
    return buffer[start : start + count]


def matmul(rows: Array, matrix: Array) -> Array:
    """Return `rows @ matrix` for float32 (..., k) and (k, m), where m is a multiple of LANES."""
    return _multiply_matrices(rows.reshape(-1), matrix).reshape(*rows.shape[:-1], matrix.shape[1])


def pad_columns(matrix: Array) -> Array:
    """Return `matrix` as float32, with zero columns up to a multiple of LANES."""
    padded = np.zeros((len(matrix), -(-matrix.shape[1] // LANES) * LANES), np.float32)
    padded[:, : matrix.shape[1]] = matrix
    return padded


@kernel
def _multiply_matrices(rows: Array, matrix: Array) -> Array:
    depth, width = matrix.shape
    out = allocate_aligned(len(rows) // depth * width, np.float32).reshape(-1, width)
    matmul_into(rows, matrix, out)
    return out


@inner_kernel
def matmul_into(rows: Array, matrix: Array, out: Array) -> None:
    """Multiply the first n * k elements of `rows` by (k, m) `matrix` into (n, m) `out`."""
    (depth, width), last = matrix.shape, len(out) - 1
    for n in range(0, len(out), _BLOCK):
        n1, n2, n3, n4 = min(n + 1, last), min(n + 2, last), min(n + 3, last), min(n + 4, last)
        n5, n6, n7 = min(n + 5, last), min(n + 6, last), min(n + 7, last)
        for column in range(0, width, LANES):
            a0 = a1 = a2 = a3 = a4 = a5 = a6 = a7 = splat(0)
            for k in range(depth):
                weight = load(matrix, k * width + column)
                a0 += load_broadcast(rows, n * depth + k) * weight
                a1 += load_broadcast(rows, n1 * depth + k) * weight
                a2 += load_broadcast(rows, n2 * depth + k) * weight
                a3 += load_broadcast(rows, n3 * depth + k) * weight
                a4 += load_broadcast(rows, n4 * depth + k) * weight
                a5 += load_broadcast(rows, n5 * depth + k) * weight
                a6 += load_broadcast(rows, n6 * depth + k) * weight
                a7 += load_broadcast(rows, n7 * depth + k) * weight
            for row, value in enumerate((a0, a1, a2, a3, a4, a5, a6, a7)):
                store(out, min(n + row, last) * width + column, value)
