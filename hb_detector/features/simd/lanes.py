"""The vector widths that both SIMD backends use."""

from typing import Any

LANES = 16
SHORT_LANES = 32  # for int8 and int16


def get_lane_count(dtype: Any) -> int:
    """Return the width of a vector of a numba scalar type."""
    return SHORT_LANES if dtype.name in ('int8', 'int16') else LANES
