"""The search for one kernel: its runners take units from one queue until those or the time end."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from attncheck.properties.signature.path import Signature
from attncheck.properties.verdict.result import Result
from attncheck.reference.errors import Unavailable
from attncheck.suites.runs.run_folder import RunFolder, record_of
from attncheck.suites.search.checker import Checker, Poisoned
from attncheck.suites.steering.feedback import Feedback
from attncheck.suites.suite import UNLIMITED
from attncheck.suites.units import Unit
from attncheck.suites.workers.runners import Runner, Worker


@dataclass(kw_only=True)
class Search:
    checker: Checker
    feedback: Feedback | None
    units: Iterator[Unit]
    runners: Sequence[Runner]
    folder: RunFolder | None
    seconds: float  # what it may take, with the time that it has had before
    spent: float = 0.0
    is_timed: bool  # the time was asked for, so it bounds the fixed cases too
    on_result: Callable[[Unit, Result], None] = lambda unit, result: None
    is_halted: Callable[[], bool] = lambda: False  # no further unit is begun
    _began: float | None = None
    _is_over: bool = False
    _queue: threading.Lock = field(default_factory=threading.Lock)
    _results: threading.Lock = field(default_factory=threading.Lock)

    def run(self) -> None:
        tally = self.checker.tally
        jobs = [partial(self._work, *each) for each in enumerate(self.runners)]
        try:
            side_by_side(jobs, self.stop)
        except Unavailable as error:
            tally.note, tally.cut_short = str(error), bool(tally.counts.total())
        except Poisoned:
            tally.note = "the last failure left the GPU unusable in this process"
            tally.cut_short = True
        finally:
            for runner in self.runners:
                runner.close()

    def stop(self) -> None:
        self._is_over = True
        for runner in self.runners:
            if isinstance(runner, Worker):
                runner.stop()

    def _work(self, number: int, runner: Runner) -> None:
        if self.folder:
            name, device = runner.kernel.name, str(runner.device)
            runner.note = partial(self.folder.note_launch, number, name, device)
        runner.start()
        while unit := self._next():
            more = self.feedback.following(runner, unit, self._may_go_on) if self.feedback else ()
            for each in itertools.chain([unit], more):
                self.checker.do(runner, each, partial(self._store, number, each))
                self.checker.on_progress()

    def _may_go_on(self) -> bool:
        return not (self._is_over or self.is_halted()) and self._elapsed() < self.seconds

    def _next(self) -> Unit | None:
        with self._queue:
            if self._is_over or self.is_halted() or (unit := next(self.units, None)) is None:
                return None
            if self._began is None:  # the first case of a run always starts
                self._began = time.monotonic()
                if not self.spent:
                    return unit
            if self._elapsed() < self.seconds or not (unit.is_drawn or self.is_timed):
                return unit
            tally = self.checker.tally
            tally.timed_out = self.checker.suite.cases < UNLIMITED
            if not unit.is_drawn:
                tally.note, tally.cut_short = "time ran out with fixed cases left", True
            self._is_over = True
            return None

    def _elapsed(self) -> float:
        assert self._began is not None
        return self.spent + time.monotonic() - self._began

    def _store(
        self, slot: int, unit: Unit, result: Result, shrunk: bool = False, unconfirmed: bool = False
    ) -> None:
        is_final, tally = not (shrunk or unconfirmed), self.checker.tally
        signature: Signature = {}
        if is_final and self.feedback:
            signature = self.feedback.signature(self.runners[slot], unit, result)
            self.feedback.add(result, signature, is_steered=unit.is_steered)
        place: dict[str, Any] = {
            "device": str(self.runners[slot].device),
            "seconds": round(self._elapsed(), 2),
        }
        with self._results:
            if self.folder:
                place |= {"steered": unit.is_steered, "replaces": unit.replaces}
                place |= {
                    "mishap": is_final and result.case in tally.mishaps,
                    **tally.path_numbers.stored(signature),
                }
                record = record_of(result, unit=unit.number, shrunk=shrunk, **place)
                if not unconfirmed:
                    self.folder.append(record)
                if result.failed:
                    self.folder.hold(slot, record if unconfirmed else None)
            if is_final:
                tally.add(result, signature, is_steered=unit.is_steered)
                self.on_result(unit, result)


def side_by_side(jobs: Sequence[Callable[[], None]], stop: Callable[[], None]) -> None:
    """Run each job in a thread, unless there is only one. An error or interrupt stops them all."""
    if len(jobs) == 1:
        return jobs[0]()
    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            for future in as_completed([pool.submit(job) for job in jobs]):
                future.result()
        except BaseException:
            stop()
            raise
