"""Whether a failure is its case's own: what fresh processes show of it."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attncheck.properties.selection import selection_of
from attncheck.properties.verdict.result import Result
from attncheck.reference.family import stored_case
from attncheck.suites.workers.runners import Worker

_SHOWN_BEFORE = 8  # calls that are listed where it is not known which matter


@dataclass
class Confirming:
    """It repeats a failure. `before` holds the cases that ran earlier in the same process."""

    worker: Worker
    check: Callable[..., Result]
    failure: Result
    before: Sequence[str]

    def fails(self, after: Sequence[str] = (), times: int = 1) -> bool:
        """Return whether it fails, in any way, in each of `times` fresh workers after `after`."""
        for _ in range(times):
            self.worker.retire()
            for text in after:
                self.check(stored_case(text))
            selection = selection_of(self.failure.trial)
            if not self.check(self.failure.case, selection=selection).failed:
                return False
        return True

    def labelled(self, repeats: str, before: Sequence[str] | None = None) -> Result:
        if before is None:
            before = () if repeats == "confirmed" else self.before[-_SHOWN_BEFORE:]
        return dataclasses.replace(self.failure, repeats=repeats, before=tuple(before))

    def explained(self, deadline: float) -> Result:
        """Label a failure that does not repeat alone, with the fewest calls that bring it back."""
        before, count = list(self.before), 1
        while before and not self.fails(before[-count:]):
            if count >= len(before) or time.monotonic() >= deadline:
                return self.labelled("flaky")
            count *= 8
        needed, parts = before[-count:], 2
        while len(needed) > 1 and time.monotonic() < deadline:
            size = -(-len(needed) // parts)
            rests = (needed[:n] + needed[n + size :] for n in range(0, len(needed), size))
            failing = (x for x in rests if time.monotonic() < deadline and self.fails(x))
            if fewer := next(failing, None):
                needed, parts = fewer, max(2, parts - 1)
            elif size == 1:
                break
            else:
                parts *= 2
        # A random failure can have got this far by chance.
        times = 1 if self.failure.kind == "hang" or len(needed) > _SHOWN_BEFORE else 4
        if needed and self.fails(needed, times) and not self.fails():
            return self.labelled("order", needed)
        return self.labelled("flaky")
