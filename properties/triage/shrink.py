"""Shrinking a failing case, within a time limit.

Hypothesis shrinks the choices behind a case that it drew, and cannot be given a deadline. This
works on the case itself, so it also serves a suite's fixed cases, and can stop at any point.
"""

import time
from collections.abc import Callable

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.reference.choices import Choices


def shrink(
    kernel: Kernel, failure: Result, reproduce: Callable[[BaseCase], Result | None], deadline: float
) -> tuple[Result, bool]:
    """Return the simplest failure found, and whether nothing simpler was left to try.

    `reproduce` gives a case's result if it fails in the same way. The deadline is a time on
    `time.monotonic`.
    """
    tried = {failure.case}
    # What needs no other compilation comes first, since one can take all the time.
    for within in (kernel.configuration(failure.case), Choices(schema=failure.case.schema)):
        progressed = True
        while progressed:
            progressed = False
            for step in CHECKS[kernel.op].shrink_steps:
                proposals = step(kernel, failure.case)
                while (changes := next(proposals, None)) is not None:
                    candidate = kernel.changed(failure.case, changes)
                    if candidate is None or candidate in tried or within.refusal(candidate):
                        continue
                    if time.monotonic() >= deadline:
                        return failure, False
                    tried.add(candidate)
                    if simpler := reproduce(candidate):
                        failure, progressed = simpler, True
                        proposals = step(kernel, failure.case)
    return failure, True
