"""What a watch has found so far. It grows with the layers of a model, and not with their calls."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from attncheck.properties.verdict.measurement import HeatMap
from attncheck.properties.verdict.result import Nearest, Result
from attncheck.running.report import Report
from attncheck.watching.places import Place

PHASES = ("forward", "decode", "backward")
_MOST_REASONS = 20


class When(NamedTuple):
    """One pass of one call."""

    place: Place
    step: int  # how many calls that place had made before
    backend: str
    phase: str
    shape: str


@dataclass(kw_only=True)
class Row:
    """The calls that one layer made to one backend, in one phase."""

    model: str
    layer: str
    backend: str
    phase: str  # forward, decode (one query for each sequence) or backward
    calls: int = 0
    checked: int = 0
    failed: int = 0
    error: float = math.nan  # the largest in any checked call, over the tensor's largest value
    # Of the first call that failed, or else of the one that came nearest to that:
    step: int | None = None
    shape: str = ""
    sigma: float = math.nan  # of its worst element
    load: float = math.nan  # the largest share of a limit that it used
    label: str | None = None  # wrong, imprecise or nan


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The first call that failed in a row."""

    model: str
    layer: str
    backend: str
    phase: str
    step: int
    report: Report
    saved: Path | None = None
    heat_map: HeatMap | None = field(default=None, repr=False)


@dataclass
class Notice:
    """Something that is no failure, and that the reader should know."""

    first: When
    figure: float  # the largest
    calls: int = 0


class Record:
    def __init__(self) -> None:
        self.rows: dict[tuple[Place, str, str], Row] = {}
        self.failures: list[Failure] = []
        self.not_judged: Counter[tuple[str, str]] = Counter()  # by entry point and reason
        self.notices: dict[str, Notice] = {}  # by their sentence, which has a place for the figure
        self.nearest = Nearest()
        self.left_out = 0  # calls in layers that were not chosen
        self.sampled = 0  # checks that took part of their call
        self.lacking: Counter[str] = Counter()  # checks of a backward pass without each gradient

    @property
    def checked(self) -> int:
        return sum(row.checked for row in self.rows.values())

    @property
    def failed(self) -> int:
        return sum(row.failed for row in self.rows.values())

    def row(self, when: When) -> Row:
        if (key := (when.place, when.backend, when.phase)) not in self.rows:
            model, layer = when.place
            self.rows[key] = Row(model=model, layer=layer, backend=when.backend, phase=when.phase)
        row = self.rows[key]
        row.shape = row.shape or when.shape
        return row

    def add(self, when: When, result: Result) -> None:
        row, measured = self.row(when), result.measurements.values()
        if not row.failed and (result.failed or not result.load <= row.load):
            row.step, row.shape, row.label = when.step, when.shape, result.kind
            row.sigma, row.load = max(each.worst for each in measured), result.load
        self.nearest.add(result)
        row.checked += 1
        row.failed += result.failed
        if not (error := relative_error(result)) <= row.error:
            row.error = error

    def skip(self, name: str, reason: str) -> None:
        is_listed = (name, reason) in self.not_judged or len(self.not_judged) < _MOST_REASONS
        self.not_judged[(name, reason) if is_listed else ("others", "for other reasons")] += 1

    def notice(self, when: When, sentence: str, figure: float = 0) -> None:
        notice = self.notices.setdefault(sentence, Notice(when, figure))
        notice.figure, notice.calls = max(notice.figure, figure), notice.calls + 1


def relative_error(result: Result) -> float:
    """Return the largest error of a tensor over its largest value. NaN counts as infinite."""
    telling = (x for x in result.measurements.values() if x.informative or not x.passed)
    shares = (x.max_abs_error / x.max_abs_value if x.max_abs_value else math.inf for x in telling)
    return max((math.inf if math.isnan(each) else each for each in shares), default=0.0)
