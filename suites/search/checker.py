"""Doing one unit of work: the case, and then confirming and shrinking it, or probing near it."""

import dataclasses
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from attncheck.properties.selection import VALUES_ONLY, TrialSelection, selection_of
from attncheck.properties.triage.causes import Cause, Causes, likely_arithmetics, symptom
from attncheck.properties.verdict.measurement import NEAR
from attncheck.properties.verdict.result import FATAL, UNREPEATED, Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import BaseCase
from attncheck.suites.search import leaks, probes, variants
from attncheck.suites.search.confirming import Confirming
from attncheck.suites.search.explaining import explained
from attncheck.suites.search.tally import Tally
from attncheck.suites.suite import Suite
from attncheck.suites.units import Unit
from attncheck.suites.workers.runners import InProcess, Runner, Worker

_MOST_BLIND_REPLACEMENTS = 3


class Store(Protocol):
    def __call__(self, result: Result, *, shrunk: bool = False, unconfirmed: bool = False) -> None:
        """Store a result. An unconfirmed failure is stored again once that has been settled."""


class Poisoned(Exception):
    """In this process, where no worker can be replaced, a case left the GPU unusable."""

    def __init__(self, result: Result) -> None:
        self.result = result


@dataclass
class Checker:
    """It does one kernel's units. Threads may share it, each with a runner of its own."""

    tally: Tally
    suite: Suite
    mark_known: Callable[[Result], Result]
    on_progress: Callable[[], None] = lambda: None
    expects_trouble: Callable[[Result], bool] = lambda result: False
    _known_fits: tuple[Arithmetic, ...] = ()
    _canary: BaseCase | None = None  # the smallest case that has passed
    _blind_replacements: int = 0
    _leak_searches: int = 3  # that are left
    _triage: threading.Lock = field(default_factory=threading.Lock)

    def do(self, runner: Runner, unit: Unit, store: Store) -> Cause | None:
        """Store the unit's results as they come, and return the cause if one failed."""
        try:
            check = partial(self._check, runner, unit.case, self._selection_for(unit))
            if (result := check()).status == "oom":
                result = self._after_running_out(runner, check, result)
            if result.failed and result.kind == "leak":
                store(result)
                self.tally.causes.append(cause := Cause(result, minimal=False))
                return cause
            if result.failed:
                return self._settle(runner, result, store)
            store(result)
            if self._is_worth_probing(unit, result):
                return self._probe(runner, result, store)
            return None
        except Poisoned as stop:
            store(stop.result)
            self.tally.causes.append(Cause(stop.result, minimal=False))
            raise

    def _after_running_out(
        self, runner: Runner, check: Callable[[], Result], result: Result
    ) -> Result:
        if isinstance(runner, InProcess):
            if self._canary:
                leaks.require_room(runner, self._canary)
            return result
        seeks = self._leak_searches > 0
        result = leaks.in_a_fresh_worker(runner, check, result, seeks_a_leak=seeks)
        if result.kind == "leak" or result.retried:
            self._leak_searches = 0 if result.kind == "leak" else self._leak_searches - 1
        return self.mark_known(result)

    def _selection_for(self, unit: Unit) -> TrialSelection:
        if unit.trials is not None and self.suite.properties is None:
            return TrialSelection(names=frozenset(unit.trials))
        selection = self.suite.selection(is_drawn=unit.is_drawn)
        if unit.is_brief and self.suite.trials is None and self.suite.properties is None:
            return dataclasses.replace(selection, names=frozenset(["inputs", "autotune"]))
        # It failed before, in any of the trials.
        return (
            dataclasses.replace(selection, most=None)
            if unit.number is None and not unit.is_steered
            else selection
        )

    def _again(self, runner: Runner, case: BaseCase, like: Result) -> Result:
        """Check another case, as far as it takes to show that failure."""
        return self._check(runner, case, selection_of(like.trial, like.fits))

    def _check(
        self, runner: Runner, case: BaseCase, selection: TrialSelection = VALUES_ONLY
    ) -> Result:
        likely = selection.likely or likely_arithmetics(self.tally.causes) or self._known_fits
        if isinstance(runner, Worker) and runner.may_be_spoiled:
            self._replace_if_spoiled(runner)
        result = runner.check(case, dataclasses.replace(selection, likely=likely))
        if result.status == "pass" and (not self._canary or case.size < self._canary.size):
            self._canary = case
        if result.kind == "crash" and isinstance(runner, InProcess):
            raise Poisoned(result)
        result = self.mark_known(result)
        if result.known and result.fits:
            self._known_fits = tuple(dict.fromkeys(self._known_fits + result.fits))
        return result

    def _replace_if_spoiled(self, worker: Worker) -> None:
        """Retire the worker if a failure broke its library's state, so that sound cases fail."""
        if self._canary is None:
            # A kernel that fails everything would otherwise get a process for each case.
            self._blind_replacements += 1
            if self._blind_replacements <= _MOST_BLIND_REPLACEMENTS:
                worker.retire()
        elif worker.check(self._canary).status != "pass":
            worker.retire()

    def _is_worth_probing(self, unit: Unit, result: Result) -> bool:
        if not unit.is_drawn or unit.is_steered or result.status != "pass" or result.load < NEAR:
            return False
        if self.tally.causes or self.expects_trouble(result):  # it would chiefly find them again
            return False
        # A kernel that is always near its limit would otherwise do little else.
        return (unit.number or 0) % (2 if result.load > 0.8 else 4) == 0

    def _probe(self, runner: Runner, start: Result, store: Store) -> Cause | None:
        check = partial(self._check, runner)
        for result in probes.climb(self.tally.kernel, self.suite, start, check):
            if result.failed:
                return self._settle(runner, result, store)
            self.tally.probes += 1
        return None

    def _settle(self, runner: Runner, failure: Result, store: Store) -> Cause:
        before = list(runner.history)[:-1] if isinstance(runner, Worker) else []
        causes = Causes(self.tally.kernel, partial(self._again, runner), self.tally.causes)
        is_stored, cause = False, None
        try:
            store(failure, unconfirmed=True)
            with self._triage:
                self.tally.shrinking = True
                self.on_progress()
                start = failure
                is_old = any(symptom(x.example) == symptom(failure) for x in self.tally.causes)
                if not is_old and (
                    alone := variants.alone(runner, failure, partial(self._check, runner))
                ):
                    failure, start = variants.without_blame(failure, alone), alone
                plain = causes.plainest(start)
                cause = causes.explaining(plain)
                if isinstance(runner, Worker) and self._needs_confirming(failure, cause):
                    failure = self._confirmed(runner, failure, before, is_new=cause is None)
                is_stored = True
                store(failure)
                if failure.repeats in UNREPEATED:
                    return self._unrepeated(failure)
                if cause is None:
                    start = dataclasses.replace(plain, repeats=failure.repeats)
                    example, minimal = self._shrunk(runner, causes, start)
                    if seconds := self.suite.shrink_time:
                        example = explained(runner, example, time.monotonic() + seconds, start.case)
                    if example.case != failure.case or example.diagnosis:
                        store(example, shrunk=True)
                    cause = causes.add(example, minimal, start.fits)
                return cause
        except BaseException:  # an interrupt must not lose it
            if cause is None:
                self.tally.causes.append(Cause(failure, minimal=False))
            if not is_stored:
                store(failure)
            raise
        finally:
            self.tally.shrinking = False

    def _needs_confirming(self, failure: Result, cause: Cause | None) -> bool:
        """Return whether to repeat it: if its cause is new, or earlier calls may be to blame."""
        unsteady = any(each.example.repeats in UNREPEATED for each in self.tally.causes)
        return cause is None or failure.kind == "crash" or unsteady

    def _confirmed(
        self, worker: Worker, failure: Result, before: list[str], *, is_new: bool
    ) -> Result:
        confirming = Confirming(worker, partial(self._check, worker), failure, before)
        like = self._unrepeated_like(failure)
        times = 1 if failure.kind == "hang" or not is_new else 6 if like else 3
        if confirming.fails(times=times):
            return confirming.labelled("confirmed")
        if like:
            # Finding the calls again would take long, so these are merely the last ones.
            return confirming.labelled(str(like.example.repeats))
        return confirming.explained(time.monotonic() + self.suite.shrink_time)

    def _shrunk(self, runner: Runner, causes: Causes, failure: Result) -> tuple[Result, bool]:
        # A failure found at the last moment still gets its time to shrink.
        deadline = time.monotonic() + self.suite.shrink_time
        if not isinstance(runner, Worker):
            return causes.shrunk(failure, deadline)
        runner.hurried = failure.kind == "hang"
        try:
            example, minimal = causes.shrunk(failure, deadline)
        finally:
            runner.hurried = False
        if example is failure:
            return example, minimal
        # Shrinking shared a process, and the smallest case must fail without one.
        runner.retire()
        again = self._again(runner, example.case, example)
        if not again.failed:
            return failure, False
        shown = again if example.kind in FATAL else example
        return dataclasses.replace(shown, repeats="confirmed"), minimal

    def _unrepeated_like(self, failure: Result) -> Cause | None:
        unsteady = (each for each in self.tally.causes if each.example.repeats in UNREPEATED)
        return next((x for x in unsteady if symptom(x.example) == symptom(failure)), None)

    def _unrepeated(self, failure: Result) -> Cause:
        if (cause := self._unrepeated_like(failure)) is None:
            self.tally.causes.append(cause := Cause(failure, minimal=False))
        return cause
