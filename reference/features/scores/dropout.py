"""Dropout. The kernel draws the mask, and the reference gets it as `Problem.keep`."""

from typing import Any

from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Feature, Keywords
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem

# Reading the mask takes one call for each `value_dim` keys. A case may take so many, and a trial:
_MOST_CALLS, _MOST_CALLS_IN_A_TRIAL = 32, 8


class Dropout(Feature):
    field, name, percent, toggled = "dropout_p", "dropout", 15, (0.5, 0.1, 0)
    favoured = when_on = (0.5, 0.1, 0.17, 0.9)
    fused, miniature = True, 0.25

    def keywords(self) -> Keywords:
        return {"dropout_p": [("seed",)], "seed": []}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {"dropout_p": problem.case.dropout_p, "seed": problem.case.seed}

    def suits(self, pick: Picker, case: Case) -> bool:
        return case.max_k <= _MOST_CALLS * case.value_dim

    def toggles(self, case: Case) -> list[Changes]:
        return super().toggles(case) * (case.max_k <= _MOST_CALLS_IN_A_TRIAL * case.value_dim)

    def elements(self, case: Case) -> int:
        return case.scores * 2
