"""Choosing the cases with long keys. They are costly, so each should meet much that is new."""

import itertools
from collections.abc import Collection, Iterable

from attncheck.properties.family import Checks
from attncheck.reference.base_case import BaseCase
from attncheck.suites.combinations import labels_of

# What a case adds is divided by its cost to these powers in turn, or the longest would seldom win.
_THRIFTS = (0.7, 0.7, 0.1)
_RAREST, _RARE_WEIGHT = 5, 5000
_WEIGHTS = {2: 60, 3: 1}  # of a length with one other thing, and with two


class LongCases:
    """It remembers which features, and pairs of them, each kind of length has met."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._met: set[tuple[str, ...]] = set()
        self._with_the_longest: set[str] = set()
        self._thrifts = itertools.cycle(_THRIFTS)

    def best_of(self, cases: Iterable[BaseCase], rare: Collection[str] = ()) -> BaseCase | None:
        """Return the case that adds most for its cost, and count it as drawn.

        It counts for far more if it brings one of the `rare` features to the longest keys.
        """
        thrift = next(self._thrifts)

        def worth(case: BaseCase) -> float:
            new = self._meetings(case) - self._met
            gain = sum(_WEIGHTS[len(each)] for each in new)
            if self._checks.is_longest(case):
                gain += _RARE_WEIGHT * len(labels_of(case) & {*rare} - self._with_the_longest)
            return float(gain / self._checks.cost(case) ** thrift)

        if best := max(cases, key=worth, default=None):
            self._met |= self._meetings(best)
            if self._checks.is_longest(best):
                self._with_the_longest |= labels_of(best)
        return best

    def rarest(self, labels: Iterable[str]) -> list[str]:
        """Return a few of those features that have not yet met the longest keys."""
        return [each for each in labels if each not in self._with_the_longest][:_RAREST]

    def _meetings(self, case: BaseCase) -> set[tuple[str, ...]]:
        lengths, traits = self._checks.long_traits(case)
        others = sorted({*traits, *labels_of(case)})
        groups = [*itertools.combinations(others, 1), *itertools.combinations(others, 2)]
        return {(length, *group) for length in lengths for group in groups}
