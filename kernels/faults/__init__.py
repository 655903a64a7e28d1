"""Kernels with one planted fault each, after the ways in which real kernels fail.

Each is `attncheck.kernels.faults:NAME`. Their stray reads and writes stay inside the storage of the
tensor that they stray from, so none can corrupt the process.
"""

from attncheck.kernels.faults import (  # noqa: F401 - importing a module lists its faults
    dropout,
    empty,
    extremes,
    formats,
    integers,
    lse,
    masks,
    operators,
    padded,
    races,
    roundings,
    serving,
    stale,
    strides,
    tiles,
    unused,
)
from attncheck.kernels.faults.catalogue import PLANTED, Planted

__all__ = ["PLANTED", "Planted"]

# As real attributes, the names are among those that `--kernel` suggests after a typo.
globals().update({name: each.kernel for name, each in PLANTED.items()})
