"""All that a report says, as plain data. The JSON report is this, and the others show it."""

import dataclasses
import math

from attncheck.adiffs import audit
from attncheck.adiffs.entry import Entry
from attncheck.adiffs.gate.failures import grouped
from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.reports import statistics
from attncheck.adiffs.reports.statistics import Data
from attncheck.adiffs.results import Failure, ResultTable, counted, examples
from attncheck.kernels.naming import short_name
from attncheck.properties.verdict.result import KINDS
from attncheck.suites.runs.stored_run import StoredRun

REPORT_VERSION = 1
_STATES = ("grew", "seen", "fixed", "not seen", "not tested")
_OUTCOMES = ("new", "grown", "unaccepted", "known")


def summarise(gate: Gate, most_failures: int | None = None) -> Data:
    """Return the report's data. The groups of failures share `most_failures` examples, if given."""
    groups = [group for results in gate.results for group in _failure_groups(results)]
    shares = _shares([len(failures) for _, failures in groups], most_failures)
    return {
        "version": REPORT_VERSION,
        "passed": gate.passed,
        "conclusion": gate.conclusion(),
        "caveats": gate.caveats(),
        "findings": [{"title": x.title, **dataclasses.asdict(x)} for x in gate.findings],
        "architectures": architectures(gate),
        "kernels": [_kernel(gate, results) for results in gate.results],
        "failures": [
            group
            | {"examples": [*map(_failure, failures[:share])], "omitted": len(failures) - share}
            for (group, failures), share in sorted(
                zip(groups, shares, strict=True), key=lambda x: _OUTCOMES.index(x[0][0]["outcome"])
            )
        ],
        "known": known_problems(gate),
        "accepted": accepted_changes(gate),
        "runs": [_run(run, "candidate") for run in gate.runs]
        + [_run(run, "baseline") for run in gate.baseline_runs],
    }


def architectures(gate: Gate) -> list[Data]:
    return [
        {"name": name, "tier": gate.tier(name), "verdict": gate.verdict_on(name)}
        for name in gate.architectures
    ]


def known_problems(gate: Gate) -> list[Data]:
    """Return the entries for the runs' kernels and toolchains, with what they showed of each."""
    found = [_entry(gate, results, entry) for results in gate.results for entry in results.entries]
    return sorted(found, key=lambda each: (each["architecture"], _STATES.index(each["state"])))


def accepted_changes(gate: Gate) -> list[Data]:
    """Return the drift and the weaker declarations that ship because they were accepted."""
    return [dataclasses.asdict(each) for each in gate.accepted]


def _entry(gate: Gate, results: ResultTable, entry: Entry) -> Data:
    failing = len([*counted(results.covered_by(entry))])
    cases = int(audit.exercised(entry, results).sum())
    measured = (x.result.measurements for x in results.covered_by(entry))
    errors = [x[name].max_abs_error for x in measured for name in entry.tensors if name in x]
    if results.outgrew(entry):
        state = "grew"
    elif audit.is_fixed(entry, results) and audit.example_passed(entry, results):
        state = "fixed"
    else:
        state = "seen" if failing else "not seen" if cases else "not tested"
    return {
        "architecture": results.architecture,
        "tier": gate.tier(results.architecture),
        "kernel": results.kernel,
        "name": entry.name,
        "kind": entry.label,
        "versions": str(entry.versions),
        "when": str(entry.when),
        "effect": entry.effect(),
        "error": entry.error,
        "reason": entry.reason,
        "link": entry.link,
        "source": entry.source or "The entry does not say where its figures came from.",
        "state": state,
        "cases": max(cases, failing),
        "failing": failing,
        "largest_error": max(filter(math.isfinite, errors), default=None),
    }


def _kernel(gate: Gate, results: ResultTable) -> Data:
    pairs = [each for each in gate.pairs if each.comparison.candidate is results]
    comparisons = [each for each in gate.comparisons if each.candidate is results]
    return {
        "architecture": results.architecture,
        "kernel": results.kernel,
        "short_name": short_name(results.kernel),
        "toolchain": results.toolchain(),
        "features": statistics.features(results),
        "errors": statistics.errors(results),
        "trends": {x: statistics.trend(results, x) for x in ("seq_k", "seq_q", "head_dim")},
        "baseline": statistics.against_baseline(pairs, gate.drifts),
        "changes": [change for each in comparisons for change in each.changes()],
        "coverage": statistics.coverage(results),
    }


def _failure_groups(results: ResultTable) -> list[tuple[Data, list[Failure]]]:
    where = {"architecture": results.architecture, "kernel": results.kernel}
    return [
        (where | {"outcome": outcome, "subject": text, "cases": cases}, examples(failures))
        for (outcome, text), failures in grouped(results.failures).items()
        if (cases := len([*counted(failures)])) or outcome != "known"
    ]


def _shares(sizes: list[int], total: int | None) -> list[int]:
    """Divide `total` as evenly as possible, giving no group more than its size."""
    if total is None:
        return sizes
    shares = [0] * len(sizes)
    for done, place in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[place] = min(sizes[place], -(-total // (len(sizes) - done)))
        total -= shares[place]
    return shares


def _failure(failure: Failure) -> Data:
    result = failure.result
    return {
        "case": str(result.case),
        "shrunk": failure.row is None,
        "kind": KINDS[str(result.kind)],
        "trial": result.trial,
        "tensor": result.tensor,
        "message": result.message,
        "diagnosis": result.diagnosis,
        "key_map": result.key_map and vars(result.key_map),
        "repeats": result.repeats,
        "before": result.before,
        "replay": failure.replay,
        "heat_map": result.heat_map and vars(result.heat_map),
    }


def _run(run: StoredRun, role: str) -> Data:
    keys = ("architecture", "device_name", "suite", "seed", "shard", "started", "finished")
    return {"role": role, "path": str(run.path), **{key: run.header.get(key) for key in keys}}
