"""A trial may run another case. If that one fails by itself, the trial is not to blame."""

from collections.abc import Callable
from dataclasses import replace

from attncheck.properties.selection import selection_of
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.reference.case import Case
from attncheck.suites.workers.runners import Runner, Worker


def alone(runner: Runner, failure: Result, check: Callable[..., Result]) -> Result | None:
    """Return the failure of the trial's other case, if that fails with nothing before it."""
    variant = failure.variant
    if variant is None or failure.broken in ("mask", "lse-gradient"):
        return None

    def failing(case: BaseCase | None) -> Result | None:
        result = case and check(case, selection_of("freed", failure.fits))
        return result if result and result.failed else None

    if isinstance(runner, Worker):
        runner.retire()
    elif failure.broken == "stale" and isinstance(variant, Case):
        # This process may hold what went stale for those shapes, so take new ones.
        changed = runner.kernel.changed
        longer = {"seq_q": variant.max_q + 67, "seq_k": variant.max_k + 67}
        heads = {"heads_q": variant.heads_q * 3, "heads_kv": variant.heads_kv * 3}
        batch = {
            "batch": variant.batch * 2,
            "seq_q": variant.lengths_q * 2,
            "seq_k": variant.lengths_k * 2,
        }
        if result := failing(changed(variant, longer)):
            return result
        return failing(changed(variant, heads)) and failing(changed(variant, batch))
    return failing(variant)


def without_blame(failure: Result, alone: Result) -> Result:
    """Return the trial's failure as that of the case which fails alone."""
    message = f"{alone.message}\nThat was in another case, which fails by itself: {alone.case}"
    return replace(failure, alone=True, variant=alone.case, message=message)
