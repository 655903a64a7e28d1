"""The failures that no accepted entry covers, and those that ship because one does."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from attncheck.adiffs.gate.budgets import fails_by_the_budget_alone
from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.gate.finding import Finding, finding
from attncheck.adiffs.results import Failure, ResultTable, counted
from attncheck.adiffs.ruling import GAP_MARGIN
from attncheck.properties.verdict.result import KINDS, Result, subjects
from attncheck.reference.wording import count, listing, paragraph

_KINDS = {"new": "new failure", "grown": "gap grew", "unaccepted": "unaccepted defect"}


def findings(results: ResultTable, comparisons: Sequence[Comparison]) -> Iterator[Finding]:
    """Yield a finding for each group of failures. The comparisons are those with its baselines."""
    unknown = [each for each in results.failures if each.ruling.outcome != "known"]
    groups = grouped(x for x in unknown if not fails_by_the_budget_alone(x, comparisons))
    has_uncovered = any(each.ruling.left for each in counted(unknown))
    for (outcome, text), failures in groups.items():
        cases, tested = len(list(counted(failures))), count(int(results.tested.sum()), "case")
        if not cases and has_uncovered:
            continue  # the failure that it was shrunk from is listed
        example = min(failures, key=lambda failure: failure.size)
        details = [example.result.message, *example.result.diagnosis]
        if outcome == "grown":
            example = max(failures, key=_worst)
            limit = f"Recorded: {example.ruling.outgrown[0].effect()}"
            details = [example.result.message, f"{limit}, with a margin of {GAP_MARGIN - 1:.0%}."]
        elif outcome == "unaccepted":
            entry = next(each for each in example.ruling.entries if each.blocks)
            details = [entry.reason, *filter(None, [entry.source]), *details]
        where = f"{cases:,} of {tested}" if cases else "a shrunk case"
        details += (line for each in comparisons for line in _history(each, failures))
        yield finding(results, _KINDS[outcome], f"{text}, in {where}", details, example.replay)


def known(results: ResultTable) -> Iterator[str]:
    """Yield a paragraph for each entry under which some of the kernel's cases fail."""
    for entry in (each for each in results.entries if not each.blocks):
        if cases := len([*counted(results.covered_by(entry))]):
            share = f"{cases:,} of {count(int(results.tested.sum()), 'case')}"
            lines = [f"{entry.effect()}, when {entry.when}", entry.reason]
            yield paragraph(f"KNOWN {results.title}: {entry.label} {entry.name}, in {share}", lines)


def shipping(tables: Iterable[ResultTable]) -> str:
    """Return a sentence on the known failures, or nothing if there are none."""
    cases: dict[str, list[Failure]] = {}
    for failure in (x for each in tables for x in counted(each.failures) if x.ruling.covered):
        kind = str(failure.result.kind)
        is_defect = kind == "imprecise" and failure.ruling.has_defect
        cases.setdefault(KINDS["wrong" if is_defect else kind], []).append(failure)
    parts = []
    for words, failures in sorted(cases.items(), key=lambda each: -len(each[1])):
        names = [*dict.fromkeys(x.name for each in failures for x in each.ruling.entries)]
        parts.append(f"{words} in {count(len(failures), 'case')} ({listing(names, most=4)})")
    return f"It ships with known problems: {'; '.join(parts)}." if parts else ""


def grouped(failures: Iterable[Failure]) -> dict[tuple[str, str], list[Failure]]:
    """Group the failures by outcome and subject, as the gate and the reports list them."""
    groups: dict[tuple[str, str], list[Failure]] = {}
    failures = list(failures)
    gist_of = subjects(each.result for each in failures if each.ruling.outcome == "new")
    for failure in failures:
        key = failure.ruling.outcome, _subject(failure, gist_of)
        groups.setdefault(key, []).append(failure)
    return groups


def _subject(failure: Failure, gist_of: Callable[[Result], str]) -> str:
    """Return what a failure is listed under: its entry's name, or else its symptom."""
    result, ruling = failure.result, failure.ruling
    if ruling.outcome != "new":
        entries = ruling.outgrown or [x for x in ruling.entries if x.blocks] or ruling.entries
        return entries[0].name
    tensor, symptom = ruling.left[0]
    unsteady = {"flaky": ", flaky", "order": ", after other calls"}.get(str(result.repeats), "")
    if result.broken:
        unsteady = f", found by the {result.broken} property{unsteady}"
    if tensor is None:
        gist = "" if symptom in ("hang", "leak") else f" ({gist_of(result)})"
        return KINDS[symptom] + gist + unsteady
    place = "the gradients" if tensor in ("dq", "dk", "dv") else tensor
    return f"{KINDS[symptom]} in {place}{unsteady}"


def _history(comparison: Comparison, failures: Sequence[Failure]) -> Iterator[str]:
    rows = [old for x in counted(failures) if (old := comparison.row_before(x.row)) is not None]
    if rows:
        passed = int((comparison.baseline.status[rows] == "pass").sum())
        yield f"The baseline ran {len(rows):,} of them and passed {passed:,}."
        yield comparison.changed()


def _worst(failure: Failure) -> float:
    return max(each.worst for each in failure.result.measurements.values())
