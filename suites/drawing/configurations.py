"""The order in which a kernel that compiles meets its configurations."""

import itertools
from collections.abc import Iterable

from attncheck.kernels.contract import Kernel
from attncheck.reference.base_case import BaseCase
from attncheck.reference.choices import Choices
from attncheck.suites.combinations import possible_labels

_OF_TWO_FEATURES = 4  # times what another pair of settings counts


class Configurations:
    """It remembers the pairs of features, and of compiled settings, that earlier ones had."""

    def __init__(self, kernel: Kernel, choices: Choices) -> None:
        self._kernel, self._choices = kernel, choices
        self._met: set[tuple[str, ...]] = set()
        self.chosen: list[Choices] = []

    def add_best_of(self, cases: Iterable[BaseCase]) -> None:
        """Go on to the configuration, of those that the cases have, that adds the most pairs."""
        pairs = {case: self._pairs(case) for case in cases}

        def gain(case: BaseCase) -> int:
            return sum(weight for pair, weight in pairs[case].items() if pair not in self._met)

        if best := max(pairs, key=gain, default=None):
            self._met.update(pairs[best])
        self.chosen.append(self._like(best) if best else self._choices)

    def _like(self, case: BaseCase) -> Choices:
        return self._choices & self._kernel.configuration(case)

    def _pairs(self, case: BaseCase) -> dict[tuple[str, ...], int]:
        allowed = self._kernel.configuration(case).allowed
        settings = sorted(f"{name}={values[:2]}" for name, values in allowed.items())
        features = possible_labels(self._like(case))
        return {
            pair: weight
            for names, weight in ((settings, 1), (features, _OF_TWO_FEATURES))
            for pair in itertools.combinations_with_replacement(names, 2)
        }
