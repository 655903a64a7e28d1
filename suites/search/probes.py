"""Steering toward the limit: around a case that nearly failed, try its neighbours."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from attncheck.kernels.contract import Kernel
from attncheck.properties.triage.shrink import changed
from attncheck.properties.verdict.result import Result
from attncheck.reference.case import Case
from attncheck.reference.fields import EXTREME_VALUES, MODEL_VALUES
from attncheck.suites.suite import Suite

# The share of a limit that draws probes. A sound kernel seldom uses more.
NEAR = 0.6
_MOST_IDLE, _MOST = 4, 12  # probes without a gain, and probes in all


def climb(
    kernel: Kernel, suite: Suite, start: Result, check: Callable[[Case], Result]
) -> Iterator[Result]:
    """Each probe's result. It moves to any neighbour that comes closer, and ends at a failure."""
    generator, best, idle, tried = random.Random(str(start.case)), start, 0, {start.case}
    for _ in range(_MOST):
        options = (changed(kernel, best.case, each) for each in _steps(best.case, generator))
        case = next((x for x in options if x and x not in tried and suite.admits(x)), None)
        if case is None or idle == _MOST_IDLE:
            return
        tried.add(case)
        yield (result := check(case))
        if result.kind:
            return
        gained = result.status == "pass" and result.load > best.load
        best, idle = (result, 0) if gained else (best, idle + 1)


def _steps(case: Case, generator: random.Random) -> list[dict[str, Any]]:
    """Errors grow with the length of a sum, and differ with the values."""
    queries, keys = (tuple(2 * n for n in each) for each in (case.lengths_q, case.lengths_k))
    steps: list[dict[str, Any]] = [
        {"seq_q": queries},
        {"seq_k": keys},
        {"seq_q": queries, "seq_k": keys},
        {"heads_q": 2 * case.heads_q},
        {"values": generator.choice((*MODEL_VALUES, *EXTREME_VALUES))},
        {"seed": generator.randrange(1000)},
    ]
    generator.shuffle(steps)
    return steps
