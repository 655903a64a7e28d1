"""The search: a suite's cases on each kernel in turn, with failures shrunk along the way."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from attncheck.kernels.contract import Kernel
from attncheck.kernels.registry import require_device
from attncheck.properties.agreement import check_case
from attncheck.properties.causes import Cause, Causes
from attncheck.properties.result import TESTED, Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case
from attncheck.reference.errors import Unavailable
from attncheck.reference.features import features_of
from attncheck.suites import devices
from attncheck.suites.run_folder import RunFolder
from attncheck.suites.stream import drawn_cases
from attncheck.suites.suite import Suite

_POISONED = "an earlier case left the GPU unusable in this process"


@dataclass
class Tally:
    """What the search has found out about one kernel so far."""

    kernel: Kernel
    fixed: Sequence[Case] = ()  # the cases to run before any are drawn
    counts: Counter[str] = field(default_factory=Counter)  # by status
    causes: list[Cause] = field(default_factory=list)
    tensors: Counter[str] = field(default_factory=Counter)  # informative checks of each
    reasons: Counter[str] = field(default_factory=Counter)  # why cases were not run
    features: set[str] = field(default_factory=set)  # of the cases that were tested
    unchecked: Counter[tuple[str, str]] = field(default_factory=Counter)  # by result and reason
    known: dict[str, list[Case]] = field(default_factory=dict)  # by the name of their entry
    sound: int = 0  # cases that passed, or were within a known gap
    load: float = 0.0  # the largest share of a limit that a passing case used
    note: str | None = None  # why the search did not start, or stopped early
    cut_short: bool = False  # it did not do all that was asked
    shrinking: bool = False
    done: bool = False

    @property
    def tested(self) -> int:
        return sum(self.counts[status] for status in TESTED)

    @property
    def counts_as_tested(self) -> bool:
        """When memory ran out on most cases, those that are left are the trivial ones."""
        return self.tested > self.counts["oom"] and bool(self.sound or self.counts["fail"])

    def add(self, result: Result) -> None:
        self.counts[result.status] += 1
        measured = result.measurements
        self.tensors.update(name for name, each in measured.items() if each.informative)
        for name in result.known:
            self.known.setdefault(name, []).append(result.case)
        self.sound += result.status == "pass" or bool(result.known and result.kind == "imprecise")
        if result.status in TESTED:
            self.features |= features_of(result.case)
            self.unchecked.update(result.unchecked.items())
        if result.status == "pass":
            self.load = max(self.load, *(each.load for each in measured.values()))
        elif result.status in ("declined", "oom"):
            self.reasons[result.message] += 1


class _Poisoned(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


@dataclass(frozen=True)
class Search:
    suite: Suite
    device: torch.device
    seed: int
    is_timed: bool  # the time was asked for, so it bounds the fixed cases too
    folder: RunFolder | None
    on_progress: Callable[[Tally], None]
    mark_known: Callable[[Kernel, Result], Result]

    def run(self, tallies: Sequence[Tally]) -> None:
        """Fill the tallies. Each kernel gets an equal share of the time that is left."""
        end = time.monotonic() + self.suite.time
        for number, tally in enumerate(tallies):
            left = (end - time.monotonic()) / (len(tallies) - number)
            share = max(left, self.suite.time / len(tallies))
            try:
                require_device(tally.kernel, self.device)
                if devices.is_poisoned(self.device):
                    raise Unavailable(_POISONED)
                with devices.current(self.device):
                    self._search(tally, share)
            except Unavailable as error:
                tally.note = str(error)
            tally.done = True
            self.on_progress(tally)

    def _search(self, tally: Tally, seconds: float) -> None:
        kernel, suite = tally.kernel, self.suite
        known_fits: dict[Arithmetic, None] = {}

        def check(case: Case, suspects: Sequence[Arithmetic]) -> Result:
            result = check_case(kernel, case, self.device, suspects or list(known_fits))
            if result.kind == "error" and devices.is_poisoned(self.device):
                raise _Poisoned(result)
            result = self.mark_known(kernel, result)
            if result.known:
                known_fits.update(dict.fromkeys(result.fits))
            return result

        causes = Causes(kernel, check)
        tally.causes = causes.found
        deadline = time.monotonic() + seconds
        drawn = itertools.islice(drawn_cases(suite, kernel, self.seed), suite.cases)
        self.on_progress(tally)
        try:
            for number, case in enumerate(itertools.chain(tally.fixed, drawn)):
                # The first case always runs, however long it compiles.
                if number and time.monotonic() >= deadline:
                    if number >= len(tally.fixed):
                        break
                    if self.is_timed:
                        left = len(tally.fixed) - number
                        tally.note = f"time ran out with {left:,} of its fixed cases left"
                        tally.cut_short = True
                        break
                result = check(case, causes.suspects)
                tally.add(result)
                self._store(result)
                if result.failed:
                    self._triage(tally, causes, result)
                self.on_progress(tally)
        except _Poisoned as stop:
            tally.add(stop.result)
            tally.causes.append(Cause(stop.result, minimal=False))
            tally.note = "the last failure left the GPU unusable in this process"
            tally.cut_short = True
            self._store(stop.result)

    def _triage(self, tally: Tally, causes: Causes, failure: Result) -> None:
        tally.shrinking = True
        self.on_progress(tally)
        # A failure found at the last moment still gets its time to shrink.
        shrunk = causes.add(failure, time.monotonic() + self.suite.shrink_time)
        if shrunk and shrunk is not failure and self.folder:
            self.folder.append(shrunk, shrunk=True)
        tally.shrinking = False

    def _store(self, result: Result) -> None:
        if self.folder:
            self.folder.append(result)
