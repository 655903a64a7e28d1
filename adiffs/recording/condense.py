"""Condensing failures into few predicates that cover them and leave out the passing cases.

Many predicates separate a sample, and most of those are accidents. So this looks for the shortest
description, in bits: the entries, their conditions, and which cases within them pass after all.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck.adiffs.predicate import FACTS, Facts, Predicate
from attncheck.adiffs.recording.clues import (
    FIELD_BITS,
    Clue,
    cuts,
    needed_for,
    one_of,
    plainest,
    predicate_of,
    separating,
)

Indices = NDArray[np.intp]

MOST_PREDICATES = 6
_MOST_CONDITIONS = 7
_MOST_PASSING = 20_000  # a sample of this many serves for more
_MOST_LISTED = 8
_TOLERATED = 3  # passing cases for each failure
_ENTRY_BITS = 8.0
_SHOWN_BITS = 3.0  # for a clue that a shrunk case has shown already
_STEADY = 0.25  # the share of faults that show in every one of their cases
_LISTED_BY = ("seq_q", "seq_k", "seed")
_shape_of = itemgetter(*(n for n, fact in enumerate(FACTS) if fact not in ("values", "seed")))


@dataclass(frozen=True)
class _Cluster:
    failing: Indices
    clues: tuple[Clue, ...]
    passing: Indices  # those that the clues let in
    bits: float


def condense(
    failing: list[Facts], passing: list[Facts], shrunk: Collection[int] = ()
) -> list[tuple[Predicate, list[int]]]:
    """Return each predicate with the indices of its failures. The largest comes first.

    `shrunk` has the indices of the failures that were not drawn, but shrunk from others.
    """
    sample = _Sample(failing, passing[:: len(passing) // _MOST_PASSING + 1], shrunk)
    clusters = sample.needed([*map(sample.narrowed, sample.merged(sample.split()))])
    return [(predicate_of(each.clues), each.failing.tolist()) for each in clusters]


def is_a_list(predicate: Predicate) -> bool:
    """Return whether the predicate only lists its failures, since nothing showed their cause."""
    return "seed" in predicate.conditions


class _Sample:
    def __init__(self, failing: list[Facts], passing: list[Facts], shrunk: Collection[int]) -> None:
        self._failing = np.arange(len(failing))
        self._passing = np.arange(len(failing), len(failing) + len(passing))
        # Cases that differ only in their values, and end alike, are one piece of evidence.
        shapes = [(n, _shape_of(x)) for n, rows in enumerate((failing, passing)) for x in rows]
        copies = Counter(shape for row, shape in enumerate(shapes) if row not in shrunk)
        # A shrunk case was made to fail, so it says nothing of how often cases do.
        self._weights = np.array([x not in shrunk and 1 / copies[y] for x, y in enumerate(shapes)])
        self._codes: dict[str, Indices] = {}
        self._values: dict[str, list[Any]] = {}
        self._descriptions: dict[bytes, _Cluster] = {}
        self._holds: dict[Clue, NDArray[np.bool_]] = {}
        for fact, given in zip(FACTS, zip(*failing, *passing, strict=True), strict=True):
            values = sorted(set(given), key=lambda value: (value is not None, value))
            if fact in _LISTED_BY or len(values) > 1:
                places = {value: place for place, value in enumerate(values)}
                self._codes[fact] = np.array([places[value] for value in given], np.intp)
                self._values[fact] = values
        self._facts = [fact for fact in self._values if fact != "seed"]
        self._plainest = plainest(self._values)
        # Shrinking resets the seed last. If it did not, it ran out of time or the failure is rare.
        self._shrunk = [row for row in shrunk if self._seen("seed", np.array([row])) == [0]]

    def split(self) -> list[_Cluster]:
        """Take the densest region of failures, then that of the rest, and so on."""
        clusters: list[_Cluster] = []
        left = self._failing
        while left.size:
            taken = self._densest(left) if len(clusters) < 2 * MOST_PREDICATES else left
            clues = self._described(taken).clues
            taken = self._through(clues, left) if clues else taken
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
            shared = self._through(other.clues, rows)
            joined.append(self._adopting(other, shared))
            rows = np.setdiff1d(rows, shared)
        return [*joined, self._described(rows)] if rows.size else joined

    def narrowed(self, cluster: _Cluster) -> _Cluster:
        """Add what a shrunk case shows. If most cases would still be let in, list the failures."""
        failures = self._weights[cluster.failing].sum()
        if failures < 1.5:  # any single case is unusual in some way
            cluster = self._with(cluster.failing, ())
        named = {each.fact for each in cluster.clues}
        shown = tuple(each for each in self._shown(cluster.failing) if each.fact not in named)
        narrow = self._with(cluster.failing, cluster.clues + shown)
        # A fault that comes and goes also stops shrinking at features that it does not need. So
        # it is believed if nothing passes there, or if little does and nothing else is known.
        tolerated = _TOLERATED * max(failures, 1) * self._is_broad(cluster)
        cluster = narrow if len(narrow.passing) <= tolerated else cluster
        if not self._is_broad(cluster) or failures > min(_MOST_LISTED, 2 * len(cluster.passing)):
            return cluster
        seen = {fact: self._seen(fact, cluster.failing) for fact in _LISTED_BY}
        listed = (one_of(fact, (*each,)) for fact, each in seen.items() if None not in each)
        return self._with(cluster.failing, tuple(listed))

    def _is_broad(self, cluster: _Cluster) -> bool:
        return len(cluster.passing) > len(self._passing) / 2

    def _kept(self, failing: Indices) -> dict[str, Any]:
        """Return the values that shrinking these failures could not make any plainer."""
        rows = np.intersect1d(self._shrunk, failing).astype(np.intp)
        seen = {fact: self._seen(fact, rows) for fact in self._plainest} if rows.size else {}
        return {fact: each[0] for fact, each in seen.items() if self._plainest[fact] not in each}

    def _shown(self, failing: Indices) -> list[Clue]:
        """Return what the shrunk cases need, as far as all the failures agree."""
        needs = filter(None, itertools.starmap(needed_for, self._kept(failing).items()))
        return [x for x in needs if len(self._through((x,), failing)) == len(failing)]

    def needed(self, clusters: list[_Cluster]) -> list[_Cluster]:
        """Return the clusters, largest first, without any whose failures the others cover."""
        for number, cluster in enumerate(clusters):
            others = clusters[:number] + clusters[number + 1 :]
            shares = [self._through(each.clues, cluster.failing) for each in others]
            if shares and np.isin(cluster.failing, np.concatenate(shares)).all():
                return self.needed([*map(self._adopting, others, shares)])
        return sorted(clusters, key=lambda each: -len(each.failing))

    def _adopting(self, cluster: _Cluster, failing: Indices) -> _Cluster:
        return self._cluster(np.union1d(cluster.failing, failing), cluster.clues, cluster.passing)

    def _with(self, failing: Indices, clues: tuple[Clue, ...]) -> _Cluster:
        return self._cluster(failing, clues, self._through(clues, self._passing))

    def _cluster(self, failing: Indices, clues: tuple[Clue, ...], passing: Indices) -> _Cluster:
        mixed = _mixed_bits(self._weights[failing].sum(), self._weights[passing].sum())
        return _Cluster(failing, clues, passing, _ENTRY_BITS + sum(x.bits for x in clues) + mixed)

    def _densest(self, failing: Indices) -> Indices:
        """Narrow by whichever clue gains the most, though it drops failures. This is FOIL."""
        passing = self._passing
        while passing.size:
            best, gain = None, 0.0
            purity = math.log2(len(failing) / (len(failing) + len(passing)))
            for fact in self._facts:
                bad, good = self._counts(fact, failing), self._counts(fact, passing)
                for clue in cuts(fact, self._seen(fact, failing)):
                    kept, admitted = bad @ self._mask(clue), good @ self._mask(clue)
                    score = kept and kept * (math.log2(kept / (kept + admitted)) - purity)
                    if score - clue.bits > gain:
                        best, gain = clue, float(score - clue.bits)
            if best is None:
                break
            failing, passing = self._through((best,), failing), self._through((best,), passing)
        return failing

    def _described(self, failing: Indices) -> _Cluster:
        """Return the cluster with the shortest description that keeps all of these failures."""
        if known := self._descriptions.get(failing.tobytes()):
            return known
        cluster = self._cluster(failing, (), self._passing)
        while len(cluster.clues) < _MOST_CONDITIONS:
            best = min(self._narrower(cluster), key=lambda each: each.bits, default=cluster)
            if best.bits >= cluster.bits:
                break
            cluster = best
        return self._descriptions.setdefault(failing.tobytes(), self._pruned(cluster))

    def _pruned(self, cluster: _Cluster) -> _Cluster:
        """Drop the clues that later ones made needless."""
        for clue in sorted(cluster.clues, key=lambda each: -each.bits):
            looser = self._with(cluster.failing, tuple(x for x in cluster.clues if x != clue))
            cluster = min(looser, cluster, key=lambda each: each.bits)
        return cluster

    def _narrower(self, cluster: _Cluster) -> Iterator[_Cluster]:
        """Yield the cluster with each further clue that keeps all failures and drops some pass."""
        for clue in self._candidates(cluster):
            clashes = any(
                (each.excluded and clue.condition.excluded)
                or (each.modulo and clue.condition.modulo)
                for each in (x.condition for x in cluster.clues if x.fact == clue.fact)
            )
            passing = self._through((clue,), cluster.passing)
            if not clashes and len(passing) < len(cluster.passing):
                yield self._cluster(cluster.failing, (*cluster.clues, clue), passing)

    def _candidates(self, cluster: _Cluster) -> Iterator[Clue]:
        """Yield clues that all the failures meet. Those that a shrunk case points to cost less."""
        yield from (dataclasses.replace(x, bits=_SHOWN_BITS) for x in self._shown(cluster.failing))
        kept = self._kept(cluster.failing)
        for fact in self._facts if cluster.passing.size else ():
            inside = self._seen(fact, cluster.failing)
            outside = [
                *itertools.filterfalse({*inside}.__contains__, self._seen(fact, cluster.passing))
            ]
            for clue in separating(fact, inside, outside) if outside else ():
                is_shown = fact in kept and not clue.condition.holds(self._plainest[fact])
                saved = (FIELD_BITS - _SHOWN_BITS) * is_shown
                yield dataclasses.replace(clue, bits=clue.bits - saved)

    def _seen(self, fact: str, rows: Indices) -> list[Any]:
        """Return the distinct values of the fact in these rows, sorted."""
        return [self._values[fact][place] for place in np.flatnonzero(self._counts(fact, rows))]

    def _counts(self, fact: str, rows: Indices) -> Indices:
        return np.bincount(self._codes[fact][rows], minlength=len(self._values[fact]))

    def _mask(self, clue: Clue) -> NDArray[np.bool_]:
        """Return whether the clue holds for each of its fact's distinct values."""
        if clue not in self._holds:
            self._holds[clue] = np.array([*map(clue.condition.holds, self._values[clue.fact])])
        return self._holds[clue]

    def _through(self, clues: tuple[Clue, ...], rows: Indices) -> Indices:
        for clue in clues:
            rows = rows[self._mask(clue)[self._codes[clue.fact][rows]]]
        return rows


def _bits(clusters: list[_Cluster]) -> float:
    return sum(each.bits for each in clusters)


def _mixed_bits(failing: float, passing: float) -> float:
    """Return the bits that tell which cases fail, if either all do or each has the same chance."""
    if not passing:
        return -math.log2(_STEADY)
    # That chance is unknown, and more often small than large: it is drawn from Beta(1/2, 1).
    ways = math.lgamma(failing + passing + 1.5) - math.lgamma(failing + 0.5)
    return (ways - math.lgamma(passing + 1)) / math.log(2) + 1 - math.log2(1 - _STEADY)
