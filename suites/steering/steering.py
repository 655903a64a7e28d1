"""Steering toward the paths that few cases take.

A mutation is first scouted: the kernel is called for its signature alone, which needs no reference.
This module shares the scouting calls among the searches, and says how many a run can afford.
"""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.signature.path import Signature, in_python
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.breeding import Breeding
from attncheck.suites.steering.mutations import Mutations
from attncheck.suites.steering.offers import Offer, Offers, Why
from attncheck.suites.steering.opening import opening
from attncheck.suites.steering.scouting import Scouting, Search
from attncheck.suites.steering.survey import Survey
from attncheck.suites.steering.targets import Targets
from attncheck.suites.steering.wandering import Wandering
from attncheck.suites.suite import Suite

FEWEST_CASES = 50  # a shorter run could not tell a rare path from a common one
_WARM_UP = 20  # drawn cases, before which every path would look rare
# Each drawn case earns the first number of scouting calls while those find something new, and never
# less than the second. After the third number of calls have found nothing, it earns a quarter.
_MOST_EARNED, _LEAST_EARNED, _IDLE_CALLS = 24, 0.1, 200
_BESIDE_NEW_SETS = 3  # the most that it then earns, while breeding finds new sets of GPU kernels
_MOST_SAVED = _WARM_UP * _MOST_EARNED
_CALLS_IN_A_CHECK = 4  # a costly case is paid for with these
_HEAD_START = 5.0  # seconds. After that, scouting takes no longer than checking does
_SECONDS_IN_A_CHECK = 0.5  # the most that count. The rest is compiling, which would earn minutes
_WELL_TESTED = 8  # cases, after which a path needs no survey
_CASES_FOR_A_SURVEY = 15  # of GPU kernels, since a library has hundreds
_SHARES = 9, 8, 3  # of the calls, for openings, surveys and wandering

# It gives a case's signature, which is empty if it is declined, or None if the kernel failed.
Scout = Callable[[BaseCase], Signature | None]


@dataclass
class _Job:
    """A search that is under way."""

    search: Search[None]
    weight: int = 1
    calls: int = 0
    found: Signature | None = None  # by its last call


class Steering:
    """Its caller must let one thread at a time into it, except while that one is scouting."""

    def __init__(self, kernel: Kernel, suite: Suite, seed: str, workers: int = 1) -> None:
        self._kernel = kernel
        self._random = random.Random(f"{seed} steering")
        self._mutations = Mutations(kernel, suite, self._random)
        self._targets = Targets(CHECKS[kernel.op], self._mutations.price, self._random)
        self._offers = Offers(self._targets, suite.cases)
        self._scouting = Scouting(self._targets, self._mutations, self._offers, self._random)
        self._wandering, self._breeding = Wandering(self._scouting), Breeding(self._scouting)
        self._jobs: tuple[list[_Job], ...] = [], [], []  # that wait, in the order of _SHARES
        #: For each open branch, the number of drawn cases from which it is due another search.
        self._next_opening: dict[str, int] = {}
        self._surveyed: set[str] = set()  # places, or paths that have none
        self._idle = self._launches_surveyed = 0
        self._credit, self._workers = 0.0, workers
        self._began = self._resumed = time.monotonic()
        self._spent = 0.0  # seconds

    def add(self, case: BaseCase, signature: Signature, *, is_steered: bool) -> None:
        """Take note of a case that the run has checked."""
        self._learn(case, signature)
        if is_steered and self._targets.has_tested(case):
            return  # it was counted when it was offered
        if not is_steered:
            self._breeding.add_drawn(signature)
        self._targets.count(case, signature, is_drawn=not is_steered)
        self._offers.recalled += is_steered
        if not is_steered:
            earned = _MOST_EARNED / (1 + self._idle / _IDLE_CALLS) ** 2 + _LEAST_EARNED
            if self._breeding.is_fruitful and self._idle > _IDLE_CALLS:
                earned = min(earned, _BESIDE_NEW_SETS)
            self._credit = min(self._credit + earned / self._kernel.cases_per_shape, _MOST_SAVED)

    def offers(self, scout: Scout) -> Iterator[Offer]:
        """Scout as many mutations as are due, and then yield those that are worth a check."""
        if self._targets.drawn < _WARM_UP:
            return
        while offer := self._next(scout):
            yield offer

    def _next(self, scout: Scout) -> Offer | None:
        self._resumed = time.monotonic()
        while self._credit >= 1 and self._may_scout and self._advance(scout):
            pass
        while not self._offers.is_full:
            if offer := self._offers.take():
                if offer.why != Why.LAUNCHES:
                    self._credit -= _CALLS_IN_A_CHECK * (self._mutations.price(offer.case) - 1)
                return offer
            if not (self._may_breed and self._may_scout):
                break
            self._call(job := _Job(self._breeding.step()), scout)
            self._call(job, scout)
        return None

    @property
    def _may_breed(self) -> bool:
        is_cheap = self._kernel.cases_per_shape == 1  # a new shape needs no plan or compilation
        return is_cheap and self._breeding.pays and self._offers.has_room(Why.LAUNCHES)

    @property
    def _may_scout(self) -> bool:
        cases = self._targets.drawn + self._offers.total
        checking = time.monotonic() - self._began - self._spent
        earned = min(checking, _SECONDS_IN_A_CHECK * cases / self._workers)
        return self._spent < earned + _HEAD_START / self._workers and not self._offers.is_full

    def _advance(self, scout: Scout) -> bool:
        """Let one search make one call. Return whether there was any."""
        starts = self._start_openings, self._start_a_survey, self._start_wandering
        first = self._random.choices(range(len(starts)), _SHARES)[0]
        for kind in (first, *range(len(starts))):
            starts[kind](jobs := self._jobs[kind])
            if jobs:
                jobs.remove(job := min(jobs, key=lambda each: (10 + each.calls) / each.weight))
                self._idle += 1
                if case := self._call(job, scout):
                    jobs.append(job)
                self._credit -= (1 + self._mutations.price(case)) / 2 if case else not job.calls
                return True
        return False

    def _start_openings(self, jobs: list[_Job]) -> None:
        """Start a search for each open branch, and now and then again. One may serve several."""
        targets, next_at = self._targets, self._next_opening

        def is_due(name: str) -> bool:
            is_first = name not in next_at
            is_time = is_first or (not jobs and next_at[name] <= targets.drawn)
            return is_time and targets.is_open(targets[name])

        for name in filter(is_due, [*targets]):
            target, is_first = targets[name], name not in next_at
            start = target.cheapest if is_first else self._random.choice(target.examples)
            is_rare = targets.is_rare(target)
            alike = (x for x in start.signature if targets.is_rare(targets[x]) == is_rare)
            names = [*filter(is_due, alike)]
            next_at |= dict.fromkeys(names, targets.drawn * 3 // 2)
            jobs.append(_Job(opening(self._scouting, start[:2], names), 1 + 3 * is_rare))

    def _start_a_survey(self, jobs: list[_Job]) -> None:
        """Start on the special path that lies deepest, with the others that its example takes."""
        targets = self._targets

        def is_due(name: str) -> bool:
            target = targets[name]
            is_new = (target.path.place or name) not in self._surveyed
            return is_new and target.tested < _WELL_TESTED and targets.is_special(target)

        if jobs or not (due := [*filter(is_due, targets)]):
            return
        # Torch's own operators launch rare kernels too, which would give a branch false bounds.
        if branches := in_python(due):
            due = branches
        elif self._launches_surveyed < targets.drawn // _CASES_FOR_A_SURVEY:
            self._launches_surveyed += 1
        else:
            return
        examples = (targets[name].cheapest for name in due)
        case, signature, _ = max(examples, key=lambda x: (targets.depth(x.signature), -x.price))
        names = [name for name in signature if name in due]
        self._surveyed.update(targets[name].path.place or name for name in names)
        jobs.append(_Job(Survey(self._scouting, names).run((case, signature))))

    def _start_wandering(self, jobs: list[_Job]) -> None:
        if not jobs and (name := self._targets.chosen()):
            jobs.append(_Job(self._wandering.step(name)))

    def _call(self, job: _Job, scout: Scout) -> BaseCase | None:
        """Scout the search's next case and return it, unless the search is over."""
        try:
            case = next(job.search) if job.found is None else job.search.send(job.found)
        except StopIteration:
            return None
        job.found, job.calls = self._signature(case, scout), job.calls + 1
        return case

    def _signature(self, case: BaseCase, scout: Scout) -> Signature:
        resumed, started, found = self._resumed, time.monotonic(), scout(case)
        # Other workers go on during a call, but not while this thread is choosing the next.
        self._spent += started - resumed + (time.monotonic() - started) / self._workers
        self._resumed = time.monotonic()
        if found is None:
            self._offers.add(Why.ERROR, case, {})
        elif found:
            self._learn(case, found)
            if self._targets.launches_anew(found):
                self._offers.add(Why.LAUNCHES, case, found)
        return found or {}

    def _learn(self, case: BaseCase, signature: Signature) -> None:
        self._breeding.add(case, signature)
        if self._targets.learn(case, signature):
            self._idle = 0
