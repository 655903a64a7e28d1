"""Telling a kernel that is slow from one that is stuck, by how its time grows with the case."""

import itertools
import math
from collections.abc import Callable, Sequence

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase

Timer = Callable[[BaseCase], float | None]

_LEAST_GROWTH, _MOST_GROWTH = 1.3, 8.0  # of the time, when one axis doubles


def as_slow(kernel: Kernel, hang: Result, seconds: Timer, timeout: float) -> Result:
    """Return the case as untested if its smaller forms show that it needs the time, else `hang`."""
    for axis, smaller in CHECKS[kernel.op].halvings(kernel, hang.variant or hang.case).items():
        if (needed := _extrapolated(smaller[::-1], seconds, timeout)) is None:
            return hang
        if needed >= timeout / 2:
            why = f"the kernel is too slow for it: its time grows with {axis}, past the timeout"
            return Result(
                kernel=hang.kernel, case=hang.case, status="declined", message=why, ran_out="time"
            )
    return hang


def _extrapolated(cases: Sequence[BaseCase], seconds: Timer, timeout: float) -> float | None:
    """Return the time for twice the last case, 0 if that does not follow, or None if one hung."""
    times: list[float] = []
    for case in cases:
        if (took := seconds(case)) is None:
            return None
        # A first call of a shape may compile, and a busy machine may delay any.
        times.append(min(took, seconds(case) or took))
        if times[-1] > timeout / 8 and len(times) >= 3:
            break
    growth = [after / max(before, 1e-6) for before, after in itertools.pairwise(times[-3:])]
    rate = math.sqrt(math.prod(growth))
    if len(growth) < 2 or max(growth) > _MOST_GROWTH or min(growth) < 1 or rate < _LEAST_GROWTH:
        return 0.0
    return float(times[-1] * max(rate, 2) ** (len(cases) - len(times) + 1))
