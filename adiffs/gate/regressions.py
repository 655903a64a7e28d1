"""Regressions that an entry happens to cover, though it was made for other failures."""

import itertools
from collections.abc import Iterator
from functools import cache

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.gate.finding import Finding, finding
from attncheck.adiffs.results import Failure, counted
from attncheck.adiffs.ruling import GAP_MARGIN, rule
from attncheck.reference.wording import count, listing

_REMEDY = (
    "Fix it, or give it an entry of its own with `attncheck adiffs record RUN --baseline RUN`. "
    "If the entry's cases fail by chance, add flaky = true to it."
)


def can_tell(comparison: Comparison) -> bool:
    """Return whether the baseline recorded the entries that it knew."""
    return all("entries" in each for each in comparison.baseline.abouts)


def older_entries(comparison: Comparison) -> list[Entry]:
    """Return the entries that the baseline knew, or that were made for its own failures."""
    old = comparison.baseline
    knew = {digest for each in old.abouts for digest in each.get("entries", {}).values()}
    needed = {x.name for each in old.failures if not each.was_known for x in each.ruling.entries}
    passed = {*itertools.compress(old.cases, old.status == "pass")}
    return [
        entry
        for entry in comparison.candidate.entries
        if not (entry.flaky or "nondeterministic" in entry.symptoms)
        and (
            entry.digest in knew
            or not can_tell(comparison)
            or (entry.name in needed and passed.isdisjoint(entry.examples))
        )
    ]


def regressions(comparison: Comparison) -> list[Failure]:
    """Return the known failures that passed in the baseline, and that only older entries cover."""
    old, new, older = comparison.baseline, comparison.candidate, older_entries(comparison)
    newer = {
        run: new.entries_for(run, (x for x in new.entries if x not in older)) for run in new.runs
    }
    failed = {old.cases[each.row] for each in old.failures if each.row is not None}
    errors, found = cache(lambda tensor: old.number(tensor, "max_abs_error")), []
    for failure in (each for each in counted(new.failures) if each.ruling.outcome == "known"):
        row, result = comparison.row_before(failure.row), failure.result
        if row is None or old.status[row] != "pass" or old.cases[row] in failed:
            continue
        if result.trial and result.trial not in old.trials_of(row):
            continue
        # An error that was just inside its limit can tip over it without having changed.
        grew = [
            not each.max_abs_error <= GAP_MARGIN * errors(name)[row]
            for name, each in result.measurements.items()
        ]
        is_tipped = result.kind == "imprecise" and not any(grew)
        if not is_tipped and not rule(result, newer[failure.run]).covered:
            found.append(failure)
    return found


def findings(comparison: Comparison) -> Iterator[Finding]:
    if can_tell(comparison) and (failures := regressions(comparison)):
        example = min(failures, key=lambda failure: failure.size)
        details = [example.result.message, comparison.changed(), _REMEDY]
        headline = f"{_described(failures)}, which was not made for them"
        yield finding(comparison.candidate, "regression", headline, details, example.replay)


def reservations(comparison: Comparison) -> Iterator[str]:
    if not can_tell(comparison) and (failures := regressions(comparison)):
        yield f"{_described(failures)}, and the baseline is too old to say which entries it knew"


def _described(failures: list[Failure]) -> str:
    names = [*dict.fromkeys(x.name for each in failures for x in each.ruling.entries)]
    cases = count(len(failures), "case")
    return f"{cases} that passed in the baseline failed under {listing(names, most=4)}"
