"""Sorting failures into causes, so that each is shrunk and reported once.

Two failures share a cause when they have the same symptom, and one needs every feature that the
other needs. That is a guess from outside the kernel: two faults may look like one, and one like
two. Every failure is stored either way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from attncheck.kernels.contract import Kernel
from attncheck.properties.autotuning import pins
from attncheck.properties.family import CHECKS
from attncheck.properties.triage.shrink import shrink
from attncheck.properties.triage.symptoms import Symptom
from attncheck.properties.triage.symptoms import symptom as symptom
from attncheck.properties.verdict.precision import common
from attncheck.properties.verdict.result import MOST_GISTS, UNREPEATED, Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import BaseCase, features_of

# A diagonal that is one off is the other alignment's, too, where the lengths differ by one.
_FINITE = {"wrong", "misaligned"}
_MISCALCULATED = {*_FINITE, "nan", "empty row"}
_FAINT = 2  # times the limit


@dataclass(eq=False)
class Cause:
    example: Result  # the smallest failure
    minimal: bool  # False if time ran out while it was shrunk
    fits: tuple[Arithmetic, ...] = ()  # the looser arithmetics that all its failures fit
    # Each way in which it has shown: a symptom, and the features that the symptom needed.
    forms: list[tuple[Symptom, frozenset[str]]] = field(default_factory=list)
    telling: list[BaseCase] = field(default_factory=list)  # the cases that changed `fits`


def likely_arithmetics(causes: Sequence[Cause]) -> list[Arithmetic]:
    return [looser for cause in causes for looser in cause.fits]


class Causes:
    """The causes found in one kernel. `check` runs a case, to see if it fails like another."""

    def __init__(
        self, kernel: Kernel, check: Callable[[BaseCase, Result], Result], found: list[Cause]
    ) -> None:
        self._kernel, self._check, self.found = kernel, check, found

    def plainest(self, failure: Result) -> Result:
        """Return the failure on plain values if it is wrong there. Extreme ones excuse anything."""
        if failure.kind != "imprecise" or {*likely_arithmetics(self.found)} & {*failure.fits}:
            return failure
        plain = self._kernel.changed(failure.case, {"values": "normal", "scale": None})
        result = self._check(plain, failure) if plain else failure
        return result if result.kind == "wrong" and result.failed else failure

    def explaining(self, failure: Result) -> Cause | None:
        """Return the cause that accounts for a failure. One that does not repeat never does."""
        for cause in self.found:
            if cause.example.repeats not in UNREPEATED and self._explains(cause, failure):
                if cause.fits and failure.fits:
                    self._refit(cause, failure)
                return cause
        # An error whose words are never the same would otherwise be a cause in every case.
        errors = (x for x in self.found if x.example.kind == failure.kind and failure.error_type)
        alike = [x for x in errors if x.example.error_type == failure.error_type]
        return alike[-1] if len(alike) >= MOST_GISTS else None

    def _refit(self, cause: Cause, failure: Result) -> None:
        """Make the cause's arithmetics fit one more failure, with as few shortcuts as will do."""
        if not {*cause.fits} & {*failure.fits}:
            again = [self._check(case, failure) for case in (cause.example.case, *cause.telling)]
            cause.telling.append(failure.case)
            if enough := tuple(x for x in failure.fits if all(x in each.fits for each in again)):
                cause.fits = enough
                return
        cause.fits = common(self._kernel.arithmetic, cause.fits, failure.fits)

    def shrunk(self, failure: Result, deadline: float) -> tuple[Result, bool]:
        return shrink(self._kernel, failure, lambda case: self._reproduce(case, failure), deadline)

    def add(self, example: Result, minimal: bool, fits: tuple[Arithmetic, ...]) -> Cause:
        """File a shrunk failure."""
        known = next((each for each in self.found if _related(each, example, minimal)), None)
        cause = known or Cause(example, minimal, fits)
        if known is None:
            self.found.append(cause)
        elif features_of(example.case) < features_of(cause.example.case):
            cause.example, cause.minimal = example, minimal
        cause.forms.append((symptom(example), features_of(example.case)))
        self.found[:] = [x for x in self.found if not (self._is_faint_echo(x) or self._is_blend(x))]
        return cause

    def _is_faint_echo(self, cause: Cause) -> bool:
        return any(_echoes(each, cause.example) for each in self.found if each is not cause)

    def _is_blend(self, cause: Cause) -> bool:
        """Return whether two other faults give it together, in a form that neither gives alone."""
        needs = features_of(cause.example.case)
        wrong = (x.example for x in self.found if x.example.kind == "wrong" and not x.example.trial)
        parts = [features for x in wrong if (features := features_of(x.case)) < needs]
        return cause.example.kind == "wrong" and bool(needs) and set().union(*parts) == needs

    def _reproduce(self, case: BaseCase, failure: Result) -> Result | None:
        result = self._check(case, failure)
        same = result.failed and symptom(result) == symptom(failure)
        if pins.is_pin(failure.trial) and result.trial != failure.trial:
            return None  # that configuration is not offered for this case
        return result if same and set(result.fits) >= set(failure.fits) else None

    def _explains(self, cause: Cause, failure: Result) -> bool:
        """Return whether the failure stays when it has only the features that the cause needs."""
        if _echoes(cause, failure):
            return True
        if failure.kind == "imprecise":
            return cause.example.kind == "imprecise" and bool(cause.fits) == bool(failure.fits)
        seen = symptom(failure)
        if seen[0] not in ("wrong", "nan") and seen == symptom(cause.example):
            return True
        for shown, needs in cause.forms:
            case = failure.case
            if shown != seen or not needs <= features_of(case):
                continue
            removals = CHECKS[self._kernel.op].removals
            for name in filter((features_of(case) - needs).__contains__, removals(case)):
                case = self._kernel.changed(case, removals(case).get(name, {})) or case
            if case == failure.case or self._reproduce(case, failure):
                return True
        return False


def _echoes(cause: Cause, failure: Result) -> bool:
    """Return whether it may be the cause's fault, seen faintly or from another side.

    A result that is only slightly wrong looks like a lack of accuracy, and may cross the limit only
    in a gradient or beside some feature. A fault that the comparison of values finds in one case is
    found by some trial in another.
    """
    example = cause.example
    if example.repeats in UNREPEATED:
        return False
    if failure.alone and not failure.variant:  # it has strides that no case describes
        shown = (each for each in (example.case, example.variant) if each)
        is_strided = any(x.startswith("layout") for each in shown for x in features_of(each))
        return is_strided and example.kind in ("wrong", "nan", "overwrite")
    if failure.broken == "dropout" and not example.trial:
        return example.tensor == "dropout"
    cases = filter(None, (failure.case, failure.variant))
    has_its_features = any(features_of(example.case) <= features_of(case) for case in cases)
    if failure.kind == "imprecise":
        return example.kind == "wrong" and has_its_features
    if example.tensor == "out" and _is_faint(example) and _is_faint(failure):
        has_more = features_of(failure.case) != features_of(example.case)
        return has_its_features and (has_more or failure.tensor != "out")
    if not failure.trial or example.trial or failure.tensor == "dropout":
        return False
    is_alike = {failure.kind, example.kind} <= {"wrong", "nan"}
    return has_its_features and (is_alike or symptom(failure)[:2] == symptom(example)[:2])


def _is_faint(failure: Result) -> bool:
    return failure.kind == "wrong" and not failure.trial and 1 < failure.load < _FAINT


def _related(cause: Cause, example: Result, minimal: bool) -> bool:
    if example.kind not in ("wrong", "nan"):
        return False
    needs = features_of(example.case)
    for shown, known in cause.forms:
        if shown[0] not in _MISCALCULATED or not (known <= needs or needs <= known):
            continue
        if shown[2] != symptom(example)[2]:
            continue
        if example.trial:
            return True
        shared, alike = len(known & needs), shown == symptom(example)
        # One fault can give NaN here and a wrong gradient there. Two common features say that it
        # is one fault, and so does the same single feature when both results are simply wrong.
        if shared > 1 or (shared and known == needs and {shown[0], symptom(example)[0]} <= _FINITE):
            return True
        # A fault that needs no feature says nothing of one that does.
        if alike and (shared or known == needs or not minimal):
            return True
    return False
