"""Choosing the cases with long keys. They are costly, so each should meet much that is new."""

import itertools
from collections.abc import Iterable

from attncheck.properties.family import Checks
from attncheck.reference.base_case import BaseCase
from attncheck.suites.combinations import labels_of

# What a case adds is divided by its cost to these powers in turn, or the longest would seldom win.
_THRIFTS = (0.7, 0.7, 0.1)
_WEIGHTS = {2: 60, 3: 1}  # of a length with one other thing, and with two


class LongCases:
    """It remembers which features, and pairs of them, each kind of length has met."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._met: set[tuple[str, ...]] = set()
        self._thrifts = itertools.cycle(_THRIFTS)

    def best_of(self, cases: Iterable[BaseCase]) -> BaseCase | None:
        """Return the case that adds most for its cost, and count it as drawn."""
        thrift = next(self._thrifts)

        def worth(case: BaseCase) -> float:
            gain = sum(_WEIGHTS[len(each)] for each in self._meetings(case) - self._met)
            return float(gain / self._checks.cost(case) ** thrift)

        if best := max(cases, key=worth, default=None):
            self._met |= self._meetings(best)
        return best

    def _meetings(self, case: BaseCase) -> set[tuple[str, ...]]:
        lengths, traits = self._checks.long_traits(case)
        others = sorted({*traits, *labels_of(case)})
        groups = [*itertools.combinations(others, 1), *itertools.combinations(others, 2)]
        return {(length, *group) for length in lengths for group in groups}
