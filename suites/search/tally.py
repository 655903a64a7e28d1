"""What a run has found out about one kernel so far. It does not grow with the number of cases."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from attncheck.kernels.contract import Kernel
from attncheck.properties.selection import property_of, unmet
from attncheck.properties.triage.causes import Cause
from attncheck.properties.verdict.result import STATUSES, TESTED, Nearest, Result
from attncheck.properties.verdict.tested import Extent, is_accurate, owed, why_untested
from attncheck.reference.base_case import BaseCase
from attncheck.suites.claims import declarations, unreached, untried_promises
from attncheck.suites.combinations import Combinations, labels_of
from attncheck.suites.runs.paths import PathNumbers, Paths

_MOST_REASONS = 200


@dataclass(eq=False)
class Tally:
    kernel: Kernel
    combinations: Combinations
    counts: Counter[str] = field(default_factory=Counter)  # by status
    causes: list[Cause] = field(default_factory=list)
    tensors: Counter[str] = field(default_factory=Counter)  # informative checks of each
    reasons: Counter[str] = field(default_factory=Counter)  # why cases were not run
    ran_out: Counter[str] = field(default_factory=Counter)  # of memory: the kernel or the harness
    references: Counter[str] = field(default_factory=Counter)  # cases fused, and shared
    fallbacks: Counter[str] = field(default_factory=Counter)  # of the reference
    retried: Counter[str] = field(default_factory=Counter)  # cases run again, by the reason
    tighter: Counter[bool] = field(default_factory=Counter)  # cases by their `fits_tighter`
    features: set[str] = field(default_factory=set)  # of the cases that were tested
    unchecked: Counter[tuple[str, str]] = field(default_factory=Counter)  # by result and reason
    properties: Counter[str] = field(default_factory=Counter)  # cases that each was tried on
    asked: Sequence[str] = ()  # properties that were chosen by name
    by_suite: bool = False  # the suite chose them, and not the command
    #: For each entry: how many cases it covered, and the smallest.
    known: dict[str, tuple[int, BaseCase]] = field(default_factory=dict)
    sound: int = 0  # cases that passed, or were within a known gap
    probes: int = 0  # cases that were tried near a limit, and did not fail
    paths: Paths = field(default_factory=Paths)
    path_numbers: PathNumbers = field(default_factory=PathNumbers)  # in the run folder
    steered: int = 0  # cases, among those that are counted
    scouted: int = 0  # calls that were made for their signature alone
    avoided: Counter[str] = field(default_factory=Counter)  # drawn cases, by the rule of declines
    mishaps: list[BaseCase] = field(default_factory=list)  # they ran, but not for their signature
    load: float = 0.0  # the largest share of a limit that a passing case used
    nearest: Nearest = field(default_factory=Nearest)
    note: str | None = None  # why the search did not start, or stopped early
    cut_short: bool = False  # it did not do all that was asked
    timed_out: bool = False  # before it had drawn the number of cases that was set
    left_out: int = 0  # fixed cases, by `--cases`
    least: int | None = None  # tested cases that it needs
    shrinking: bool = False
    done: bool = False
    _trials: set[str] = field(default_factory=set)
    _dtypes: set[str] = field(default_factory=set)

    @property
    def tested(self) -> int:
        return sum(self.counts[status] for status in TESTED)

    @property
    def counts_as_tested(self) -> bool:
        return not (self._owed or self.why_untested)

    @property
    def _owed(self) -> Sequence[str]:
        return () if self.counts["fail"] else owed(self.asked, self.untried, by_suite=self.by_suite)

    @property
    def why_untested(self) -> str | None:
        return why_untested(self.counts, self.sound, self.least)

    @property
    def extent(self) -> Extent:
        return Extent(
            counts=self.counts,
            tensors=self.tensors,
            op=self.kernel.op,
            unreached=unreached(self.kernel.choices, self.features | self._dtypes),
            exempt=self.kernel.exempt,
            properties=self.asked,
            untried=self.untried,
            untried_promises=untried_promises(
                declarations(self.kernel), self.kernel.exempt, self._trials
            ),
            left_out=self.left_out,
            timed_out=self.timed_out,
            retried=self.retried.total(),
            mishaps=len(self.mishaps),
        )

    @property
    def trials(self) -> Collection[str]:
        return self._trials

    @property
    def untried(self) -> list[str]:
        """The properties that were asked for, and tried on no case."""
        return unmet(self.asked, self._trials)

    def add(self, result: Result, paths: Iterable[str] = (), *, is_steered: bool = False) -> None:
        self.steered += is_steered
        self.counts[result.status] += 1
        self.tensors.update(name for name, x in result.measurements.items() if x.informative)
        self.properties.update({*map(property_of, result.trials)})
        self._trials.update(result.trials)
        self.references.update(filter(None, [result.reference]))
        self.retried.update(filter(None, [result.retried]))
        self.tighter.update([] if result.fits_tighter is None else [result.fits_tighter])
        if result.fallback:
            _count(self.fallbacks, result.fallback)
        for name in result.known:
            cases, smallest = self.known.get(name, (0, result.case))
            self.known[name] = cases + 1, min(smallest, result.case, key=lambda case: case.size)
        self.sound += not result.failed and is_accurate(result, under_defect=result.under_defect)
        if result.status in TESTED:
            self.features |= (labels := labels_of(result.case))
            self.combinations.add(labels)
            self.paths.add(paths, result.case)
            self._dtypes.add(getattr(result.case, "dtype", ""))
            for key in result.unchecked.items():
                _count(self.unchecked, key)
        self.nearest.add(result)
        if result.status == "pass":
            self.load = max(self.load, result.load)
        elif result.status in ("declined", "oom"):
            _count(self.reasons, result.message)
            self.ran_out.update(filter(None, [result.ran_out]))

    def summary(self) -> dict[str, Any]:
        """Return the kernel's summary for `run.json`."""
        is_short = bool(self._owed)
        return {
            **{status: self.counts[status] for status in STATUSES},
            "note": self.note or (f"{self.untried[0]} was never tried" if is_short else None),
            "cut_short": self.cut_short or is_short,
            "timed_out": self.timed_out,
            "retried": self.retried.total(),
            "left_out": self.left_out,
            "untried": self.untried,
            "mishaps": len(self.mishaps),
            "steered": self.steered,
            "avoided": self.avoided.total(),
            **self.combinations.summary(),
        }


def _count(counter: Counter[Any], key: object) -> None:
    if key in counter or len(counter) < _MOST_REASONS:
        counter[key] += 1
