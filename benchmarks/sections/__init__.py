"""The measurements. Each `measure_*` function takes `Options` and returns rows of figures."""
