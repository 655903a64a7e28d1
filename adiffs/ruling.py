"""Whether entries cover a failure. Runs, the gate and the reports all ask here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.predicate import facts_of
from attncheck.properties.verdict.measurement import WORST_LIMIT, Measurement
from attncheck.properties.verdict.result import Result

# A gap's figures are the largest of a sample, so another sample may be somewhat larger.
GAP_MARGIN = 1.25
# No gap covers an error of over _FAR sigmas that is also this share of the tensor's largest value.
_FAR, _GROSS_SHARE, _GROSS_SHARE_ONE_WAY = 20.0, 0.9, 1 / 16
_MANY_ELEMENTS = 2.0  # the limit of the mean falls below this from 9 independent errors


@dataclass(frozen=True)
class Ruling:
    #: known, unaccepted (known, by a defect that is not accepted), grown (past a gap), or new.
    outcome: str
    #: The entries that cover some part of the failure.
    entries: tuple[Entry, ...] = ()
    #: What they leave: the symptom of each tensor, or under None that of the whole call.
    left: tuple[tuple[str | None, str], ...] = ()
    #: The gaps that would cover what is left, if it were smaller.
    outgrown: tuple[Entry, ...] = ()

    @property
    def is_slight(self) -> bool:
        """Whether a gap could cover what is left."""
        return all(symptom == "imprecise" for _, symptom in self.left)

    @property
    def has_defect(self) -> bool:
        return not all(entry.is_gap for entry in self.entries)

    @property
    def covered(self) -> bool:
        return not self.left


def rule(failure: Result, entries: Sequence[Entry]) -> Ruling:
    """Rule on a failure, given the entries for its kernel and toolchain. Each tensor needs one."""
    # A trial that gives the kernel another case can meet that case's known problem.
    facts = [facts_of(x, failure.empty_rows) for x in (failure.case, failure.variant) if x]
    near = [x for x in entries if x.is_about(failure.trial) and any(map(x.when.holds, facts))]
    near.sort(key=lambda x: (x.blocks, -len(x.when.conditions)))  # the narrowest gets the credit
    symptoms = _symptoms(failure)
    if not near:
        return Ruling("new", left=tuple(symptoms.items()))
    defects = {
        tensor: next((x for x in near if _is_defect(x, tensor, symptom, failure)), None)
        for tensor, symptom in symptoms.items()
    }
    # A wrong answer is never a tolerance. But one wrong tensor makes the whole case wrong, so
    # beside a known defect the others are judged by their size alone.
    beside_a_defect = any(defects.values())
    used, left, outgrown = [], [], []
    for tensor, symptom in symptoms.items():
        gaps = [x for x in near if x.is_gap and tensor in x.tensors and symptom != "nan"]
        measured, gap = failure.measurements.get(str(tensor)), None
        slight = symptom == "imprecise" or (beside_a_defect and not defects[tensor])
        if measured and slight and not is_gross(measured):
            sized = ((x, under_budget(failure, str(tensor), x.budget)) for x in gaps)
            gap = next((x for x, size in sized if is_within(size, x.error[str(tensor)])), None)
        if entry := gap or defects[tensor]:
            used.append(entry)
        else:
            left.append((tensor, symptom))
            outgrown.append(gaps[0] if gaps and measured else None)
    covering = _distinct(used)
    if not left:
        return Ruling("unaccepted" if any(x.blocks for x in covering) else "known", covering)
    grown = _distinct([each for each in outgrown if each])
    return Ruling("grown" if all(outgrown) else "new", covering, tuple(left), grown)


def is_gross(measured: Measurement) -> bool:
    """Return whether it is too far off for a rounding, whatever a loose arithmetic allows."""
    if measured.worst <= _FAR:
        return False
    share = measured.max_abs_error / (measured.max_abs_value or math.inf)
    # With many elements, roundings do not all push one way, as a wrong factor does.
    one_way = measured.mean_limit < _MANY_ELEMENTS and abs(measured.mean) > 0.7 * measured.rms
    return share > (_GROSS_SHARE_ONE_WAY if one_way else _GROSS_SHARE)


def under_budget(failure: Result, tensor: str, version: int) -> Measurement:
    """Return the tensor's measurement in the sigmas of that budget version, if they were stored."""
    figures: dict[str, Any] = failure.earlier.get(version, {}).get(tensor, {})
    return (
        replace(failure.measurements[tensor], **figures)
        if figures
        else failure.measurements[tensor]
    )


def figures_of(measured: Measurement) -> dict[str, float]:
    in_sigmas = {"worst": measured.worst, "rms": measured.rms, "mean": abs(measured.mean)}
    return in_sigmas | {"absolute": measured.max_abs_error}


def is_within(measured: Measurement, gap: Mapping[str, float]) -> bool:
    found = figures_of(measured)
    if found["absolute"] <= GAP_MARGIN * gap.get("absolute", -1):
        return True
    limits = {"worst": WORST_LIMIT, "rms": measured.rms_limit, "mean": measured.mean_limit}
    return all(found[key] <= max(x, GAP_MARGIN * gap.get(key, 0)) for key, x in limits.items())


def _symptoms(failure: Result) -> dict[str | None, str]:
    def of(measured: Measurement) -> str:
        if not math.isfinite(measured.got):
            return "nan"
        return "imprecise" if failure.kind == "imprecise" and not is_gross(measured) else "wrong"

    by_tensor: dict[str | None, str] = {
        name: of(measured) for name, measured in failure.measurements.items() if not measured.passed
    }
    return by_tensor or {failure.tensor: str(failure.kind)}


def _is_defect(entry: Entry, tensor: str | None, symptom: str, failure: Result) -> bool:
    # Where a wrong result is only slightly wrong, it looks like a lack of accuracy.
    if {"imprecise": "wrong"}.get(symptom, symptom) not in entry.symptoms:
        return False
    if symptom in ("imprecise", "wrong", "nan"):
        return tensor in entry.tensors
    return entry.message.lower() in failure.message.lower()


def _distinct(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    return tuple({entry.name: entry for entry in entries}.values())
