"""Whether the folders are what they seem: whole runs, of one candidate, and not of the baseline."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from attncheck.adiffs.gate.comparison import Comparison
from attncheck.adiffs.gate.finding import Finding
from attncheck.adiffs.results import ResultTable
from attncheck.kernels import sources
from attncheck.properties.verdict.result import STATUSES
from attncheck.reference.wording import listing
from attncheck.suites.runs.header import changed_sources, differences
from attncheck.suites.runs.stored_run import StoredRun

_LEAST_SHARE_OF_A_SIBLING = 0.25  # for a shard that ran out of time


def findings(
    runs: Sequence[StoredRun],
    baselines: Sequence[StoredRun],
    results: Sequence[ResultTable],
    comparisons: Sequence[Comparison],
) -> Iterator[Finding]:
    """Yield the findings on the folders. Ask after their results have been read."""
    for role, side in (("", runs), ("the baseline ", baselines)):
        for run in side:
            if why := run.unfinished():
                yield _finding(run, "unfinished run", f"{role}{run.path}: {why}")
        divisions = _divisions(side)
        for shards in divisions:
            yield from _missing(role, shards, divisions)
            yield from _cut_short(role, shards)
    earlier = {run.id: run for run in baselines}
    for run in (each for each in runs if each.id in earlier):
        copy = "" if run.path.samefile(earlier[run.id].path) else "a copy of "
        headline = f"{run.path} is {copy}the baseline {earlier[run.id].path}"
        yield _finding(run, "no candidate", headline, ["Test the candidate with `run --like`."])
    yield from _mixed(results, comparisons)


def _divisions(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Group the shards that are parts of one run."""
    found: list[list[StoredRun]] = []
    for run in (each for each in runs if "shard" in each.header):
        if same := next((each for each in found if not _differences(each[0], run)), None):
            same.append(run)
        else:
            found.append([run])
    return found


def _differences(first: StoredRun, second: StoredRun) -> list[str]:
    found = differences(first.header, second.header, across_machines=True)
    if first.header.get("cases") != second.header.get("cases"):
        found.append("--cases changed")
    if first.header["shard"][1] != second.header["shard"][1]:
        found.append("the number of shards changed")
    return found


def _missing(
    role: str, shards: list[StoredRun], divisions: list[list[StoredRun]]
) -> Iterator[Finding]:
    first, total = shards[0], shards[0].header["shard"][1]
    absent = sorted({*range(1, total + 1)} - {each.header["shard"][0] for each in shards})
    if absent:
        numbers = ", ".join(f"{number}/{total}" for number in absent[:20])
        others = (x for x in itertools.chain(*divisions) if x.header["shard"][0] in absent)
        near = [(x, _differences(first, x)) for x in others if x.architecture == first.architecture]
        details = [
            f"{other.path} is no part of it: {'; '.join(changes)}."
            for other, changes in sorted(near, key=lambda each: len(each[1]))[:1]
        ]
        headline = f"{role}{first.path} is one of {total} shards, and no run is {numbers}"
        yield _finding(first, "missing shard", headline, details)


def _cut_short(role: str, shards: list[StoredRun]) -> Iterator[Finding]:
    """Yield the shards whose time ran out long before that of another."""
    for place in range(len(shards[0].header["kernels"])):
        summaries = [run.summary(sorted(run.header["kernels"])[place]) for run in shards]
        done = [sum(each.get(status, 0) for status in STATUSES) for each in summaries]
        for run, summary, cases in zip(shards, summaries, done, strict=True):
            was_timed = summary.get("timed_out") or "time" in run.header
            if was_timed and cases < _LEAST_SHARE_OF_A_SIBLING * max(done) and not run.unfinished():
                why = (
                    f"its time ran out after {cases:,} results, and another shard has {max(done):,}"
                )
                yield _finding(run, "unfinished run", f"{role}{run.path}: {why}")


def _mixed(results: Sequence[ResultTable], comparisons: Sequence[Comparison]) -> Iterator[Finding]:
    """Yield a finding for each kernel whose runs, on any architectures, had different sources."""
    by_kernel: dict[object, list[ResultTable]] = {}
    for each in results:
        by_kernel.setdefault(each.identity.key, []).append(each)
    for pair in comparisons:  # two checkouts may both stand in for one kernel of the baseline
        if pair.candidate.identity.is_ambiguous:
            by_kernel.setdefault((pair.baseline, pair.candidate.kernel), []).append(pair.candidate)
    for tables in by_kernel.values():
        # One run stands for all that have the same architecture and digests.
        forms = {
            str([run.architecture, *map(about.get, ("sources", "source_digest"))]): (run, about)
            for each in tables
            for run, about in zip(each.runs, each.abouts, strict=True)
        }
        for (first, one), (second, other) in itertools.combinations(forms.values(), 2):
            # Another architecture may take its function from another file.
            is_comparable = first.architecture == second.architecture or (
                one.get("sources") and other.get("sources")
            )
            if is_comparable and (changed := changed_sources(one, other, across_machines=True)):
                headline = (
                    f"{first.path} and {second.path} tested different sources of {tables[0].kernel}"
                )
                yield _finding(second, "mixed runs", headline, [f"Changed: {listing(changed)}."])
                break


def reservations(results: ResultTable, comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Yield each sign that the runs may not be of today's candidate, or not like the baseline's."""
    about, cards = results.abouts[0], _cards(results)
    file = Path(about.get("address", "").rpartition(":")[0])
    with contextlib.suppress(OSError):
        if file.suffix == ".py" and sources.digest(file) not in about.get("sources", {}).values():
            yield from ["its file has changed since the run"] * bool(about.get("sources"))
    if len({run.header.get("device_name") for run in results.runs}) > 1 and not comparisons:
        yield f"its runs were on different devices, {cards}"
    for old in (each.baseline for each in comparisons):
        if _cards(old) != cards:
            yield f"run on {cards}, and the baseline on {_cards(old)}"
        if old.runs[0].header.get("started", "") > results.runs[0].header.get("finished", "~"):
            yield "it is older than its baseline"
        if "declared" not in old.abouts[0]:
            yield "its baseline did not record its claims or determinism"


def _cards(results: ResultTable) -> str:
    return listing(sorted({str(run.header.get("device_name")) for run in results.runs}))


def _finding(run: StoredRun, kind: str, headline: str, details: Sequence[str] = ()) -> Finding:
    return Finding(kind=kind, architecture=run.architecture, headline=headline, details=details)
