"""`adiffs record`: from the failures of some runs to entries in the user's files."""

import dataclasses
import glob
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from attncheck.adiffs.entry import SYMPTOMS, Entry, Errors, read_link, rounded_up
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.gate import regressions
from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.predicate import Predicate, facts_of
from attncheck.adiffs.recording.accepting import accept
from attncheck.adiffs.recording.condense import condense, is_a_list
from attncheck.adiffs.recording.editing import Draft
from attncheck.adiffs.recording.proof import left_out
from attncheck.adiffs.results import Failure, ResultTable, counted, examples
from attncheck.adiffs.ruling import figures_of, rule, under_budget
from attncheck.adiffs.versions import Versions
from attncheck.properties.verdict import precision
from attncheck.properties.verdict.result import UNREPEATED, subjects
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import InputError, about, unknown
from attncheck.reference.family import TENSORS
from attncheck.reference.fields import word
from attncheck.reference.wording import count, paragraph

_GROUPS = {"lse": "out", "dk": "dq", "dv": "dq"}  # tensors that one fault tends to share


@dataclass(kw_only=True)
class Recording:
    reason: str = ""
    link: str = ""
    accept_defects: bool = False
    pin: Sequence[str] = ()  # libraries whose versions the new entries are limited to
    said: list[str] = field(default_factory=list)
    refused: int = 0  # entries that were not written

    def run(
        self,
        paths: Sequence[Path],
        folder: Path | None,
        *,
        dry_run: bool,
        baselines: Sequence[Path] = (),
    ) -> None:
        self.reason = self.reason.strip()
        with about("--link"):
            self.link = read_link(self.link)
        if self.accept_defects and not self.reason:
            raise InputError("--accept-defects needs a --reason that says why they can ship")
        adiffs = Adiffs(folder, may_be_new=True)
        gate = Gate(paths, baselines, adiffs)
        tables = gate.results
        drafts = {name: Draft(adiffs, name) for name in {each.architecture for each in tables}}
        for results in tables:
            others = [each.identity for each in tables]
            comparisons = [each for each in gate.comparisons if each.candidate is results]
            draft = drafts[results.architecture]
            _Recorder(self, results, draft, results.identity.shortest(others), comparisons).record()
        if baselines:  # an entry that was just made may account for some drift
            adiffs.own |= {name: draft.known for name, draft in drafts.items()}
            gate = Gate(paths, baselines, adiffs)
            still = [(str(x), False) for x in gate.findings if x.kind == "regression"]
            for text, is_recorded in (
                *still * (not self.refused),
                *accept(gate, drafts, self.reason),
            ):
                self.said.append(text)
                self.refused += not is_recorded
        if changed := [each for each in drafts.values() if each.is_changed]:
            for draft in () if dry_run else changed:
                draft.save()
            written = ", ".join(str(draft.path) for draft in changed)
            self.said.append(f"{'Would write' if dry_run else 'Wrote'} {written}")
        if not self.refused:
            saved = Adiffs(folder, may_be_new=True)
            saved.own |= {name: draft.known for name, draft in drafts.items() if dry_run}
            left = [*left_out(tables, saved)]
            self.said, self.refused = self.said + left, len(left)
        self.said = self.said or ["There is nothing to record: no failure is new."]


class _Recorder:
    """Records the failures of one kernel on one architecture."""

    def __init__(
        self,
        options: Recording,
        results: ResultTable,
        draft: Draft,
        kernel: str,
        comparisons: Sequence[Comparison],
    ) -> None:
        """`kernel` is what its new entries call it."""
        self._options, self._results, self._draft, self._kernel = options, results, draft, kernel
        # A regression needs an entry of its own, whatever older one covers it.
        told = [each for each in comparisons if regressions.can_tell(each)]
        self._regressed = {x.row for each in told for x in regressions.regressions(each)}
        self._older = [*map(regressions.OlderEntries, told)]
        # An entry may be for several kernels, and an earlier one may have raised it.
        latest = {entry.name: entry for entry in draft.known.entries}
        self._entries = {entry.name: latest.get(entry.name, entry) for entry in results.entries}
        self._wrong: set[str] = set()  # tensors whose small errors may be a refused defect's

    def record(self) -> None:
        groups: dict[str, list[Failure]] = {}
        uncovered = self._uncovered()
        gist_of = subjects(each.result for each in uncovered)
        for failure in uncovered:
            if not failure.ruling.is_slight:
                tensor, symptom = next(x for x in failure.ruling.left if x[1] != "imprecise")
                key = _GROUPS.get(tensor, tensor) if tensor else gist_of(failure.result)
                key = key if symptom in ("wrong", "nan") else symptom + key
                groups.setdefault(f"{key} {failure.result.broken}", []).append(failure)
        # What the comparison of values finds may account for what the trials do.
        by_trial = sorted(groups.values(), key=lambda each: bool(each[0].result.broken))
        for failures in by_trial:
            if failures[0].result.broken:
                failures = [x for x in self._uncovered(failures) if not x.ruling.is_slight]
            for when, members in self._condensed(failures, _trials(failures)):
                self._new_defect(when, members)
        # What a defect explains is its faint echo, and no gap, whether or not it was accepted.
        grown: dict[str, list[Failure]] = {}
        for failure in self._uncovered():
            for entry in failure.ruling.outgrown if failure.ruling.outcome == "grown" else ():
                grown.setdefault(entry.name, []).append(failure)
        for name, failures in grown.items():
            self._grown_gap(self._entries[name], failures)
        for when, members in self._condensed(self._uncovered()):
            self._new_gap(when, members)
        for entry in self._results.entries:
            if entry.blocks and (failures := self._results.covered_by(entry)):
                self._accept(entry, failures)

    def _uncovered(self, among: Sequence[Failure] = ()) -> list[Failure]:
        """Return the failures that the entries made so far leave, each with its new ruling."""
        left, results = [], self._results
        by_run = {run: results.entries_for(run, self._entries.values()) for run in results.runs}
        for failure in among or results.failures:
            entries = by_run[failure.run]
            if failure.row in self._regressed:
                entries = [
                    each for each in entries if not any(x.has(each, failure) for x in self._older)
                ]
            elif failure.ruling.covered:
                continue
            if not (ruling := rule(failure.result, entries)).covered:
                left.append(dataclasses.replace(failure, ruling=ruling))
        return left

    def _condensed(
        self, failures: list[Failure], trials: Sequence[str] = ()
    ) -> list[tuple[Predicate, list[Failure]]]:
        facts = [
            facts_of((x.alone and x.variant) or x.case, x.empty_rows)
            for x in (y.result for y in failures)
        ]
        passing = self._results.facts(
            (self._results.status == "pass") & self._results.tried(trials)
        )
        if not any(each.result.measurements for each in failures):
            # Only a comparison notes empty rows, so these failures merely seem to have none.
            passing = [(*each[:-1], False) for each in passing]
        shrunk = {number for number, each in enumerate(failures) if each.row is None}
        found = condense(facts, passing, shrunk) if failures else []
        return [(when, [failures[n] for n in members]) for when, members in found]

    def _new_defect(self, when: Predicate, failures: list[Failure]) -> None:
        left = [each for failure in failures for each in failure.ruling.left]
        symptoms = tuple(each for each in SYMPTOMS if each in {symptom for _, symptom in left})
        tensors = tuple(each for each in (*TENSORS, "dropout") if each in dict(left))
        raises = not tensors and {"hang", "leak"}.isdisjoint(symptoms)
        entry = dataclasses.replace(
            self._entry("defect", tensors[0] if tensors else symptoms[0], when, failures),
            properties=_trials(failures),
            symptoms=symptoms,
            tensors=tensors,
            message=_common_start(x.result.message for x in failures) if raises else "",
            error=_largest(failures, ("absolute",)),
            accepted=True,
        )
        if "wrong" in symptoms and not self._options.accept_defects:
            self._wrong.update(tensors)
        self._offer("defect", entry, failures, self._options.accept_defects)

    def _new_gap(self, when: Predicate, failures: list[Failure]) -> None:
        error = _largest(failures, ("worst", "rms", "mean"), min(x.run.budget for x in failures))
        entry = dataclasses.replace(
            self._entry("gap", next(iter(error)), when, failures),
            tensors=tuple(error),
            error=error,
            budget=min(each.run.budget for each in failures),
            reason=self._options.reason or self._likely_cause(failures),
        )
        self._offer("accuracy gap", entry, failures, self._wrong.isdisjoint(error))

    def _grown_gap(self, entry: Entry, failures: list[Failure]) -> None:
        error = {name: dict(figures) for name, figures in entry.error.items()}
        for name, figures in _largest(failures, ("worst", "rms", "mean"), entry.budget).items():
            for key, figure in figures.items() if name in error else ():
                error[name][key] = max(figure, error[name].get(key, 0))
        raised = dataclasses.replace(
            self._with_reason(entry, "Raised"),
            error=error,
            source=f"{entry.source} Raised from {self._source(failures)}".strip(),
        )
        allowed = bool(self._options.reason) and self._wrong.isdisjoint(error)
        self._offer("larger gap", raised, failures, allowed)

    def _accept(self, entry: Entry, failures: list[Failure]) -> None:
        accepted = dataclasses.replace(self._with_reason(entry, "Accepted"), accepted=True)
        self._offer("known defect", accepted, failures, self._options.accept_defects)

    def _with_reason(self, entry: Entry, verb: str) -> Entry:
        added = f". {verb}: {self._options.reason}"
        reason = entry.reason.removesuffix(added).rstrip(".") + added
        return dataclasses.replace(entry, reason=reason, link=self._options.link or entry.link)

    def _offer(self, what: str, entry: Entry, failures: list[Failure], allowed: bool) -> None:
        self._entries[entry.name] = entry
        results = self._results
        rows = results.matching(entry.when) & results.tried(entry.properties)
        passing = count(int((rows & (results.status == "pass")).sum()), "passing case")
        failing = count(len([*counted(failures)]), "failure")
        lines = [entry.effect(), f"When {entry.when}", f"It covers {failing} and {passing}."]
        if is_a_list(entry.when):
            lines.append("Too few cases failed to show a cause, so it only lists them.")
        if allowed:
            self._draft.put(entry)
        else:
            self._options.refused += 1
            is_only_a_gap = entry.is_gap and self._wrong.isdisjoint(entry.tensors)
            remedy = "--reason" if is_only_a_gap else "--accept-defects and --reason"
            lines.append(f"Fix it, or pass {remedy} to ship with it.")
        verb = "RECORDED" if allowed else "NOT RECORDED"
        self._options.said.append(paragraph(f"{verb} {what} {entry.name}, {results.title}", lines))

    def _entry(self, kind: str, about: str, when: Predicate, failures: list[Failure]) -> Entry:
        kernel = self._kernel
        stem = re.sub(r"[^a-z0-9]+", "-", f"{kernel.replace('.py:', ' ')} {about} {kind}".lower())
        known = (*self._results.known.entries, *self._draft.known.entries)
        taken = {*self._entries, *(each.name for each in known)}
        names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        return Entry(
            name=next(name for name in names if name not in taken),
            kind=kind,
            kernel=(glob.escape(kernel),),
            versions=self._pinned(failures),
            when=when,
            flaky=any(each.result.repeats in UNREPEATED for each in failures),
            reason=self._options.reason or "none given",
            link=self._options.link,
            source=f"Measured in {self._source(failures)}",
            # A run `--like` this one repeats the second, and so can show a fix.
            examples=tuple(str(each.result.case) for each in examples(failures)[:2]),
        )

    def _pinned(self, failures: list[Failure]) -> Versions:
        toolchains = [run.versions(self._results.kernel) for run in {x.run for x in failures}]
        wanted: dict[str, set[str]] = {}
        for library, versions in itertools.product(map(word, self._options.pin), toolchains):
            found = {word(name): version for name, version in versions.items()}
            if library not in found:
                raise unknown("library for --pin:", library, found)
            wanted.setdefault(library, set()).add(found[library].partition("+")[0].lower())
        return Versions({library: tuple(sorted(each)) for library, each in wanted.items()})

    def _source(self, failures: list[Failure]) -> str:
        runs = {failure.run for failure in failures}
        days = sorted({str(run.header.get("started", ""))[:10] for run in runs})
        toolchain = self._results.toolchain()
        device = toolchain.pop("device")
        libraries = (f"{x} {v}" for x, v in toolchain.items() if x not in ("python", "hypothesis"))
        tested = count(int(self._results.tested.sum()), "case")
        failed = len([*counted(failures)])
        return f"{failed:,} of {tested}, {days[-1]}, on {device} with {', '.join(libraries)}."

    def _likely_cause(self, failures: list[Failure]) -> str:
        declared = Arithmetic(**failures[0].run.about(self._results.kernel).get("arithmetic", {}))
        fits = Counter(looser for failure in failures for looser in failure.result.fits)
        most = [looser for looser, cases in fits.items() if cases == max(fits.values())]
        matches = ", or ".join(precision.described(declared, each) for each in most)
        return "No reason was given." + (f" The errors match {matches}." if matches else "")


def _trials(failures: Iterable[Failure]) -> tuple[str, ...]:
    return tuple(
        sorted(
            {
                x.result.trial
                for x in failures
                if x.result.trial and not (x.result.alone and x.result.variant)
            }
        )
    )


def _largest(failures: Iterable[Failure], keys: Sequence[str], budget: int = 1) -> Errors:
    """Return the largest finite errors of the tensors that no entry covers."""
    found: dict[str, dict[str, float]] = {}
    for failure in failures:
        for name in failure.result.measurements:
            if name in dict(failure.ruling.left):
                for key, figure in figures_of(under_budget(failure.result, name, budget)).items():
                    if key in keys and math.isfinite(figure):
                        figures = found.setdefault(name, {})
                        figures[key] = max(figures.get(key, 0.0), rounded_up(figure))
    return {name: found[name] for name in TENSORS if name in found}


def _common_start(messages: Iterable[str]) -> str:
    """Return the messages' common start. Numbers vary, so cut at the first if enough is left."""
    lines = [each.partition("\n")[0][:100] for each in messages]
    alike = itertools.takewhile(lambda letters: len({*letters}) == 1, zip(*lines, strict=False))
    start = "".join(letters[0] for letters in alike)
    wordy = re.split(r"\d", start)[0].rstrip(" ([=")
    return wordy if len(wordy) >= 25 else start.strip()
