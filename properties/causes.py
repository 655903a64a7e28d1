"""Sorting failures into causes, so that each is shrunk and reported once.

Two failures share a cause when they have the same symptom, and one needs no feature that the
other lacks. That is a guess from outside the kernel: two faults may look like one, and one like
two. Every failure is stored either way.
"""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attncheck.kernels.contract import Kernel
from attncheck.properties.result import Result
from attncheck.properties.shrink import FEATURES, changed, features_of, shrink, without
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case

Symptom = tuple[str | None, ...]


@dataclass
class Cause:
    example: Result  # the smallest failure
    minimal: bool  # False if time ran out while it was shrunk
    fits: tuple[Arithmetic, ...]  # the looser arithmetics that all its failures fit
    count: int = 1


def symptom(failure: Result) -> Symptom:
    if failure.kind == "error":
        return ("error", re.sub(r"\d+|'[^']*'", "", failure.message.partition("\n")[0])[:80])
    if failure.kind == "imprecise":
        return ("imprecise",)
    if failure.in_empty_row:
        return ("empty row", failure.tensor)
    gradient = failure.tensor in ("dq", "dk", "dv")
    return (failure.kind, "gradients" if gradient else failure.tensor)


class Causes:
    """The causes found in one kernel. `check` runs a case on it, trying some suspects first."""

    def __init__(
        self, kernel: Kernel, check: Callable[[Case, Sequence[Arithmetic]], Result]
    ) -> None:
        self._kernel, self._check = kernel, check
        self.found: list[Cause] = []

    @property
    def suspects(self) -> list[Arithmetic]:
        return [looser for cause in self.found for looser in cause.fits]

    def add(self, failure: Result, deadline: float) -> tuple[Cause, bool]:
        """The failure's cause, and whether that has a new example."""
        alike = [cause for cause in self.found if symptom(cause.example) == symptom(failure)]
        for cause in alike:
            if self._explains(cause, failure, deadline):
                cause.count += 1
                cause.fits = tuple(each for each in cause.fits if each in failure.fits)
                return cause, False

        def reproduce(case: Case) -> Result | None:
            result = self._reproduce(case, failure)
            # The example must go on telling the arithmetics apart as well as the original did.
            return result if result and set(result.fits) >= set(failure.fits) else None

        example, minimal = shrink(self._kernel, failure, reproduce, deadline)
        needs = features_of(example.case)
        for cause in alike if failure.kind != "imprecise" else ():
            known = features_of(cause.example.case)
            simpler = needs < known and bool(needs)
            if simpler or needs == known or (known < needs and (known or not minimal)):
                cause.count += 1
                if simpler:
                    cause.example, cause.minimal = example, minimal
                return cause, simpler
        self.found.append(Cause(example, minimal, failure.fits))
        return self.found[-1], True

    def _reproduce(self, case: Case, failure: Result) -> Result | None:
        result = self._check(case, failure.fits)
        return result if result.failed and symptom(result) == symptom(failure) else None

    def _explains(self, cause: Cause, failure: Result, deadline: float) -> bool:
        if failure.kind == "imprecise":
            return bool(set(cause.fits) & set(failure.fits))
        if failure.kind not in ("wrong", "nan") or failure.in_empty_row:
            return True
        if time.monotonic() >= deadline:
            return True  # there is no time to find out, and an unshrunk twin would only be noise
        needs, case = features_of(cause.example.case), failure.case
        if not needs <= features_of(case):
            return False
        for feature in FEATURES:
            if feature not in needs and feature in features_of(case):
                case = changed(self._kernel, case, without(case, feature)) or case
        return case == failure.case or self._reproduce(case, failure) is not None
