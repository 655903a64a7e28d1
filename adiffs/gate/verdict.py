"""The release gate: can this ship, and on which architectures?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from attncheck.adiffs.folders import Adiffs, architecture_name
from attncheck.adiffs.gate import budgets, coverage, drift, failures, integrity, regressions
from attncheck.adiffs.gate.changes import Changes
from attncheck.adiffs.gate.comparison import Comparison, compare, touched
from attncheck.adiffs.gate.finding import Finding
from attncheck.adiffs.results import ResultTable, read_results
from attncheck.properties.verdict.tested import reserved
from attncheck.reference.wording import count, for_a_log, paragraph, table
from attncheck.suites.runs.discovery import open_runs


class Gate:
    """The findings on some runs and their baselines, and whether any blocks the release.

    `required` names the architectures that must have a run, beside those of the baseline. By
    default they are those with a file in the user's folder. Each kernel must have `least` tested
    cases on each architecture.
    """

    def __init__(
        self,
        runs: Sequence[Path],
        baselines: Sequence[Path],
        adiffs: Adiffs,
        required: Sequence[str] = (),
        least: int | None = None,
    ) -> None:
        self.adiffs = adiffs
        self._required = [architecture_name(x) for each in required for x in each.split(",") if x]
        self.runs, self.baseline_runs = open_runs(runs), open_runs(baselines)
        self.results = read_results(self.runs, adiffs)
        self._baselines = read_results(self.baseline_runs, adiffs)
        self.comparisons = compare(self._baselines, self.results)
        self.pairs = [each for one in self.comparisons for each in drift.pairs_of(one)]
        self.drifts = list(drift.drifts(self.pairs))
        self.changes = [Changes(each, self.drifts) for each in self.comparisons]
        self.accepted = [each for changes in self.changes for each in changes.accepted()]
        self.findings = sorted(self._findings(least), key=lambda finding: not finding.blocks)

    def _findings(self, least: int | None) -> Iterator[Finding]:
        """Yield all findings. A required architecture must have been tested, whatever its tier."""
        accuracy = [x for each in self.results for x in failures.findings(each, self._of(each))]
        accuracy += (x for each in self.comparisons for x in regressions.findings(each))
        accuracy += (x for each in self.changes for x in each.findings())
        # With no supported architecture among those required, the gate could block nothing.
        has_no_other = all(self.tier(each) == "experimental" for each in self._required)
        for each in accuracy:
            is_required = has_no_other and each.architecture in self._required
            yield replace(each, blocks=each.blocks or is_required)
        # Nor may a pass rest on experimental runs that tested nothing.
        owed = {*self._required}
        if all(each.is_experimental for each in self.results):
            owed |= {each.architecture for each in self.results}
        for each in coverage.findings(self.results, self._baselines, self.comparisons, least):
            yield replace(each, blocks=each.blocks or each.architecture in owed)
        folders = integrity.findings(self.runs, self.baseline_runs, self.results, self.comparisons)
        for each in (*folders, *self._missing()):
            name = each.architecture
            yield replace(each, blocks=name in owed or self.tier(name) == "supported")

    def _missing(self) -> Iterator[Finding]:
        paths = {} if self._required else self.adiffs.paths
        wanted = {name: f"it has the file {path}" for name, path in paths.items()}
        wanted |= {each.architecture: "the baseline has it" for each in self._baselines}
        wanted |= {run.architecture: f"{run.path} has no kernel" for run in self.runs}
        wanted |= dict.fromkeys(self._required, "it is required")
        for name in sorted(wanted.keys() - {each.architecture for each in self.results}):
            headline = f"it has no run, though {wanted[name]}"
            yield Finding(kind="missing architecture", architecture=name, headline=headline)

    def _of(self, results: ResultTable) -> list[Comparison]:
        return [each for each in self.comparisons if each.candidate is results]

    @property
    def passed(self) -> bool:
        return not any(finding.blocks for finding in self.findings)

    @property
    def architectures(self) -> list[str]:
        names = {each.architecture for each in self.results}
        return sorted(names | {each.architecture for each in self.findings})

    def tier(self, architecture: str) -> str:
        here = [x for x in self.results if x.architecture == architecture]
        here = here or [x for x in self._baselines if x.architecture == architecture]
        early = [each.is_experimental for each in here]
        early = early or [self.adiffs.of(architecture).is_experimental({})]
        return "experimental" if all(early) else "supported"

    def verdict_on(self, architecture: str) -> str:
        findings = [each for each in self.findings if each.architecture == architecture]
        if any(each.blocks for each in findings):
            return "blocked"
        return "has findings" if findings else "passes"

    def conclusion(self) -> str:
        """Return the verdict's line. A pass says what ships broken and what was not tested."""
        by_verdict: dict[str, list[str]] = {"blocked": [], "passes": [], "has findings": []}
        for name in self.architectures:
            by_verdict[self.verdict_on(name)].append(name)
        blocked, passing, troubled = (", ".join(names) for names in by_verdict.values())
        blocking = count(sum(finding.blocks for finding in self.findings), "finding")
        parts = [
            f"{blocking} on {blocked}." if blocked else "",
            f"Nothing blocks on {passing}." if passing else "",
            f"Findings on {troubled} do not block, as it is experimental." if troubled else "",
        ]
        if not self.passed:
            return f"BLOCKED: {' '.join(filter(None, parts))}"
        if all(each.is_experimental for each in self.results):
            parts.append("No supported architecture was tested, only experimental ones.")
        parts.append(failures.shipping(self.results))
        parts += [f"It has {count(len(self.accepted), 'accepted change')}."] * bool(self.accepted)
        return f"PASSED: {' '.join(filter(None, parts))}{reserved(self._reservations)}"

    @cached_property
    def _reservations(self) -> list[tuple[str, str]]:
        found = []
        for results in self.results:
            comparisons = self._of(results)
            phrases = [*coverage.reservations(results, comparisons)]
            phrases += (x for each in comparisons for x in regressions.reservations(each))
            phrases += budgets.reservations(results, comparisons)
            phrases += integrity.reservations(results, comparisons)
            if self.baseline_runs and not comparisons:
                phrases.append("not in the baseline")
            found += [(results.title, phrase) for phrase in phrases]
        return found

    def caveats(self) -> list[str]:
        """Return a sentence for each thing that the verdict could not take into account."""
        notes = [
            f"{copy} is a copy of {run.path}, so it counts once."
            for run in (*self.runs, *self.baseline_runs)
            for copy in run.copies
        ]
        if not self.passed:  # or the verdict's line has them
            notes += filter(None, [reserved(self._reservations).strip()])
        if not self.baseline_runs:
            return [*notes, "There is no baseline, so drift and lost coverage were not looked for."]
        notes += (note for each in self.comparisons for note in _caveats_of(each))
        few, none = [], []
        for each in self.results:
            paired = [len(x.rows) for x in self.pairs if x.comparison.candidate is each]
            if not paired:
                none.append(each.title)
            elif max(paired) < drift.ENOUGH_PAIRS:
                few.append(f"{each.title} ({max(paired)})")
        if none:
            notes.append(f"No baseline case to find drift with: {', '.join(none)}.")
        if few:
            notes.append(f"So few pairs that drift may go unseen: {', '.join(few)}.")
        return notes

    def __str__(self) -> str:
        rows = [("architecture", "tier", "kernel", "tested", "failed", "known")]
        for each in self.results:
            numbers = each.tested, each.status == "fail", each.status == "known"
            tested, failed, known = (f"{int(rows.sum()):,}" for rows in numbers)
            tier = "experimental" if each.is_experimental else "supported"
            rows.append((each.architecture, tier, each.kernel, tested, failed, known))
        paragraphs = [text for each in self.results for text in failures.known(each)]
        paragraphs += (
            paragraph(f"ACCEPTED {x.kernel} on {x.architecture}: {x.change}", [x.reason])
            for x in self.accepted
        )
        used = [f"Known problems from {self.adiffs.folder}."] if self.adiffs.folder else []
        ending = [table(rows), *used, *self.caveats(), self.conclusion()]
        return "\n\n".join([*paragraphs, *map(str, self.findings), "\n".join(ending)])


def _caveats_of(comparison: Comparison) -> Iterator[str]:
    old, new = comparison.baseline, comparison.candidate
    if old.identity.place != new.identity.place:
        yield f"{new.identity.place} is compared with the baseline's {old.identity.place}."
    before, now = old.abouts[0], new.abouts[0]
    if now.get("sources") and all(before.get(x) == now.get(x) for x in ("address", "sources")):
        yield f"{new.title} was tested from the baseline's own files, unchanged."
    yield from map(for_a_log, coverage.lost_paths(comparison))
    for entry, rows in comparison.recorded:
        where = f"{', '.join(touched(entry))} in {count(int(rows.sum()), 'case')}"
        yield f"{entry.name} is new since the baseline, so drift was not checked for {where}."
