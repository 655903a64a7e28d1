"""Regressions that an entry happens to cover, though it was made for other failures."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache

from attncheck.adiffs.entry import Entry, read_entry
from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.gate.finding import Finding, finding
from attncheck.adiffs.results import Failure, counted
from attncheck.adiffs.ruling import GAP_MARGIN, rule
from attncheck.reference.errors import about
from attncheck.reference.wording import count, listing

_REMEDY = (
    "Fix it, or give it an entry of its own with `attncheck adiffs record RUN --baseline RUN`. "
    "If the entry's cases fail by chance, add flaky = true to it."
)


def can_tell(comparison: Comparison) -> bool:
    """Return whether the baseline recorded the entries that it knew."""
    return all("entries" in each for each in comparison.baseline.abouts)


class OlderEntries:
    """The entries that the baseline knew, or that were made for its own failures."""

    def __init__(self, comparison: Comparison) -> None:
        old, self._can_tell = comparison.baseline, can_tell(comparison)
        self._knew: dict[str, Entry] = {}
        for run, kernel in zip(old.runs, old.abouts, strict=True):
            for name, extent in kernel.get("entries", {}).items():
                with about(f"{run.path / 'run.json'} is damaged: entries: {name}"):
                    table = extent | {"kernel": "*", "reason": "The baseline knew it"}
                    self._knew[name] = read_entry(table, name, shipped=False)
        names = {entry.name for entry in comparison.candidate.entries}
        self._renamed = [x.extent for name, x in self._knew.items() if name not in names]
        unmarked = (each for each in old.failures if not each.was_known and each.ruling.entries)
        firsts = (next((x for x in old.entries if _covers(x, y)), None) for y in unmarked)
        self._needed = {entry.name for entry in firsts if entry}
        self._passed = {*itertools.compress(old.cases, old.status == "pass")}
        self._passed -= {case for entry in self._knew.values() for case in entry.examples}

    def has(self, entry: Entry, failure: Failure) -> bool:
        """Return whether the entry would have covered the failure before that was ever seen."""
        if entry.flaky or not self._passed.isdisjoint(entry.examples):
            return False
        if not self._can_tell or entry.name in self._needed or entry.extent in self._renamed:
            return True
        return entry.name in self._knew and _covers(self._knew[entry.name], failure)

    def only_cover(self, failure: Failure, entries: Sequence[Entry]) -> bool:
        return not rule(failure.result, [x for x in entries if not self.has(x, failure)]).covered


def _covers(entry: Entry, failure: Failure) -> bool:
    return bool(rule(failure.result, [entry]).entries)


def regressions(comparison: Comparison) -> list[Failure]:
    """Return the known failures that passed in the baseline, and that only older entries cover."""
    old, new, older = comparison.baseline, comparison.candidate, OlderEntries(comparison)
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
        is_by_chance = result.kind == "nondeterministic" or (
            result.kind == "imprecise" and not any(grew)
        )
        if not is_by_chance and older.only_cover(failure, new.entries):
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
