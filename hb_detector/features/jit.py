"""Decorators that compile numba kernels with common options and a disk cache."""

import functools
import inspect
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar('Function', bound=Callable[..., Any])

INNER_OPTIONS = {'_nrt': False}
_FAST_MATH_FLAGS = {'contract', 'reassoc', 'arcp', 'nsz'}  # infinity and NaN keep their semantics
_njit = functools.partial(numba.njit, nogil=True, error_model='numpy', fastmath=_FAST_MATH_FLAGS)


def kernel(function: Function, **options: Any) -> Function:
    """Compile on first use, and cache the result if a cache directory is writable."""
    # numba names cache files by __qualname__, and does not detect changes in callees.
    function.__qualname__ += f'_{_compute_checksum(function.__module__):08x}'
    try:
        dispatcher = _njit(function, cache=True, no_cfunc_wrapper=True, **options)
    except RuntimeError:  # no writable cache directory
        return cast(Function, _njit(function, no_cfunc_wrapper=True, **options))
    dispatcher.compile = functools.partial(_compile_with_recovery, dispatcher, dispatcher.compile)
    return cast(Function, dispatcher)


def inner_kernel(function: Function) -> Function:
    """Compile a kernel that allocates no arrays, without reference counting.

    numba has no public equivalent of `_nrt`, and the two-fan search is much slower without it.
    """
    return kernel(function, **INNER_OPTIONS)


def inline_kernel(function: Function) -> Function:
    """Inline a small function into each kernel that calls it."""
    return cast(Function, _njit(function, inline='always'))


def can_cache() -> bool:
    """Return whether a kernel cache directory is writable."""
    try:
        numba.njit(can_cache, cache=True)
    except RuntimeError:
        return False
    return True


def _compile_with_recovery(
    dispatcher: Any, compile_signature: Callable[[Any], Any], signature: Any
) -> Any:
    """Compile or load one signature, despite a corrupt cache file or a full disk."""
    miss_count = dispatcher.stats.cache_misses[signature]
    overload_count = len(dispatcher.signatures)
    try:
        return compile_signature(signature)
    except Exception:
        if dispatcher.stats.cache_misses[signature] == miss_count:  # loading failed
            for path in Path(dispatcher.stats.cache_path).glob(f'*.{dispatcher.__qualname__}-*'):
                path.unlink(missing_ok=True)
            with suppress(OSError):  # saving may fail too
                return compile_signature(signature)
        elif len(dispatcher.signatures) == overload_count:  # compiling failed, not saving
            raise
    return compile_signature(signature)  # returns the overload that is now in memory


@functools.cache
def _compute_checksum(module_name: str) -> int:
    """Return a CRC of a module's source and of the hb_detector modules that it imports from."""
    module = sys.modules[module_name]
    origins = {
        value.__name__ if inspect.ismodule(value) else str(getattr(value, '__module__', ''))
        for value in vars(module).values()
    }
    dependencies = sorted(n for n in origins - {module_name} if n.startswith('hb_detector.'))
    checksums = list(map(_compute_checksum, dependencies))
    return zlib.crc32(Path(str(module.__file__)).read_bytes() + repr(checksums).encode())
