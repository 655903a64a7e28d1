"""What a check returns: its verdict, and each tensor's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

from attncheck.properties.verdict.result import STATUSES, Result
from attncheck.reference.case import Case
from attncheck.reference.family import FAMILIES

_GRAVITY = ("uninformative", "pass", "known", "fail")


@dataclass(frozen=True, kw_only=True)
class TensorReport:
    """One result of the kernel, such as out or dq. Its figures are NaN if it could not be read."""

    verdict: str  # pass, fail, known or uninformative
    label: str | None  # of a failure: wrong, imprecise, nan, or another of its kinds
    case: Case
    # In sigmas:
    worst: float = math.nan
    rms: float = math.nan
    mean: float = math.nan
    load: float = math.nan  # the largest share of a limit that those use
    error: float = math.nan  # the largest, as a plain number
    # The worst element:
    place: dict[str, int] = field(default_factory=dict)
    got: float = math.nan
    expected: float = math.nan
    allowed: float = math.nan


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What `check` found. Printing it gives what the command prints."""

    counts: dict[str, int]  # cases by status
    failures: list[Case]  # the smallest case of each cause
    passed: bool  # every kernel was tested, and none failed
    text: str
    #: Each from a case in which it failed, or else from the one where it came nearest to that.
    tensors: dict[str, TensorReport] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Result, text: str, *, is_complete: bool = True) -> "Report":
        """Return the report on one case. It passes only if all that was asked for was done."""
        return cls(
            counts={status: int(status == result.status) for status in STATUSES},
            failures=[cast(Case, result.case)] * result.failed,
            passed=result.status == "pass" and is_complete,
            text=text,
            tensors=tensors_of([result]),
        )

    def __repr__(self) -> str:
        return self.text


def tensors_of(results: Iterable[Result]) -> dict[str, TensorReport]:
    """Return the gravest that the results say of each tensor."""
    found: dict[str, list[TensorReport]] = {}
    for result in results:
        for name in dict.fromkeys([*result.measurements, *filter(None, [result.tensor])]):
            found.setdefault(name, []).append(_tensor(result, name))
    return {
        name: max(each, key=lambda x: (_GRAVITY.index(x.verdict), x.load))
        for name, each in found.items()
    }


def _tensor(result: Result, name: str) -> TensorReport:
    case, measured = cast(Case, result.case), result.measurements.get(name)
    verdict, label = "known" if result.status == "known" else "fail", result.kind
    if measured is None:
        return TensorReport(verdict=verdict, label=label, case=case)
    if measured.passed and name != result.tensor:
        verdict, label = "pass" if measured.informative else "uninformative", None
    elif label == "nan" and math.isfinite(measured.got):  # the NaN is in another tensor
        label = "wrong"
    axes = FAMILIES[case.schema.op].results[name].axes
    return TensorReport(
        verdict=verdict,
        label=label,
        case=case,
        worst=measured.worst,
        rms=measured.rms,
        mean=measured.mean,
        load=measured.load,
        error=measured.max_abs_error,
        place=dict(zip(axes, measured.index, strict=False)),
        got=measured.got,
        expected=measured.expected,
        allowed=measured.allowed,
    )
