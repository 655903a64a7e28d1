"""Steering toward the paths that few cases take.

A mutation is first scouted: the kernel is called for its signature alone, which needs no reference.
It becomes a case of the run only if that signature has something that is still little tested.
"""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.signature.path import Signature
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.mutations import Mutations
from attncheck.suites.steering.targets import CROSSINGS, Example, Target, Targets
from attncheck.suites.suite import Suite

FEWEST_CASES = 50  # a shorter run could not tell a rare path from a common one
_WARM_UP = 20  # drawn cases, before which every path would look rare
# Each drawn case earns the first number of scouting calls while those find new paths, and never
# less than the second. After the third number of calls have found none, it earns a quarter.
_MOST_EARNED, _LEAST_EARNED, _IDLE_CALLS = 24, 0.1, 200
_CALLS_IN_A_CHECK = 4  # a costly case is paid for with these
_AT_FIRST = 150  # steered cases that may come quickly. Then one may for every three drawn ones
_HEAD_START = 5.0  # seconds. After that, scouting takes no longer than checking does
_MOST_NUMBERS = 4  # of one condition, that are tried on every axis
_HINTS_AGAIN = 40  # tries
_MOST_ERRORS = 20  # that are checked. More would be the same ones again
_UNSCOUTED = 2  # cases for each rare path
_FREEDOM = 0.3  # the chance that a field is drawn again, until more is known

# It gives a case's signature, which is empty if it is declined, or None if the kernel failed.
Scout = Callable[[BaseCase], Signature | None]


class Steering:
    """Its caller must let one thread at a time into it."""

    def __init__(self, kernel: Kernel, suite: Suite, seed: str, workers: int = 1) -> None:
        self._kernel, self._suite, self._checks = kernel, suite, CHECKS[kernel.op]
        self._random = random.Random(f"{seed} steering")
        self._mutations = Mutations(kernel, suite, self._random)
        self._targets = Targets(self._checks, self._mutations.price, self._random)
        self._bisected: set[tuple[str, str, bool]] = (
            set()
        )  # axes, each with a branch and a direction
        self._errors = 0  # scouted cases on which the kernel failed
        self._steered = self._idle = 0
        self._credit, self._workers = 0.0, workers
        self._began, self._scouting = time.monotonic(), 0.0

    def add(self, case: BaseCase, signature: Signature, *, is_steered: bool) -> None:
        """Take note of a case that the run has checked."""
        if is_steered and self._targets.has_tested(case):
            return  # it was noted when it was scouted
        self._learn(case, signature)
        self._targets.count(case, signature, is_drawn=not is_steered)
        self._steered += is_steered
        if not is_steered:
            earned = _MOST_EARNED / (1 + self._idle / _IDLE_CALLS) ** 2 + _LEAST_EARNED
            self._credit += earned / self._kernel.cases_per_shape
            self._credit = min(self._credit, 4 * _MOST_EARNED)

    def cases(self, scout: Scout) -> Iterator[BaseCase]:
        """Scout as many mutations as are due, and yield those that are worth a check."""
        while self._is_due and (name := self._targets.chosen()):
            self._targets[name].tries += 1
            yield from self._step(name, scout)

    @property
    def _is_due(self) -> bool:
        drawn = self._targets.drawn
        has_room = self._steered < min(3 * drawn, _AT_FIRST + drawn / 3, self._suite.cases)
        has_time = 2 * self._scouting < time.monotonic() - self._began + _HEAD_START
        return drawn >= _WARM_UP and self._credit >= 1 and has_room and has_time

    def _step(self, name: str, scout: Scout) -> Iterator[BaseCase]:
        target = self._targets[name]
        some = self._random.choices(target.examples, k=3)
        parent = min(
            some, key=lambda x: self._checks.cost(x.case) if target.suggested != [] else x.price
        )
        self._credit -= parent.price
        axes, is_rare = self._checks.axes(parent.case), self._targets.is_rare(target)
        if is_rare and not target.is_filled:
            target.is_filled = True
            return self._filled(name, parent.case, scout)
        if is_rare and not target.fields and target.unscouted < min(target.tested / 3, _UNSCOUTED):
            return self._unscouted(target, parent.case)
        if self._has_hints(target, axes):
            return self._resized(name, parent, scout, is_hinted=True)
        if target.fields or self._random.random() < (0.6 if is_rare else 0.1):
            return self._redrawn(name, parent.case, scout)
        return self._resized(name, parent, scout, is_hinted=False)

    def _filled(self, name: str, case: BaseCase, scout: Scout) -> Iterator[BaseCase]:
        """Yield the case with each size of 1 made larger, as far as it stays on the path.

        With one sequence, head or key, most wrong indices are right.
        """
        best = None
        for each in [x.name for x in self._checks.axes(case) if x.size == 1]:
            if not (axis := self._axis(case, each)) or axis.size != 1:
                continue
            child = self._mutations.resized(case, axis, axis.several, is_hinted=True)
            found = self._signature(child, scout) if child else None
            if child and found is None:
                yield from self._offer(child, None)
            if child and found and name in self._targets.names(child, found):
                case, best = child, found
        if best:
            yield from self._offer(self._mutations.telling(case), best)

    def _unscouted(self, target: Target, case: BaseCase) -> Iterator[BaseCase]:
        """Yield a shape that the kernel has not met, since some faults strike only the first call.

        It is longer along an axis on which the path's examples differ, so it is likely on the path.
        """
        target.unscouted += 1
        seen = {(x.name, x.size) for each in target.examples for x in self._checks.axes(each.case)}
        sizes = Counter(name for name, _ in seen)
        axes = sorted(self._checks.axes(case), key=lambda x: -sizes[x.name] - self._random.random())
        for axis in axes:
            size = next(n for n in itertools.count(axis.size + 1) if (axis.name, n) not in seen)
            if child := self._mutations.resized(case, axis, size):
                return (yield from self._offer(self._mutations.telling(child), {}))

    def _has_hints(self, target: Target, axes: list[Axis]) -> bool:
        """Return whether its branch is still open, and some of its own numbers are untried."""
        # A number may have met a case with no room for it, so all get further turns now and then.
        if target.suggested is None or (not target.suggested and target.tries % _HINTS_AGAIN == 0):
            numbers = target.path.numbers[-_MOST_NUMBERS:]
            nudged = (number + by for by in (-1, 1, 0) for number in numbers)
            target.suggested = [(axis.name, size) for size in nudged for axis in axes]
        if target.path.other_side in self._targets:
            target.suggested.clear()
        return bool(target.suggested)

    def _resized(
        self, name: str, parent: Example, scout: Scout, *, is_hinted: bool
    ) -> Iterator[BaseCase]:
        target = self._targets[name]
        for axis, size in itertools.islice(self._sizes(target, self._checks.axes(parent.case)), 40):
            if child := self._mutations.resized(parent.case, axis, size, is_hinted=is_hinted):
                if found := (yield from self._scouted(self._mutations.telling(child), scout)):
                    # A rare path has bounds of its own, though they be those of a common one too.
                    is_left = self._targets.is_rare(target) and name not in found
                    turned = name if is_left else _first_difference(parent.signature, found)
                    if turned:
                        yield from self._bisected_at(turned, parent, axis, (size, found), scout)
                return

    def _sizes(self, target: Target, axes: list[Axis]) -> Iterator[tuple[Axis, int]]:
        """Yield ever more sizes to try, the suggested ones first."""
        path, choose = target.path, self._random.choice
        other = self._targets.get(path.other_side or "")
        while target.suggested:
            name, size = target.suggested.pop()
            yield from ((axis, size) for axis in axes if axis.name == name)
        while axes:
            axis = choose(axes)
            if target.price > 1 and self._random.random() < 0.3:  # it may take a smaller case
                yield axis, choose((1, axis.size // 2, axis.size // 4))
            across = self._axis(choose(other.examples).case, axis.name) if other else None
            if across and across.size and target.tries < CROSSINGS:
                yield axis, across.size
            numbers = (path.numbers if self._random.random() < 0.7 else ()) or path.near
            if self._targets.is_rare(target) and self._random.random() < 0.4:  # to find its bounds
                yield axis, choose((2 * axis.size, 3 * axis.size, axis.size // 2))
            yield axis, self._mutations.some_size(axis, axes, numbers)

    def _redrawn(self, name: str, parent: BaseCase, scout: Scout) -> Iterator[BaseCase]:
        """Draw some fields again, with features that the path lacks, and learn which may vary."""
        target, schema, chance = self._targets[name], parent.schema, self._random.random
        free = {x for x in schema.readers if chance() < target.freedom.get(x, _FREEDOM)}
        wanted = [
            x for x in schema.off if chance() < (0.15 if (x, True) in target.features else 0.4)
        ]
        free = {*free, *wanted, "seed", "values"} - {*target.fields}
        free |= {field for field, mark in schema.qualifiers.items() if mark.parent in free}
        kept = [field for field in schema.readers if field not in free]
        child = self._mutations.redrawn(parent, kept, wanted)
        if child and (found := (yield from self._scouted(child, scout))):
            stays = name in self._targets.names(child, found)
            for field in (x for x, value in vars(child).items() if value != getattr(parent, x)):
                freedom = target.freedom.get(field, _FREEDOM)
                freedom = freedom + 0.25 if stays else 0.7 * freedom
                target.freedom[field] = min(max(freedom, 0.03), 0.8)

    def _bisected_at(
        self, name: str, parent: Example, axis: Axis, other: tuple[int, Signature], scout: Scout
    ) -> Iterator[BaseCase]:
        """Find the two sizes between which that path turns, and yield a case at each."""
        before, (size, after) = parent.signature, other
        key = axis.name, min(name, self._targets[name].path.other_side or name), size > axis.size
        key = key if self._targets.is_rare(self._targets[name]) else (*key[:2], True)
        if key in self._bisected:
            return
        self._bisected.add(key)
        ends = {name in before: (axis.size, before), name in after: (size, after)}
        while middle := self._mutations.between(parent.case, axis, ends[True][0], ends[False][0]):
            size, case = middle
            self._credit -= self._mutations.price(case)
            if not (found := self._signature(case, scout)):
                yield from self._offer(case, None) if found is None else ()
                return
            ends[name in found] = size, found
        for is_on_it, (edge, found) in ends.items():
            self._targets.add_boundary(axis, edge, name, is_on_it=is_on_it)
            case = self._mutations.resized(parent.case, axis, edge, is_hinted=True) or parent.case
            self._learn(case := self._mutations.telling(case), found)
            yield from self._offer(case, found)

    def _scouted(self, case: BaseCase, scout: Scout) -> Generator[BaseCase, None, Signature | None]:
        """Return the case's signature. Yield the case first, if it is worth a check."""
        if self._targets.has_tested(case):
            return None
        found = self._signature(case, scout)
        if found is None or self._targets.want(case, found):
            yield from self._offer(case, found)
        return found

    def _signature(self, case: BaseCase, scout: Scout) -> Signature | None:
        started, found = time.monotonic(), scout(case)
        self._scouting += (time.monotonic() - started) / self._workers
        self._idle += 1
        if found:
            self._learn(case, found)
        return found

    def _learn(self, case: BaseCase, signature: Signature) -> None:
        if self._targets.learn(case, signature):
            self._idle = 0

    def _offer(self, case: BaseCase, signature: Signature | None) -> Iterator[BaseCase]:
        self._errors += signature is None
        is_one_too_many = signature is None and self._errors > _MOST_ERRORS
        if not (self._targets.has_tested(case) or is_one_too_many):
            self._targets.count(case, signature or {})
            self._steered += 1
            self._credit -= _CALLS_IN_A_CHECK * (self._mutations.price(case) - 1)
            yield case

    def _axis(self, case: BaseCase, name: str) -> Axis | None:
        return next((each for each in self._checks.axes(case) if each.name == name), None)


def _first_difference(before: Signature, after: Signature) -> str | None:
    """Return the first path that only one of them has. The later ones may only follow from it."""
    turned = [x for x in after if x not in before] or [x for x in before if x not in after]
    return turned[0] if turned else None
