"""Steering toward the limit: around a case that nearly failed, try its neighbours."""

import random
from collections.abc import Callable, Iterator

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.suites.suite import Suite

_MOST_IDLE, _MOST = 4, 12  # probes without a gain, and probes in all


def climb(
    kernel: Kernel, suite: Suite, start: Result, check: Callable[[BaseCase], Result]
) -> Iterator[Result]:
    """Yield each probe's result. Move to any neighbour that comes closer, and end at a failure."""
    generator, best, idle, tried = random.Random(str(start.case)), start, 0, {start.case}
    for _ in range(_MOST):
        steps = CHECKS[kernel.op].probe_steps(best.case, generator)
        options = (kernel.changed(best.case, each) for each in steps)
        case = next((x for x in options if x and x not in tried and suite.admits(x)), None)
        if case is None or idle == _MOST_IDLE:
            return
        tried.add(case)
        yield (result := check(case))
        if result.kind:
            return
        gained = result.status == "pass" and result.load > best.load
        best, idle = (result, 0) if gained else (best, idle + 1)
