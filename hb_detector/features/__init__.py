"""Image features: numba kernels over plain arrays."""
