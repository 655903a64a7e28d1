"""The results of one kernel on one architecture, as columns, judged under some adiffs."""

import gc
import itertools
import math
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.folders import Adiffs, Known
from attncheck.adiffs.predicate import FACTS, Facts, Predicate, facts_of
from attncheck.adiffs.ruling import Ruling, rule
from attncheck.kernels.naming import Identity
from attncheck.properties.selection import PROPERTIES, TrialSelection, members, property_of
from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.properties.verdict.result import TESTED, Result, replay_command
from attncheck.properties.verdict.tested import is_accurate
from attncheck.reference.choices import PREDICATE_IS_FALSE
from attncheck.reference.family import FAMILIES, SCHEMAS, TENSORS, Family, op_of, stored_case
from attncheck.reference.formats import DTYPES
from attncheck.suites.runs.paths import PathNumbers, Paths
from attncheck.suites.runs.stored_run import Record, StoredRun, result_of

Rows = NDArray[np.bool_]  # a selection of results
Numbers = NDArray[np.float64]

_NUMBERS = (
    *("worst", "rms", "mean", "bias", "rms_limit", "mean_limit"),
    *("max_abs_error", "rms_abs_error", "max_abs_value", "informative"),
)
_numbers_of = itemgetter(*_NUMBERS)


@lru_cache(2**17)  # a baseline has the same cases
def _facts_of(case: str, empty_rows: bool) -> Facts:
    return facts_of(stored_case(case), empty_rows)


@dataclass(frozen=True)
class Failure:
    result: Result
    ruling: Ruling
    run: StoredRun
    row: int | None  # None for the shrunk form of another failure
    was_known: bool  # during its run

    @property
    def replay(self) -> str:
        address = self.run.address(self.result.kernel)
        return replay_command(self.result, address, self.run.header["device"])

    @property
    def size(self) -> tuple[bool, int]:
        """A key that orders failures from the easiest to read."""
        return self.row is not None, self.result.case.size


class ResultTable:
    def __init__(self, architecture: str, kernel: str, known: Known) -> None:
        self.architecture, self.kernel, self.known = architecture, kernel, known
        self.runs: list[StoredRun] = []
        self.cases: list[str] = []
        self.failures: list[Failure] = []
        self.reasons: Counter[tuple[str, str]] = Counter()  # by status, why cases did not run
        self.unchecked: Counter[tuple[str, str]] = Counter()  # by result and reason
        self._facts: list[Facts] = []
        self._statuses: list[str] = []
        self._trials: list[tuple[str, ...]] = []
        self.run_numbers: list[int] = []
        self._screened: list[bool] = []
        self._steered: list[bool] = []
        self._replaces: list[bool] = []
        self.refused: set[str] = set()  # cases, by a predicate
        self.paths = Paths()
        self._numbering = PathNumbers()  # of the run being read
        self._entries: list[Entry] = []  # those that apply to the run being read
        self._measured = {name: (array("q"), array("d")) for name in TENSORS}
        self._columns: dict[str, tuple[NDArray[np.intp], list[Any]]] = {}

    def start(self, run: StoredRun) -> None:
        self.runs.append(run)
        self._numbering = PathNumbers()
        self._entries = self.entries_for(run, self.known.entries)

    @property
    def identity(self) -> Identity:
        return self.runs[0].identity(self.kernel)

    @property
    def title(self) -> str:
        return f"{self.kernel} on {self.architecture}"

    @property
    def abouts(self) -> list[dict[str, Any]]:
        """What each run recorded about the kernel."""
        return [run.about(self.kernel) for run in self.runs]

    def entries_for(self, run: StoredRun, entries: Iterable[Entry]) -> list[Entry]:
        """Return those of the entries that are for this kernel and the run's toolchain."""
        kernel, versions = run.identity(self.kernel), run.versions(self.kernel)
        return [each for each in entries if each.applies(kernel, versions)]

    def add(self, record: Record) -> None:
        case, status = record["case"], record["status"]
        row = None if record.get("shrunk") else len(self.cases)
        if status in ("fail", "known"):
            result = result_of(record, stored_case(case), failing_only=True)
            ruling = rule(result, self._entries)
            self.failures.append(Failure(result, ruling, self.runs[-1], row, status == "known"))
            status = "known" if ruling.covered else "fail"
        if row is None:
            return
        self.cases.append(case)
        self._statuses.append(status)
        self._screened.append(record.get("reference") in ("screened", "shared"))
        self._replaces.append("replaces" in record)
        if status == "declined" and str(record.get("message")).endswith(PREDICATE_IS_FALSE):
            self.refused.add(case)
        self._steered.append("steered" in record)
        if "paths" in record and (paths := self._numbering.read(record)) and status in TESTED:
            self.paths.add(paths, case)
        self._trials.append(tuple(map(sys.intern, record.get("trials", ()))))
        self.run_numbers.append(len(self.runs) - 1)
        self._facts.append(_facts_of(case, "empty_rows" in record))
        if status not in TESTED:
            self.reasons[status, str(record.get("message", ""))] += 1
        elif "unchecked" in record:
            self.unchecked.update(record["unchecked"].items())
        for name, stored in record.get("measurements", {}).items() if "trial" not in record else ():
            rows, numbers = self._measured[name]
            rows.append(row)
            numbers.extend(map(float, _numbers_of(stored)))

    @cached_property
    def status(self) -> NDArray[np.str_]:
        return np.array(self._statuses, dtype=str)

    @cached_property
    def screened(self) -> Rows:
        """The results whose errors in sigmas may be only upper bounds."""
        return np.array(self._screened, bool)

    @cached_property
    def steered(self) -> Rows:
        return np.array(self._steered, bool)

    @cached_property
    def listed(self) -> Rows:
        """The results that a run with the same suite and seed has too, however it goes."""
        rows: Rows = ~(self.steered | np.array(self._replaces, bool))
        return rows

    @cached_property
    def tested(self) -> Rows:
        return np.isin(self.status, TESTED)

    @cached_property
    def accurate(self) -> Rows:
        """The results whose errors are roundings: those that passed, or were only imprecise."""
        rows: Rows = self.status == "pass"
        for failure in self.failures:
            if failure.row is not None:
                has_defect = failure.ruling.has_defect
                rows[failure.row] = is_accurate(failure.result, under_defect=has_defect)
        return rows

    @property
    def is_experimental(self) -> bool:
        return all(self.known.is_experimental(run.versions(self.kernel)) for run in self.runs)

    def number(self, tensor: str, name: str) -> Numbers:
        """Return one figure of a tensor's measurement, with NaN where it has none."""
        rows, numbers = self._measured[tensor]
        column = np.full(len(self.cases), math.nan)
        if rows:
            figures = np.frombuffer(numbers).reshape(-1, len(_NUMBERS))
            column[np.frombuffer(rows, np.int64)] = figures[:, _NUMBERS.index(name)]
        return column

    def checked(self, tensor: str) -> Rows:
        """Mark the results where the tensor's check could have told a right answer from zeros."""
        rows: Rows = self.tested & (self.number(tensor, "informative") == 1)
        return rows

    @cached_property
    def tensors(self) -> list[str]:
        return [name for name in TENSORS if self.checked(name).any()]

    @cached_property
    def load(self) -> Numbers:
        """The largest share of a limit that each case used."""
        load = np.zeros(len(self.cases))
        for name in TENSORS:
            load = np.fmax(load, self.number(name, "worst") / WORST_LIMIT)
            for figure in ("rms", "mean"):
                share = self.number(name, figure) / self.number(name, f"{figure}_limit")
                load = np.fmax(load, abs(share))
        return load

    def facts(self, rows: Rows) -> list[Facts]:
        return list(itertools.compress(self._facts, rows))

    def column(self, fact: str) -> tuple[NDArray[np.intp], list[Any]]:
        """Return each result's place among the fact's distinct values, and those values."""
        if fact not in self._columns:
            given = list(map(itemgetter(FACTS.index(fact)), self._facts))
            places = {value: place for place, value in enumerate(dict.fromkeys(given))}
            codes = np.fromiter(map(places.__getitem__, given), np.intp, len(given))
            self._columns[fact] = codes, list(places)
        return self._columns[fact]

    def where(self, fact: str, test: Callable[[Any], bool]) -> Rows:
        codes, values = self.column(fact)
        return np.array([test(value) for value in values], bool)[codes]

    def matching(self, predicate: Predicate) -> Rows:
        rows = np.ones(len(self.cases), bool)
        for fact, condition in predicate.conditions.items():
            rows &= self.where(fact, condition.holds)
        return rows

    def tried(self, names: Sequence[str]) -> Rows:
        """Mark the results that had one of these properties or trials. With none named, all."""
        if not names:
            return np.ones(len(self.cases), bool)
        selection = TrialSelection(names=members(names))
        made = set(filter(selection.has, self.trials))
        return np.array([not made.isdisjoint(each) for each in self._trials], bool)

    @property
    def trials(self) -> set[str]:
        return {*itertools.chain(*self._trials)}

    def trials_of(self, row: int) -> tuple[str, ...]:
        return self._trials[row]

    @cached_property
    def kinds(self) -> list[str]:
        """The features and dtypes that some tested case has."""
        kinds = self.features | self.dtypes
        return [name for name, rows in kinds.items() if (rows & self.tested).any()]

    @cached_property
    def properties(self) -> dict[str, int]:
        """The number of cases on which each property was tried."""
        cases: Counter[str] = Counter()
        for trials, times in Counter(self._trials).items():
            cases.update(dict.fromkeys(map(property_of, trials), times))
        return {name: cases[name] for name in PROPERTIES if cases[name]}

    def under(self, entry: Entry) -> Rows:
        """Mark the tested cases that an entry is about."""
        runs = [bool(self.entries_for(run, [entry])) for run in self.runs]
        applies: Rows = np.array(runs, bool)[self.run_numbers]
        return applies & self.tested & self.matching(entry.when) & self.tried(entry.properties)

    @cached_property
    def entries(self) -> list[Entry]:
        """The entries for this kernel and some run's toolchain."""
        return [x for x in self.known.entries if any(self.entries_for(y, [x]) for y in self.runs)]

    def outgrew(self, entry: Entry) -> bool:
        return any(entry in failure.ruling.outgrown for failure in self.failures)

    def covered_by(self, entry: Entry) -> list[Failure]:
        return self._by_entry.get(entry.name, [])

    @cached_property
    def _by_entry(self) -> dict[str, list[Failure]]:
        found: dict[str, list[Failure]] = {}
        for failure in self.failures:
            for entry in failure.ruling.entries:
                found.setdefault(entry.name, []).append(failure)
        return found

    @cached_property
    def dtypes(self) -> dict[str, Rows]:
        return {name: self.where("dtype", name.__eq__) for name in DTYPES}

    @property
    def family(self) -> Family:
        return FAMILIES[op_of(self.cases[0] if self.cases else "")]

    @cached_property
    def features(self) -> dict[str, Rows]:
        found: dict[str, Rows] = {}
        for schema in SCHEMAS:
            for name, label in schema.labels.items():
                rows = ~self.where(name, {schema.off[name], None}.__contains__)
                found[label] = found.get(label, rows) | rows
        return dict(sorted(found.items()))

    def toolchain(self) -> dict[str, str]:
        """Return each library's version, or versions if the runs differ, and the device."""
        found: dict[str, list[str]] = {}
        for run in self.runs:
            device = {"device": run.header.get("device_name", "")}
            for name, version in (device | run.versions(self.kernel)).items():
                found.setdefault(name, []).append(str(version))
        return {name: " and ".join(sorted({*each})) for name, each in found.items()}


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the collector. Reading makes millions of objects and no cycle, so it is no use."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def read_results(runs: Sequence[StoredRun], adiffs: Adiffs) -> list[ResultTable]:
    """Read the runs, merging those of one architecture. A kernel with no result is there, empty."""
    found: dict[object, ResultTable] = {}
    for run in runs:
        tables = {}
        for kernel in run.header["kernels"]:
            empty = ResultTable(run.architecture, kernel, adiffs.of(run.architecture))
            tables[kernel] = found.setdefault((run.architecture, run.identity(kernel).key), empty)
            if tables[kernel].kernel not in run.header["kernels"]:
                run.synonyms[tables[kernel].kernel] = kernel
            tables[kernel].start(run)
        for line, record in run.records():
            try:
                tables[record["kernel"]].add(record)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise run.damaged(line, error) from None
    return sorted(found.values(), key=lambda each: each.architecture)


def counted(failures: Iterable[Failure]) -> Iterator[Failure]:
    """Yield the failures without their shrunk forms, which only illustrate them."""
    return (failure for failure in failures if failure.row is not None)


def examples(failures: Iterable[Failure]) -> list[Failure]:
    """Return the smallest, then the smallest that was not shrunk, then the rest, each once."""
    ordered = sorted(failures, key=lambda failure: failure.size)
    distinct: dict[tuple[Any, ...], Failure] = {}
    for failure in (*ordered[:1], *itertools.islice(counted(ordered), 1), *ordered):
        distinct.setdefault((*vars(failure.result.case).values(),), failure)
    return list(distinct.values())
