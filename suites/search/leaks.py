"""After a case runs out of memory: was it too large, or had earlier calls kept the memory?"""

import gc
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import Unavailable
from attncheck.reference.wording import count
from attncheck.suites.workers.runners import InProcess, Worker

RAN_OUT = "it ran out of memory after earlier cases"
_LONGEST_SEARCH = 30.0
_CALLS_IN_A_CASE = 8  # about the most that a case's trials make
_LEAST_LEAK = 1024  # bytes a check


def in_a_fresh_worker(
    worker: Worker, check: Callable[[], Result], first: Result, *, seeks_a_leak: bool
) -> Result:
    """Return the case's result in a fresh process, or a failure if the kernel is shown to leak."""
    if (earlier := len(worker.history) - 1) < 1:
        return first
    worker.retire()
    if (result := check()).status == "oom":
        return result
    if seeks_a_leak and not result.failed and (evidence := _leak(worker, check, earlier)):
        worker.retire()
        after = f"It ran out of memory after {count(earlier, 'other case')}, and not when alone."
        case, message = result.case, f"{after}\n{evidence}"
        return Result(kernel=result.kernel, case=case, status="fail", kind="leak", message=message)
    return replace(result, retried=RAN_OUT)


def _leak(worker: Worker, check: Callable[[], Result], earlier: int) -> str | None:
    """Repeat the case, and return how that showed a leak. A cache does not grow on repeats."""
    deadline, held, done = time.monotonic() + _LONGEST_SEARCH, [worker.held_bytes()], 1
    for checks in (2**n for n in itertools.count(1)):
        for _ in range(checks):
            if time.monotonic() > deadline:
                return None
            if check().status == "oom":
                # Another process may have taken the memory, and then a fresh one has none either.
                is_lasting = check().status == "oom"
                worker.retire()
                if is_lasting and check().status != "oom":
                    return f"A process that only repeats this case runs out after {done:,} times."
                return None
            done += 1
        held.append(worker.held_bytes())
        growth = [after - before for before, after in itertools.pairwise(held[-4:])]
        # Each round has twice the checks of the one before, so a leak doubles with it.
        is_doubling = all(1.5 * x < y < 3 * x for x, y in itertools.pairwise(growth))
        if len(growth) == 3 and is_doubling and growth[-1] > _LEAST_LEAK * checks:
            return f"Each repeat of this case keeps another {growth[-1] / checks / 1024:,.0f} KiB."
        if done > max(16, _CALLS_IN_A_CASE * earlier):
            break
    return None


def require_room(runner: InProcess, passed: BaseCase) -> None:
    """Raise `Unavailable` if a case that has passed no longer fits. No fresh process can be had."""
    gc.collect()
    if runner.check(passed).status == "oom":
        raise Unavailable(
            "a case that passed before now runs out of memory, so the kernel probably has a leak; "
            "run it in a worker to be sure"
        )
