"""Steering toward the paths that few cases take.

A mutation is first scouted: the kernel is called for its signature alone, which needs no reference.
It becomes a case of the run only if that signature has something that is still little tested.
"""

import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.signature.path import Path, Signature
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase, features_of
from attncheck.suites.steering.mutations import Mutations
from attncheck.suites.suite import Suite

WARM_UP = 20  # drawn cases, before which every path would look rare
_SCOUTS = 24  # for each drawn case, while they find new paths ...
_PATIENCE = 200  # ... and a quarter as many after so many that found none
_LEAST_SCOUTS = 0.1
_SCOUTS_IN_A_CHECK = 4  # a costly case is paid for with these
_AT_FIRST = 150  # steered cases that may come quickly. Then one may for every three drawn ones
_RARE = 0.05  # of the drawn cases
# A rare path gets a few cases, and more for features that are new to it. Both grow with the run.
_FEW, _MORE, _DOUBLING = 2, 8, 150
_CROSSINGS = 20  # tries to find the boundary of a branch that often goes either way
_MOST_NUMBERS, _MOST_EXAMPLES, _MOST_REMEMBERED = 4, 8, 50_000
_MOST_ERRORS = 20  # that are checked. More would be the same ones again
_HEAD_START = 5.0  # seconds. After that, scouting takes no longer than checking does

# It gives a case's signature, which is empty if it is declined, or None if the kernel failed.
Scout = Callable[[BaseCase], Signature | None]


@dataclass
class _Target:
    """A path, or one side of the boundary at which a size turns onto a path."""

    path: Path
    fields: tuple[str, ...] = ()  # those that hold the size, for a boundary
    examples: list[tuple[BaseCase, Signature]] = field(default_factory=list)
    price: float = math.inf  # of scouting its cheapest example, in usual cases
    drawn: int = 0  # cases that took it by chance
    tested: int = 0
    features: set[tuple[str, int]] = field(default_factory=set)  # that were tested on it
    #: The sizes that its condition's numbers suggest for each axis, and that are still to be tried.
    suggested: list[tuple[str, int]] | None = None
    is_filled: bool = False  # it has had a case with no needless size of 1
    tries: int = 0  # mutations of its examples
    #: For each field, the chance that it is drawn again. It falls where that loses the path.
    freedom: dict[str, float] = field(default_factory=dict)


class Steering:
    """Its caller must let one thread at a time into it."""

    def __init__(self, kernel: Kernel, suite: Suite, seed: str, workers: int = 1) -> None:
        self._kernel, self._suite, self._checks = kernel, suite, CHECKS[kernel.op]
        self._random = random.Random(f"{seed} steering")
        self._mutations = Mutations(kernel, suite, self._random)
        self._targets: dict[str, _Target] = {}
        self._boundaries: dict[str, tuple[str, int, str, bool]] = {}  # axis, size, path, is on it
        self._bisected: set[tuple[str, str]] = set()
        self._signatures: Counter[int] = Counter()  # by hash
        self._offered: set[int] = set()  # the hashes of cases
        self._errors = 0  # scouted cases on which the kernel did not return
        self._drawn = self._steered = self._idle = 0
        self._credit, self._workers = 0.0, workers
        self._began, self._scouting = time.monotonic(), 0.0

    def add(self, case: BaseCase, signature: Signature, *, is_steered: bool) -> None:
        """Take note of a case that the run has checked."""
        if is_steered and hash(case) in self._offered:
            return  # it was noted when it was scouted
        self._learn(case, signature)
        self._count_as_tested(case, signature)
        self._steered += is_steered
        if not is_steered:
            self._drawn += 1
            for name in signature:
                self._targets[name].drawn += 1
            earned = _SCOUTS / (1 + self._idle / _PATIENCE) ** 2 + _LEAST_SCOUTS
            earned /= self._kernel.cases_per_shape
            self._credit = min(self._credit + earned, 4 * _SCOUTS)

    @property
    def is_due(self) -> bool:
        has_room = self._steered < min(
            3 * self._drawn, _AT_FIRST + self._drawn / 3, self._suite.cases
        )
        has_time = 2 * self._scouting < time.monotonic() - self._began + _HEAD_START
        return self._drawn >= WARM_UP and self._credit >= 1 and has_room and has_time

    def cases(self, scout: Scout) -> Iterator[BaseCase]:
        """Scout as many mutations as are due, and yield those that are worth a check."""
        while self.is_due and (name := self._chosen()):
            self._targets[name].tries += 1
            yield from self._step(name, scout)

    def _chosen(self) -> str | None:
        """Choose a rare path, or one whose branch has never gone the other way."""
        weights = {}
        for name, target in self._targets.items():
            is_rare = self._is_rare(target)
            is_open = (
                target.path.other_side is not None and target.path.other_side not in self._targets
            )
            wants_tests = is_rare and target.tested < self._due(target, _MORE)
            is_promising = is_open and target.suggested != []
            is_uncharted = target.path.other_side in self._targets and target.tries < _CROSSINGS
            is_promising |= is_rare and not (target.is_filled or target.fields)
            wishes = 20 * is_promising + 4 * is_open * (1 + is_rare) + 4 * wants_tests
            if weight := wishes + is_uncharted + 0.5 * is_rare:
                weights[name] = weight / (10 + target.tries) / math.sqrt(target.price)
        return self._random.choices([*weights], [*weights.values()])[0] if weights else None

    def _is_rare(self, target: _Target) -> bool:
        return target.drawn <= _RARE * self._drawn

    def _due(self, target: _Target, at_first: int) -> float:
        """Return how many cases a rare path is due by now. A boundary gets half as many."""
        return at_first * (1 + self._drawn / _DOUBLING) / (1 + bool(target.fields))

    def _step(self, name: str, scout: Scout) -> Iterator[BaseCase]:
        target = self._targets[name]
        some = self._random.choices(target.examples, k=3)
        parent, before = min(some, key=lambda each: self._mutations.price(each[0]))
        self._credit -= self._mutations.price(parent)
        axes = self._checks.axes(parent)
        if self._is_rare(target) and not target.is_filled:
            target.is_filled = True
            return (yield from self._fill(name, parent, scout))
        sizes = self._suggested(target, axes)
        has_hint = bool(target.suggested)
        if not has_hint and (
            target.fields or self._random.random() < 0.5 * self._is_rare(target) + 0.1
        ):
            if (child := self._redrawn(target, parent)) and (
                found := (yield from self._scouted(child, scout))
            ):
                self._note_freedom(target, parent, child, is_kept=name in self._names(child, found))
            return
        for axis, size in itertools.islice(sizes, 40):
            if child := self._mutations.resized(parent, axis, size, is_hinted=has_hint):
                if found := (yield from self._scouted(self._mutations.telling(child), scout)):
                    yield from self._bisect(parent, before, axis, size, found, scout)
                return

    def _fill(self, name: str, case: BaseCase, scout: Scout) -> Iterator[BaseCase]:
        """Yield the case with each size of 1 made larger, as far as it stays on the path.

        With one sequence, head or key, most wrong indices are right.
        """
        best = None
        for each in [x.name for x in self._checks.axes(case) if x.size == 1]:
            axis = next((x for x in self._checks.axes(case) if (x.name, x.size) == (each, 1)), None)
            child = axis and self._mutations.resized(case, axis, axis.several, is_hinted=True)
            if (
                child
                and (found := self._signature(child, scout))
                and name in self._names(child, found)
            ):
                case, best = child, found
        if best:
            yield from self._offer(self._mutations.telling(case), best)

    def _suggested(self, target: _Target, axes: list[Axis]) -> Iterator[tuple[Axis, int]]:
        """Return ever more sizes to try. If its branch is still open, its own numbers lead."""
        path, choose = target.path, self._random.choice
        other = self._targets.get(path.other_side or "")
        if target.suggested is None:
            numbers = path.numbers[-_MOST_NUMBERS:]
            nudged = (number + by for by in (-1, 1, 0) for number in numbers)
            target.suggested = [(axis.name, size) for size in nudged for axis in axes]
        if other:
            target.suggested.clear()

        def sizes() -> Iterator[tuple[Axis, int]]:
            while target.suggested:
                name, size = target.suggested.pop()
                yield from ((axis, size) for axis in axes if axis.name == name)
            while axes:
                axis = choose(axes)
                if target.price > 1 and self._random.random() < 0.3:  # it may take a smaller case
                    yield axis, choose((1, axis.size // 2, axis.size // 4))
                across = other and self._size(choose(other.examples)[0], axis.name)
                if across and target.tries < _CROSSINGS:
                    yield axis, across
                numbers = (path.numbers if self._random.random() < 0.7 else ()) or path.near
                yield axis, self._mutations.some_size(axis, axes, numbers)

        return sizes()

    def _redrawn(self, target: _Target, parent: BaseCase) -> BaseCase | None:
        schema, chance = parent.schema, self._random.random
        free = {x for x in schema.readers if chance() < target.freedom.get(x, 0.3)}
        wanted = [x for x in schema.off if (x, True) not in target.features and chance() < 0.4]
        free = {*free, *wanted, "seed", "values"} - {*target.fields}
        free |= {name for name, mark in schema.qualifiers.items() if mark.parent in free}
        return self._mutations.redrawn(parent, [x for x in schema.readers if x not in free], wanted)

    def _note_freedom(
        self, target: _Target, parent: BaseCase, child: BaseCase, *, is_kept: bool
    ) -> None:
        before = vars(parent)
        for name in (x for x, value in vars(child).items() if value != before[x]):
            freedom = target.freedom.get(name, 0.3)
            target.freedom[name] = min(freedom + 0.25, 0.8) if is_kept else max(0.7 * freedom, 0.03)

    def _scouted(self, case: BaseCase, scout: Scout) -> Generator[BaseCase, None, Signature | None]:
        """Return the case's signature. Yield the case first, if it is worth a check."""
        if hash(case) in self._offered:
            return None
        found = self._signature(case, scout)
        if found is None or self._is_wanted(case, found):
            yield from self._offer(case, found)
        return found

    def _signature(self, case: BaseCase, scout: Scout) -> Signature | None:
        started, found = time.monotonic(), scout(case)
        self._scouting += (time.monotonic() - started) / self._workers
        self._idle += 1
        if found:
            self._learn(case, found)
        return found

    def _offer(self, case: BaseCase, signature: Signature | None) -> Iterator[BaseCase]:
        self._errors += signature is None
        is_one_too_many = signature is None and self._errors > _MOST_ERRORS
        if hash(case) not in self._offered and not is_one_too_many:
            self._count_as_tested(case, signature or {})
            self._steered += 1
            self._credit -= _SCOUTS_IN_A_CHECK * (self._mutations.price(case) - 1)
            yield case

    def _is_wanted(self, case: BaseCase, signature: Signature) -> bool:
        features = self._features(case)
        targets = (self._targets[name] for name in self._names(case, signature))
        for target in filter(self._is_rare, targets):
            due = self._due(target, _MORE if len(features - target.features) > 1 else _FEW)
            if target.tested < due:
                return True
        # Where nearly every case has a signature of its own, a new one says nothing.
        are_few = len(self._signatures) < self._signatures.total() / 4
        return bool(signature) and are_few and hash(frozenset(signature)) not in self._signatures

    def _bisect(
        self,
        parent: BaseCase,
        before: Signature,
        axis: Axis,
        size: int,
        after: Signature,
        scout: Scout,
    ) -> Iterator[BaseCase]:
        """Find the two sizes between which the signature turns, and yield a case at each."""
        turned = [x for x in after if x not in before] or [x for x in before if x not in after]
        if not turned:
            return
        name = turned[0]  # the later ones may only follow from it
        sides = {name, self._targets[name].path.other_side or name}
        if (key := (axis.name, min(sides))) in self._bisected:
            return
        self._bisected.add(key)
        ends = {name in before: (axis.size, before), name in after: (size, after)}
        while case := self._between(parent, axis, ends[True][0], ends[False][0]):
            middle, self._credit = (
                self._size(case, axis.name),
                self._credit - self._mutations.price(case),
            )
            if not (found := self._signature(case, scout)) or middle is None:
                yield from self._offer(case, None) if found is None else ()
                return
            ends[name in found] = middle, found
        for is_on_it, (edge, found) in ends.items():
            case = self._mutations.resized(parent, axis, edge, is_hinted=True) or parent
            boundary = f"{axis.name}={edge} at {name}"
            self._boundaries[boundary] = axis.name, edge, name, is_on_it
            self._targets.setdefault(boundary, _Target(Path(), axis.fields))
            self._learn(case := self._mutations.telling(case), found)
            yield from self._offer(case, found)

    def _between(self, parent: BaseCase, axis: Axis, *ends: int) -> BaseCase | None:
        """Return the allowed case whose size is nearest the middle, if one lies between."""
        low, high = sorted(ends)
        sizes = sorted(
            range(low + 1, high)[max(0, (high - low) // 2 - 64) :][:128],
            key=lambda n: abs(2 * n - low - high),
        )
        return next(
            filter(None, (self._mutations.resized(parent, axis, n, is_hinted=True) for n in sizes)),
            None,
        )

    def _size(self, case: BaseCase, axis: str) -> int | None:
        return next((each.size for each in self._checks.axes(case) if each.name == axis), None)

    def _names(self, case: BaseCase, signature: Signature) -> list[str]:
        """Return the case's paths, and the boundaries that it lies at."""
        sizes = (
            {each.name: each.size for each in self._checks.axes(case)} if self._boundaries else {}
        )
        return [*signature] + [
            boundary
            for boundary, (axis, size, name, is_on_it) in self._boundaries.items()
            if sizes.get(axis) == size and (name in signature) == is_on_it
        ]

    def _learn(self, case: BaseCase, signature: Signature) -> None:
        for name, path in signature.items():
            if name not in self._targets:
                self._targets[name], self._idle = _Target(path), 0
            elif path.other_side:  # a resumed run has only the names at first
                self._targets[name].path = path
        price = self._mutations.price(case)
        for target in map(self._targets.__getitem__, self._names(case, signature)):
            target.price = min(target.price, price)
            target.examples.append((case, signature))
            if len(target.examples) > _MOST_EXAMPLES:
                some = self._random.sample(target.examples, 3)
                target.examples.remove(max(some, key=lambda x: self._mutations.price(x[0])))

    def _count_as_tested(self, case: BaseCase, signature: Signature) -> None:
        if len(self._offered) < _MOST_REMEMBERED:
            self._offered.add(hash(case))
            self._signatures[hash(frozenset(signature))] += 1
        features = self._features(case)
        for name in self._names(case, signature):
            self._targets[name].tested += 1
            self._targets[name].features |= features

    def _features(self, case: BaseCase) -> set[tuple[str, int]]:
        """Return whether each feature is on, and whether each size is 1, small or larger."""
        on, axes = features_of(case), self._checks.axes(case)
        sizes = {(f"{x.name} size", (x.size > 1) + (x.size > 16)) for x in axes}
        return sizes | {(name, name in on) for name in case.schema.off}
