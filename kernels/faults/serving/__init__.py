"""Faults in serving features. Each module changes the sound kernels of its namesake."""

from attncheck.kernels.faults.serving import (  # noqa: F401 - importing a module lists its faults
    append,
    functions,
    invariance,
    masks,
    quantised,
    ranks,
    rejection,
    results,
)
