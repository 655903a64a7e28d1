"""What one kernel's search learns from its results, and the units that follow from that."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator

from attncheck.properties.signature.path import Path, Signature
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.suites.search.tally import Tally
from attncheck.suites.steering.declines import Declines
from attncheck.suites.steering.offers import Offer, Why
from attncheck.suites.steering.steering import Steering
from attncheck.suites.units import Unit
from attncheck.suites.workers.runners import Runner

#: So many drawn cases all have their signature taken. It costs a call, so then one in eight does.
ALL_WATCHED = 2000
_LATER_WATCHED = 8
_MOST_MISHAPS = 2


class Feedback:
    """Threads may share it. Without `steering`, it only takes the signatures."""

    def __init__(self, tally: Tally, steering: Steering | None) -> None:
        self._tally, self._steering = tally, steering
        self._declines = Declines(tally.kernel.choices)
        self._doubtful: dict[Runner, BaseCase] = {}
        self._scouted: dict[Runner, Offer] = {}  # whose signature need not be taken again
        self._lock = threading.Lock()

    def without_declines(self, units: Iterator[Unit], drawn: int, end: int) -> Iterator[Unit]:
        """Yield the fixed units, and that many drawn ones, few of which will be declined.

        The units from the number `end` on are there only to replace others.
        """
        for unit in units:
            if unit.is_drawn and drawn <= 0:
                return
            with self._lock:
                rule = self._declines.leaves_out(unit.case) if unit.is_drawn else None
            if rule:
                self._tally.avoided[str(rule)] += 1
                continue
            yield dataclasses.replace(unit, replaces=True) if (unit.number or 0) >= end else unit
            drawn -= unit.is_drawn
            if unit.is_drawn and drawn <= 0:
                return

    def signature(self, runner: Runner, unit: Unit, result: Result) -> Signature:
        """Return the signature of a case that has been checked, or an empty one if none is due."""
        number = (unit.number or 0) * unit.is_drawn
        is_due = number < ALL_WATCHED or number // _LATER_WATCHED % _LATER_WATCHED == 0
        has_run = result.measurements and result.status not in ("fail", "uninformative")
        if not (has_run and is_due and self._may_watch) or result.case in self._tally.mishaps:
            return {}
        if (offer := self._scouted.get(runner)) and offer.case == result.case:
            return offer.signature
        if (found := runner.signature(result.case)) is None:
            self._tally.mishaps.append(result.case)
            self._doubtful[runner] = result.case
        return found or {}

    def add(self, result: Result, signature: Signature, *, is_steered: bool) -> None:
        with self._lock:
            self._declines.add(result)
            if self._steering and (signature or is_steered):
                self._steering.add(result.case, signature, is_steered=is_steered)

    def recall(self, lessons: Iterable[tuple[Result, list[str], bool]]) -> None:
        """Learn again from stored results, each with its paths and whether it was steered."""
        for result, paths, is_steered in lessons:
            self.add(result, dict.fromkeys(paths, Path()), is_steered=is_steered)

    def following(
        self, runner: Runner, unit: Unit, may_go_on: Callable[[], bool]
    ) -> Iterator[Unit]:
        """Yield the units that are due after that one. Other threads go on while this one waits."""
        # A case whose watched call failed is checked again, since the kernel may be at fault.
        if (case := self._doubtful.pop(runner, None)) is not None:
            yield Unit(None, case, is_drawn=unit.is_drawn, is_steered=True)
        if not (self._steering and unit.is_drawn):
            return
        offers = self._steering.offers(
            lambda case: self._scout(runner, case) if may_go_on() else {}
        )
        while self._may_watch:
            with self._lock:
                offer = next(offers, None)
            if offer is None or not may_go_on():
                return
            if is_brief := offer.why == Why.LAUNCHES:
                self._scouted[runner] = offer
            yield Unit(None, offer.case, is_drawn=True, is_steered=True, is_brief=is_brief)

    @property
    def _may_watch(self) -> bool:
        return len(self._tally.mishaps) < _MOST_MISHAPS

    def _scout(self, runner: Runner, case: BaseCase) -> Signature | None:
        if self._declines.foresees(case):
            return {}
        self._tally.scouted += 1
        self._lock.release()
        try:
            return runner.signature(case)
        finally:
            self._lock.acquire()
