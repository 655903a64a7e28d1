"""The release gate: can this ship, and on which architectures?"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from attncheck.adiffs.folders import Adiffs, architecture_name
from attncheck.adiffs.gate import drift
from attncheck.adiffs.gate.comparison import Comparison, successors, touched
from attncheck.adiffs.results import Failure, ResultTable, counted, read_results
from attncheck.adiffs.ruling import GAP_MARGIN
from attncheck.properties.verdict.result import KINDS, Result, subjects
from attncheck.properties.verdict.tested import why_untested
from attncheck.reference.wording import count, paragraph, table
from attncheck.suites.runs.stored_run import StoredRun, missing_shards, open_runs

_ACCEPTING_DRIFT = "If this is intended, make this run the baseline."


@dataclass(frozen=True, kw_only=True)
class Finding:
    #: new failure, gap grew, unaccepted defect, drift, lost coverage, unfinished run,
    #: missing shard or missing architecture.
    kind: str
    architecture: str
    kernel: str = ""
    headline: str
    details: Sequence[str] = ()
    replay: str = ""
    blocks: bool  # False on an experimental architecture

    @property
    def title(self) -> str:
        return f"{self.kind}, {' on '.join(filter(None, [self.kernel, self.architecture]))}"

    def __str__(self) -> str:
        lines = [*self.details, *([f"Replay: {self.replay}"] if self.replay else [])]
        start = "BLOCKS" if self.blocks else "EXPERIMENTAL"
        return paragraph(f"{start} {self.title}: {self.headline}", lines)


class Gate:
    """The findings on some runs and their baselines, and whether any blocks the release.

    `required` names the architectures that must have a run, beside those of the baseline. By
    default they are those with a file in the user's folder.
    """

    def __init__(
        self,
        runs: Sequence[Path],
        baselines: Sequence[Path],
        adiffs: Adiffs,
        required: Sequence[str] = (),
    ) -> None:
        self.adiffs = adiffs
        self._required = [architecture_name(x) for each in required for x in each.split(",") if x]
        self.runs, self.baseline_runs = open_runs(runs), open_runs(baselines)
        self.results = read_results(self.runs, adiffs)
        self._baselines = read_results(self.baseline_runs, adiffs)
        self.comparisons = [
            Comparison(old, new) for old in self._baselines for new in successors(old, self.results)
        ]
        self.pairs = [each for one in self.comparisons for each in drift.pairs_of(one)]
        self.drifts = list(drift.drifts(self.pairs))
        found = [
            *(finding for each in self.results for finding in self._failures(each)),
            *self._drift(),
            *self._coverage(),
            *self._unfinished(),
            *self._missing(),
        ]
        self.findings = sorted(found, key=lambda finding: not finding.blocks)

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
        return f"{'PASSED' if self.passed else 'BLOCKED'}: {' '.join(filter(None, parts))}"

    def caveats(self) -> list[str]:
        """Return a sentence for each thing that the verdict could not take into account."""
        if not self.baseline_runs:
            return ["There is no baseline, so drift and lost coverage were not looked for."]
        notes = []
        if {x.path.resolve() for x in self.runs} & {x.path.resolve() for x in self.baseline_runs}:
            notes.append("A run is its own baseline, so it cannot show drift.")
        for comparison in self.comparisons:
            for entry, rows in comparison.recorded:
                where = f"{', '.join(touched(entry))} in {count(int(rows.sum()), 'case')}"
                notes.append(
                    f"{entry.name} is new since the baseline, so drift was not checked for {where}."
                )
        few, none = [], []
        for each in self.results:
            paired = [len(x.rows) for x in self.pairs if x.comparison.candidate is each]
            if not paired:
                none.append(f"{each.kernel} on {each.architecture}")
            elif max(paired) < drift.ENOUGH_PAIRS:
                few.append(f"{each.kernel} on {each.architecture} ({max(paired)})")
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
        used = [f"Known problems from {self.adiffs.folder}."] if self.adiffs.folder else []
        ending = [table(rows), *used, *self.caveats(), self.conclusion()]
        return "\n\n".join([*map(str, self.findings), "\n".join(ending)])

    def _failures(self, results: ResultTable) -> Iterator[Finding]:
        groups = grouped(each for each in results.failures if each.ruling.outcome != "known")
        for (outcome, text), failures in groups.items():
            cases, tested = len(list(counted(failures))), count(int(results.tested.sum()), "case")
            if not cases and any(x.ruling.left for x in counted(results.failures)):
                continue  # the failure that it was shrunk from is listed
            example = min(failures, key=lambda failure: failure.size)
            details = [example.result.message, *example.result.diagnosis]
            if outcome == "grown":
                example = max(failures, key=_worst)
                limit = f"Recorded: {example.ruling.outgrown[0].effect()}"
                margin = f"with a margin of {GAP_MARGIN - 1:.0%}"
                details = [example.result.message, f"{limit}, {margin}."]
            elif outcome == "unaccepted":
                entry = next(each for each in example.ruling.entries if each.blocks)
                details = [entry.reason, *filter(None, [entry.source]), *details]
            kind = {"new": "new failure", "grown": "gap grew"}.get(outcome, "unaccepted defect")
            where = f"{cases:,} of {tested}" if cases else "a shrunk case"
            details += self._history(results, failures)
            yield _finding(results, kind, f"{text}, in {where}", details, example.replay)

    def _history(self, results: ResultTable, failures: Sequence[Failure]) -> Iterator[str]:
        for comparison in (each for each in self.comparisons if each.candidate is results):
            rows = {failure.row for failure in failures}
            pairs = zip(comparison.before.tolist(), comparison.after.tolist(), strict=True)
            before = comparison.baseline.status[[old for old, new in pairs if new in rows]]
            if before.size:
                passed = int((before == "pass").sum())
                yield f"The baseline ran {before.size:,} of them and passed {passed:,}."
                yield _changes(comparison)

    def _drift(self) -> Iterator[Finding]:
        for comparison in self.comparisons:
            if found := [each for pairs, each in self.drifts if pairs.comparison is comparison]:
                tensors = ", ".join(dict.fromkeys(each.tensor for each in found))
                details = [*map(str, found), _changes(comparison), _ACCEPTING_DRIFT]
                headline = f"{tensors} less accurate than in the baseline"
                yield _finding(comparison.candidate, "drift", headline, details)

    def _coverage(self) -> Iterator[Finding]:
        for each in self.results:
            if why := _why_untested(each):
                yield _finding(each, "lost coverage", why)
        for comparison in self.comparisons:
            if comparison.candidate.tested.any() and (losses := list(comparison.losses())):
                yield _finding(comparison.candidate, "lost coverage", losses[0], losses[1:])
        present = {each.architecture for each in self.results}
        compared = [each.baseline for each in self.comparisons]
        for each in self._baselines:
            if each.architecture in present and each not in compared and each.tested.any():
                hint = "To compare a kernel of another name with it, run that one with --like."
                headline = "the baseline has it, and no run does"
                yield _finding(each, "lost coverage", headline, [hint])

    def _unfinished(self) -> Iterator[Finding]:
        for run in (*self.runs, *self.baseline_runs):
            if why := run.unfinished():
                role = "" if run in self.runs else "the baseline "
                yield self._run_finding(run, "unfinished run", f"{role}{run.path}: {why}")

    def _missing(self) -> Iterator[Finding]:
        for role, runs in (("", self.runs), ("the baseline ", self.baseline_runs)):
            for run, absent, total in missing_shards(runs):
                numbers = ", ".join(f"{number}/{total}" for number in absent[:20])
                headline = f"{role}{run.path} is one of {total} shards, and no run is {numbers}"
                yield self._run_finding(run, "missing shard", headline)
        paths = {} if self._required else self.adiffs.paths
        wanted = {name: f"it has the file {path}" for name, path in paths.items()}
        wanted |= {each.architecture: "the baseline has it" for each in self._baselines}
        wanted |= dict.fromkeys(self._required, "it is required")
        for name in sorted(wanted.keys() - {each.architecture for each in self.results}):
            yield Finding(
                kind="missing architecture",
                architecture=name,
                headline=f"it has no run, though {wanted[name]}",
                blocks=name in self._required or self.tier(name) == "supported",
            )

    def _run_finding(self, run: StoredRun, kind: str, headline: str) -> Finding:
        blocks = self.tier(run.architecture) == "supported"
        return Finding(kind=kind, architecture=run.architecture, headline=headline, blocks=blocks)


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
    if result.trial:
        unsteady = f", found by the {result.broken} property{unsteady}"
    if tensor is None:
        gist = "" if symptom in ("hang", "leak") else f" ({gist_of(result)})"
        return KINDS[symptom] + gist + unsteady
    place = "the gradients" if tensor in ("dq", "dk", "dv") else tensor
    return f"{KINDS[symptom]} in {place}{unsteady}"


def _finding(
    results: ResultTable, kind: str, headline: str, details: Sequence[str] = (), replay: str = ""
) -> Finding:
    return Finding(
        kind=kind,
        architecture=results.architecture,
        kernel=results.kernel,
        headline=headline,
        details=details,
        replay=replay,
        blocks=not results.is_experimental,
    )


def _worst(failure: Failure) -> float:
    return max(each.worst for each in failure.result.measurements.values())


def _changes(comparison: Comparison) -> str:
    changes = comparison.changes()
    return f"Changed: {'; '.join(changes)}." if changes else "The toolchain is the same."


def _why_untested(results: ResultTable) -> str | None:
    why = why_untested(Counter(results.status.tolist()), int(results.accurate.sum()))
    if not why or results.tested.any():
        return why
    summaries = (run.header.get("summary", {}).get(results.kernel, {}) for run in results.runs)
    notes = [each["note"] for each in summaries if each.get("note")]
    notes += [reason for (_, reason), _ in results.reasons.most_common(1)]
    return ": ".join([why, *notes[:1]])
