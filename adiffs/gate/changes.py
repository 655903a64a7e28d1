"""Drift and weaker declarations, which block until the adiffs file accepts them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attncheck.adiffs.acceptance import Acceptance, Growth
from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.gate.drift import Drift, Pairs
from attncheck.adiffs.gate.finding import Finding, finding
from attncheck.reference.wording import listing

_REMEDY = "If this is intended, run `attncheck adiffs record RUN --baseline RUN --reason WHY`."


@dataclass(frozen=True)
class AcceptedChange:
    architecture: str
    kernel: str
    change: str
    reason: str


class Changes:
    """How one candidate is worse than its baseline, though no case fails for it."""

    def __init__(self, comparison: Comparison, drifts: Sequence[tuple[Pairs, Drift]]) -> None:
        self.comparison = comparison
        self._drifts = [(pairs, each) for pairs, each in drifts if pairs.comparison is comparison]
        self.weakenings = [each for each, accepted in comparison.weakenings if not accepted]
        self._growth = {
            pairs.tensor: Growth(
                mean=math.exp(pairs.log_ratio.mean()),
                largest=max(each.ratio for of, each in self._drifts if of is pairs),
            )
            for pairs, _ in self._drifts
        }
        #: The growth of each tensor that drifted, unless that was accepted.
        self.growth = {name: x for name, x in self._growth.items() if not self._accepting(name)}

    def findings(self) -> Iterator[Finding]:
        candidate = self.comparison.candidate
        if self.weakenings:
            headline = f"it now declares {listing([*map(str, self.weakenings)], most=20)}"
            yield finding(candidate, "weakened declaration", headline, [_REMEDY])
        if self.growth:
            found = [str(each) for _, each in self._drifts if each.tensor in self.growth]
            headline = f"{', '.join(self.growth)} less accurate than in the baseline"
            yield finding(
                candidate, "drift", headline, [*found, self.comparison.changed(), _REMEDY]
            )

    def accepted(self) -> Iterator[AcceptedChange]:
        where = self.comparison.candidate.architecture, self.comparison.candidate.kernel
        for weakening, acceptance in self.comparison.weakenings:
            if acceptance:
                yield AcceptedChange(*where, f"it declares {weakening}", acceptance.reason)
        for name, growth in self._growth.items():
            if acceptance := self._accepting(name):
                change = f"the error of {name} is up to {growth.largest:,.2f} times the baseline's"
                yield AcceptedChange(*where, change, acceptance.reason)

    def _accepting(self, tensor: str) -> Acceptance | None:
        about_it = (each for each in self.comparison.acceptances if tensor in each.drift)
        return next((x for x in about_it if x.drift[tensor].allows(self._growth[tensor])), None)
