"""Condensing failures into few predicates that cover them and leave out the passing cases.

Many predicates separate a sample, and most of those are accidents. So this looks for the shortest
description, in bits: the entries, their conditions, and which cases within them pass after all.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck.adiffs.predicate import FACTS, NUMERIC, Condition, Facts, Predicate
from attncheck.reference.case import DEFAULTS

Indices = NDArray[np.intp]

MOST_PREDICATES = 6
_MOST_CONDITIONS = 7
_MOST_PASSING = 20_000  # a sample of this many serves for more
_ENTRY_BITS, _FIELD_BITS, _VALUE_BITS = 8.0, 5.0, 3.0
_PASSING_BITS = 0.5  # the further cost of each passing case that is let in
_MODULI = (8, 16, 32, 64, 128, 256)
_shape_of = itemgetter(*(n for n, fact in enumerate(FACTS) if fact not in ("values", "seed")))
_TILED = ("seq_q", "seq_k", "head_dim", "value_dim")


@dataclass(frozen=True)
class _Test:
    """One part of a condition."""

    fact: str
    condition: Condition
    bits: float


@dataclass(frozen=True)
class _Cluster:
    failing: Indices
    tests: tuple[_Test, ...]
    passing: Indices  # those that the tests let in
    bits: float


def condense(failing: list[Facts], passing: list[Facts]) -> list[tuple[Predicate, list[int]]]:
    """Return each predicate with the indices of its failures. The largest comes first."""
    sample = _Sample(failing, passing[:: len(passing) // _MOST_PASSING + 1])
    clusters = sample.needed([*map(sample.tightened, sample.merged(sample.split()))])
    return [(_predicate(each.tests), each.failing.tolist()) for each in clusters]


class _Sample:
    def __init__(self, failing: list[Facts], passing: list[Facts]) -> None:
        self._failing = np.arange(len(failing))
        self._passing = np.arange(len(failing), len(failing) + len(passing))
        # Cases that differ only in their values, and end alike, are one piece of evidence.
        shapes = [(n, _shape_of(x)) for n, rows in enumerate((failing, passing)) for x in rows]
        copies = Counter(shapes)
        self._weights = np.array([1 / copies[shape] for shape in shapes])
        self._codes: dict[str, Indices] = {}
        self._values: dict[str, list[Any]] = {}
        self._descriptions: dict[bytes, _Cluster] = {}
        self._holds: dict[_Test, NDArray[np.bool_]] = {}
        for fact, given in zip(FACTS, zip(*failing, *passing, strict=True), strict=True):
            values = sorted(set(given), key=lambda value: (value is not None, value))
            if fact != "seed" and len(values) > 1:
                places = {value: place for place, value in enumerate(values)}
                self._codes[fact] = np.array([places[value] for value in given], np.intp)
                self._values[fact] = values

    def split(self) -> list[_Cluster]:
        """Take the densest region of failures, then that of the rest, and so on."""
        clusters: list[_Cluster] = []
        left = self._failing
        while left.size:
            taken = self._densest(left) if len(clusters) < 2 * MOST_PREDICATES else left
            tests = self._described(taken).tests
            taken = self._through(tests, left) if tests else taken
            clusters.append(self._described(taken))
            left = np.setdiff1d(left, taken)
        return clusters

    def merged(self, clusters: list[_Cluster]) -> list[_Cluster]:
        """Join the pair that saves the most, until none saves anything and few are left."""
        while len(clusters) > 1:
            pairs = itertools.combinations(range(len(clusters)), 2)
            best = min((self._joined(clusters, *pair) for pair in pairs), key=_bits)
            if _bits(best) > _bits(clusters) and len(clusters) <= MOST_PREDICATES:
                break
            clusters = best
        return min([self._described(self._failing)], clusters, key=_bits)

    def _joined(self, clusters: list[_Cluster], first: int, second: int) -> list[_Cluster]:
        """Return the clusters with two joined. The new one omits failures that others cover."""
        rows, joined = np.union1d(clusters[first].failing, clusters[second].failing), []
        for other in (x for n, x in enumerate(clusters) if n not in (first, second)):
            shared = self._through(other.tests, rows)
            joined.append(self._adopting(other, shared))
            rows = np.setdiff1d(rows, shared)
        return [*joined, self._described(rows)] if rows.size else joined

    def tightened(self, cluster: _Cluster) -> _Cluster:
        """Add tests that do not pay for themselves, as long as each shuts out many that pass."""
        while len(cluster.tests) < _MOST_CONDITIONS:
            half = len(cluster.passing) / 2
            options = [each for each in self._narrower(cluster) if len(each.passing) <= half]
            if not options:
                break
            cluster = min(options, key=lambda each: each.bits)
        return self._pruned(cluster, lambda looser, now: len(looser.passing) == len(now.passing))

    def needed(self, clusters: list[_Cluster]) -> list[_Cluster]:
        """Return the clusters, largest first, without any whose failures the others cover."""
        for number, cluster in enumerate(clusters):
            others = clusters[:number] + clusters[number + 1 :]
            shares = [self._through(each.tests, cluster.failing) for each in others]
            if shares and np.isin(cluster.failing, np.concatenate(shares)).all():
                return self.needed([*map(self._adopting, others, shares)])
        return sorted(clusters, key=lambda each: -len(each.failing))

    def _adopting(self, cluster: _Cluster, failing: Indices) -> _Cluster:
        return self._cluster(np.union1d(cluster.failing, failing), cluster.tests, cluster.passing)

    def _cluster(self, failing: Indices, tests: tuple[_Test, ...], passing: Indices) -> _Cluster:
        mixed = _mixed_bits(self._weights[failing].sum(), self._weights[passing].sum())
        return _Cluster(failing, tests, passing, _ENTRY_BITS + sum(x.bits for x in tests) + mixed)

    def _densest(self, failing: Indices) -> Indices:
        """Narrow by whichever test gains the most, though it drops failures. This is FOIL."""
        passing = self._passing
        while passing.size:
            best, gain = None, 0.0
            purity = math.log2(len(failing) / (len(failing) + len(passing)))
            for fact in self._codes:
                bad, good = self._counts(fact, failing), self._counts(fact, passing)
                for test in self._cuts(fact, bad):
                    kept, admitted = bad @ self._mask(test), good @ self._mask(test)
                    score = kept and kept * (math.log2(kept / (kept + admitted)) - purity)
                    if score - test.bits > gain:
                        best, gain = test, float(score - test.bits)
            if best is None:
                break
            failing, passing = self._through((best,), failing), self._through((best,), passing)
        return failing

    def _cuts(self, fact: str, bad: Indices) -> Iterator[_Test]:
        seen = [self._values[fact][place] for place in np.flatnonzero(bad)]
        if len(seen) <= 20:
            for value in seen:
                yield _one_of(fact, (value,))
                yield _none_of(fact, (value,))
        numbers = [each for each in seen if each is not None] if fact in NUMERIC else []
        for bound in numbers[:: len(numbers) // 16 + 1] + numbers[-1:]:
            yield _bounded(fact, low=bound)
            yield _bounded(fact, high=bound)
        for modulo in _MODULI if fact in _TILED else ():
            for remainder in (0, 1, modulo // 2):
                yield _residue(fact, modulo, remainder)

    def _described(self, failing: Indices) -> _Cluster:
        """Return the cluster with the shortest description that keeps all of these failures."""
        if known := self._descriptions.get(failing.tobytes()):
            return known
        cluster = self._cluster(failing, (), self._passing)
        while len(cluster.tests) < _MOST_CONDITIONS:
            best = min(self._narrower(cluster), key=lambda each: each.bits, default=cluster)
            if best.bits >= cluster.bits:
                break
            cluster = best
        cluster = self._pruned(cluster, lambda looser, now: looser.bits <= now.bits)
        return self._descriptions.setdefault(failing.tobytes(), cluster)

    def _pruned(self, cluster: _Cluster, will_do: Callable[[_Cluster, _Cluster], bool]) -> _Cluster:
        """Drop the tests that later ones made needless."""
        for test in sorted(cluster.tests, key=lambda each: -each.bits):
            rest = tuple(each for each in cluster.tests if each != test)
            looser = self._cluster(cluster.failing, rest, self._through(rest, self._passing))
            if will_do(looser, cluster):
                cluster = looser
        return cluster

    def _narrower(self, cluster: _Cluster) -> Iterator[_Cluster]:
        """Yield the cluster with each further test that keeps all failures and drops some pass."""
        for fact, values in self._values.items() if cluster.passing.size else ():
            bad, good = self._counts(fact, cluster.failing), self._counts(fact, cluster.passing)
            inside = [values[place] for place in np.flatnonzero(bad)]
            outside = [values[place] for place in np.flatnonzero((bad == 0) & (good > 0))]
            earlier = [each.condition for each in cluster.tests if each.fact == fact]
            for test in _separating(fact, inside, outside) if outside else ():
                clashes = any(
                    (each.excluded and test.condition.excluded)
                    or (each.modulo and test.condition.modulo)
                    for each in earlier
                )
                if not clashes and good @ self._mask(test) < len(cluster.passing):
                    passing = self._through((test,), cluster.passing)
                    yield self._cluster(cluster.failing, (*cluster.tests, test), passing)

    def _counts(self, fact: str, rows: Indices) -> Indices:
        return np.bincount(self._codes[fact][rows], minlength=len(self._values[fact]))

    def _mask(self, test: _Test) -> NDArray[np.bool_]:
        """Return whether the test holds for each of its fact's distinct values."""
        if test not in self._holds:
            self._holds[test] = np.array([*map(test.condition.holds, self._values[test.fact])])
        return self._holds[test]

    def _through(self, tests: tuple[_Test, ...], rows: Indices) -> Indices:
        for test in tests:
            rows = rows[self._mask(test)[self._codes[test.fact][rows]]]
        return rows


def _separating(fact: str, inside: list[Any], outside: list[Any]) -> Iterator[_Test]:
    """Yield tests that hold for all of `inside`. Both lists are sorted."""
    if len(inside) <= (8 if fact not in NUMERIC or fact.endswith("_dim") else 1):
        yield _one_of(fact, tuple(inside))
    if DEFAULTS.get(fact, ()) in outside and not isinstance(inside[0], bool):
        yield _none_of(fact, (DEFAULTS[fact],))
    if fact not in NUMERIC:
        yield _none_of(fact, tuple(outside))
        yield from (_none_of(fact, (value,)) for value in outside)
    elif None not in inside:
        numbers = [each for each in outside if each is not None]
        if below := [each for each in numbers if each < inside[0]]:
            yield _bounded(fact, low=_roundest(below[-1], inside[0]))
        if above := [each for each in numbers if each > inside[-1]]:
            yield _bounded(fact, high=_roundest(above[0], inside[-1]))
        for modulo in _MODULI if fact in _TILED else ():
            remainders = {each % modulo for each in inside}
            if len(remainders) == 1:
                yield _residue(fact, modulo, inside[0] % modulo)
            if 0 not in remainders:
                partial = Condition(excluded=Condition(modulo=modulo))
                yield _Test(fact, partial, _FIELD_BITS + 2 * _VALUE_BITS + 2)


def _roundest(passes: float, fails: float) -> float:
    """Return a round bound between the two values, or else the one that fails."""
    if isinstance(fails, int):
        for bit in range(24, 2, -1):
            bound = fails >> bit << bit if passes < fails else -(-fails >> bit) << bit
            if min(passes, fails) < bound < max(passes, fails):
                return bound
    return fails


def _one_of(fact: str, values: tuple[Any, ...]) -> _Test:
    # A size or an option is more often the cause than one value out of a wide range.
    each = 0 if isinstance(values[0], bool) else _VALUE_BITS * (2 if fact in NUMERIC else 1)
    return _Test(fact, Condition(values=values), _FIELD_BITS + each * len(values))


def _none_of(fact: str, values: tuple[Any, ...]) -> _Test:
    is_on = values == (DEFAULTS.get(fact, ()),) and values[0] in (None, "none", 0)
    bits = _FIELD_BITS + 1 + (0 if is_on else _VALUE_BITS * len(values))
    return _Test(fact, Condition(excluded=Condition(values=values)), bits)


def _bounded(fact: str, low: float | None = None, high: float | None = None) -> _Test:
    return _Test(fact, Condition(low=low, high=high), _FIELD_BITS + _VALUE_BITS)


def _residue(fact: str, modulo: int, remainder: int) -> _Test:
    condition = Condition(modulo=modulo, remainder=remainder)
    return _Test(fact, condition, _FIELD_BITS + 2 * _VALUE_BITS + 1)


def _bits(clusters: list[_Cluster]) -> float:
    return sum(each.bits for each in clusters)


def _mixed_bits(failing: float, passing: float) -> float:
    ways = math.lgamma(failing + passing + 1) - math.lgamma(failing + 1) - math.lgamma(passing + 1)
    return ways / math.log(2) + _PASSING_BITS * passing


def _predicate(tests: tuple[_Test, ...]) -> Predicate:
    conditions: dict[str, Condition] = {}
    for test in sorted(tests, key=lambda each: FACTS.index(each.fact)):
        parts = {key: x for key, x in vars(test.condition).items() if x != getattr(Condition, key)}
        conditions[test.fact] = dataclasses.replace(conditions.get(test.fact, Condition()), **parts)
    return Predicate(conditions)
