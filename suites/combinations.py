"""Which pairs and triples of features some cases have reached. Many faults need three at once."""

import itertools
from collections import Counter
from collections.abc import Iterable

from attncheck.reference.base_case import BaseCase, features_of
from attncheck.reference.choices import Choices
from attncheck.reference.family import SCHEMAS


def labels_of(case: BaseCase) -> set[str]:
    return {case.schema.labels[name] for name in features_of(case)}


def possible_labels(choices: Choices) -> list[str]:
    def may_be_on(name: str) -> bool:
        return any(x != choices.schema.off[name] for x in choices.allowed.get(name, [...])[:2])

    return sorted({label for name, label in choices.schema.labels.items() if may_be_on(name)})


class Combinations:
    def __init__(self, labels: Iterable[str]) -> None:
        """Those that no case can have are left out."""
        self.labels = sorted(labels)
        apart = [{*pair} for schema in SCHEMAS for pair in schema.exclusive]
        every = (each for n in (2, 3) for each in itertools.combinations(self.labels, n))
        self.missing = {x for x in every if not any(pair.issubset(x) for pair in apart)}
        self._totals = Counter(map(len, self.missing))

    def add(self, labels: set[str]) -> None:
        if len(self.missing) < 50:  # quicker, and the usual state of a long run
            self.missing -= {each for each in self.missing if labels.issuperset(each)}
        else:
            for size in (2, 3):
                self.missing.difference_update(itertools.combinations(sorted(labels), size))

    def reached(self, size: int) -> tuple[int, int]:
        """Return how many combinations of this size were reached, and how many there are."""
        total = self._totals[size]
        return total - sum(len(each) == size for each in self.missing), total

    def unreached(self) -> list[str]:
        """Return the missing pairs, and the triples that are not missing for want of a pair."""
        return [
            " + ".join(each)
            for each in sorted(self.missing, key=lambda each: (len(each), each))
            if len(each) == 2 or self.missing.isdisjoint(itertools.combinations(each, 2))
        ]

    def summary(self) -> dict[str, object]:
        pairs, triples = self.reached(2), self.reached(3)
        return {"pairs": pairs, "triples": triples, "not_reached": self.unreached()}

    def __str__(self) -> str:
        text = "{:,} of {:,} pairs of features".format(*self.reached(2))
        if len(self.labels) > 2:
            text += " and {:,} of {:,} triples".format(*self.reached(3))
        if missing := self.unreached():
            text += f"; not {', '.join(missing[:3])}{' and others' if missing[3:] else ''}"
        return text
