"""`adiffs check`: which entries no longer say what runs show."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.results import ResultTable, Rows, counted
from attncheck.adiffs.ruling import figures_of, under_budget
from attncheck.properties.verdict.measurement import MEAN_LIMIT, RMS_LIMIT, WORST_LIMIT
from attncheck.reference.wording import count

# A figure is too loose when it is this many times what the runs need.
_LOOSE = 2.0
_BUDGET = {"worst": WORST_LIMIT, "rms": RMS_LIMIT, "mean": MEAN_LIMIT, "absolute": 0.0}
# A predicate is too wide when this share of its cases pass, or more, and they are this many.
_IDLE_SHARE, _IDLE_CASES = 0.95, 100


@dataclass(frozen=True)
class Remark:
    kind: str  # fixed, unmatched, loose or overlapping
    architecture: str
    entry: Entry
    text: str

    def __str__(self) -> str:
        shipped = ", shipped with attncheck" if self.entry.shipped else ""
        return f"{self.kind.upper()} {self.entry.name} ({self.architecture}{shipped}): {self.text}"


def audit(adiffs: Adiffs, all_results: Sequence[ResultTable]) -> Iterator[Remark]:
    """Yield remarks on the entries. A user cannot mend a shipped one, so it gets only `fixed`."""
    for architecture in dict.fromkeys(each.architecture for each in all_results):
        here = [each for each in all_results if each.architecture == architecture]
        for entry in adiffs.of(architecture).entries:
            for kind, text in _remarks(entry, here):
                yield Remark(kind, architecture, entry, text)
        for results in here:
            for entry, text in _overlaps(results):
                yield Remark("overlapping", architecture, entry, text)


def exercised(entry: Entry, results: ResultTable) -> Rows:
    """Return the cases that could have shown the entry's problem."""
    rows = results.under(entry)
    if not entry.properties and (tensors := [x for x in entry.tensors if x != "dropout"]):
        rows &= np.any([np.isfinite(results.number(name, "rms")) for name in tensors], 0)
    return rows


def is_fixed(entry: Entry, results: ResultTable) -> bool:
    """Return whether some of the entry's cases pass, and none fails in a way that it may cause."""
    rows = exercised(entry, results) & (results.status == "pass")
    under = results.under(entry)
    suspect = any(under[each.row] and each.ruling.left for each in counted(results.failures))
    return bool(rows.any()) and not suspect and not results.covered_by(entry)


def example_passed(entry: Entry, results: ResultTable) -> bool:
    """Return whether an example passed. Other cases may pass by luck: few need show a problem."""
    passing = itertools.compress(results.cases, results.under(entry) & (results.status == "pass"))
    return not {*entry.examples}.isdisjoint(passing)


def _remarks(entry: Entry, here: Sequence[ResultTable]) -> Iterator[tuple[str, str]]:
    applying = [each for each in here if any(x.name == entry.name for x in each.entries)]
    if not applying:
        if not entry.shipped:
            named = any(entry.names(each.identity) for each in here)
            wanted = entry.versions if named else f"the kernel {' or '.join(entry.kernel)}"
            yield "unmatched", f"no run has {wanted}"
        return
    cases = sum(int(exercised(entry, each).sum()) for each in applying)
    failures = [failure for each in applying for failure in each.covered_by(entry)]
    if not cases and not failures:
        if not entry.shipped:
            yield "unmatched", f"no case that was tested could show it ({entry.when})"
    elif not failures and all(is_fixed(entry, x) for x in applying if exercised(entry, x).any()):
        text = f"none of its {count(cases, 'case')} shows it"
        if any(example_passed(entry, each) for each in applying):
            yield "fixed", f"it is stale: its example passes, and {text}. Delete it"
        else:
            check = "".join(f" Replay this before you delete it: {x}" for x in entry.examples[:1])
            yield "fixed", f"it seems stale: {text}.{check}"
    elif failures and not entry.shipped and not any(x.outgrew(entry) for x in applying):
        if cases >= _IDLE_CASES and len(failures) <= (1 - _IDLE_SHARE) * cases:
            yield "loose", f"only {len(failures):,} of its {cases:,} cases fail; narrow `when`"
        for name in (each for each in entry.tensors if each != "dropout"):
            found = [
                figures_of(under_budget(x.result, name, entry.budget))
                for x in failures
                if name in x.result.measurements
            ]
            if not found and set(entry.symptoms) <= {"wrong", "nan"}:
                yield "loose", f"{name} never fails"
            for key, figure in entry.error[name].items() if found and entry.is_gap else ():
                largest = max(each[key] for each in found)
                if figure > _LOOSE * max(largest, _BUDGET[key]):
                    yield "loose", f"{name}'s {key} is {figure:g}, and the runs reach {largest:.3g}"


def _overlaps(results: ResultTable) -> Iterator[tuple[Entry, str]]:
    """Yield each entry that covers a tensor of a case that another of its kind covers too."""
    under = {entry.name: results.under(entry) for entry in results.entries}
    for first, second in itertools.combinations(results.entries, 2):
        if first.kind != second.kind or (first.shipped and second.shipped):
            continue
        tensors = {*first.tensors} & {*second.tensors} or not (first.tensors or second.tensors)
        symptoms = first.is_gap or {*first.symptoms} & {*second.symptoms}
        messages = first.message in second.message or second.message in first.message
        shared = int((under[first.name] & under[second.name]).sum())
        # One problem may take several predicates, as long as each adds some case.
        needed = shared < min(under[first.name].sum(), under[second.name].sum())
        one_problem = first.reason == second.reason and needed
        if tensors and symptoms and messages and shared and not one_problem:
            yield first, f"{second.name} covers {shared:,} of its cases too"
