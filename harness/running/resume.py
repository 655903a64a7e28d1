"""`run --resume`: the arguments of a stored run, and what it has done."""

import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from attncheck.properties.triage.causes import Cause, symptom
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase, features_of
from attncheck.reference.errors import InputError
from attncheck.reference.family import stored_case
from attncheck.running.plan import Plan, Request
from attncheck.suites.runs.header import differences, read
from attncheck.suites.runs.stored_run import Record, StoredRun, result_of
from attncheck.suites.search.tally import Tally
from attncheck.suites.steering.feedback import ALL_WATCHED

_AS_GIVEN = (
    *("seed", "cases", "time", "timeout", "workers", "adiffs", "properties"),
    *("reference", "reference_device", "steer"),
)
_MOST_RECHECKS, _LEAST_RECHECKS, _RECHECK_SECONDS = 40, 12, 20


@dataclass
class Progress:
    """What a stored run has done for one kernel."""

    done: set[int] = field(default_factory=set)
    retried: set[BaseCase] = field(default_factory=set)  # and the failures, which need no retry
    seconds: float = 0.0
    passed: list[BaseCase] = field(default_factory=list)  # a few, with all the features of the rest
    #: What steering learns from again: results with their paths, and whether each was steered.
    lessons: list[tuple[Result, list[str], bool]] = field(default_factory=list)
    _kinds: set[object] = field(default_factory=set)

    def add(self, record: Record, result: Result, paths: list[str]) -> None:
        if not record.get("shrunk") and ("steered" in record or len(self.lessons) < ALL_WATCHED):
            self.lessons.append((result, paths, "steered" in record))
        self.seconds = max(self.seconds, record.get("seconds", 0))
        if "unit" in record:
            self.done.add(record["unit"])
        if result.kind or "unit" not in record:
            self.retried.add(result.case)
        if result.status == "pass" and len(self.passed) < _MOST_RECHECKS:
            kinds = {*features_of(result.case), getattr(result.case, "dtype", None)}
            if len(self.passed) < _LEAST_RECHECKS or kinds - self._kinds:
                self.passed.append(result.case)
                self._kinds |= kinds


def completed(request: Request, runs: Sequence[StoredRun]) -> Request:
    """Return the request, with what it leaves out taken from the stored run."""
    run, header = runs[0], runs[0].header
    if not header.keys() >= {"suite", "suite_digest", "devices"} or header.get("by") == "pytest":
        raise InputError(f"{run.path} was not made by `attncheck run`, so that cannot resume it")
    stored: dict[str, Any] = {key: header.get(key) for key in _AS_GIVEN}
    if header.get("properties_by_suite"):
        del stored["properties"]
    stored["shard"] = header.get("shard") and "{}/{}".format(*header["shard"])
    stored["device"] = ",".join(device for each in runs for device in each.header["devices"])
    if request.suite is None and request.like is None:
        stored |= {"like": header["like"]} if header.get("like") else {"suite": header["suite"]}
    changes = {key: value for key, value in stored.items() if getattr(request, key) is None}
    if not request.kernels:
        changes["kernels"] = [run.address(name) or name for name in header["kernels"]]
    return dataclasses.replace(request, **changes)


def require_same(run: StoredRun, header: dict[str, Any]) -> None:
    """Raise `InputError` if going on would mix two runs in one folder."""
    changes = differences(run.header, read(json.loads(json.dumps(header))))
    if run.header.get("shard") != (header["shard"] or None):
        changes.append(f"the shard changed from {run.header.get('shard')} to {header['shard']}")
    if not changes and run.header["kernels"].keys() != header["kernels"].keys():
        changes.append(f"the kernels changed from {', '.join(run.header['kernels'])}")
    if changes:
        raise InputError(f"cannot resume {run.path}: {'; '.join(changes)}; start a new run")


def require_same_results(run: StoredRun, plan: Plan, tally: Tally, progress: Progress) -> None:
    """Run some cases that passed again. Digests miss a rebuilt library or another setting."""
    if tally.counts["fail"] or not progress.passed:
        return
    with closing(plan.runners(tally.kernel)[0]) as runner:
        runner.start()
        deadline = time.monotonic() + _RECHECK_SECONDS
        for case in itertools.takewhile(lambda _: time.monotonic() < deadline, progress.passed):
            result = plan.known.mark(tally.kernel, runner.check(case))
            if result.status in ("fail", "declined"):
                now = result.title if result.failed else "the kernel declines it"
                raise InputError(
                    f"cannot resume {run.path}: {tally.kernel.name} has changed, or is flaky; "
                    f"start a new run. This case passed then, and now: {now}\n  {case}"
                )


def is_over(run: StoredRun, request: Request) -> bool:
    """Return whether the run has finished, with the same limits. Ask after `restore`."""
    limits = all(getattr(request, key) == run.header.get(key) for key in ("cases", "time"))
    return limits and not run.unfinished()


def restore(
    run: StoredRun, tallies: Sequence[Tally], mark_known: Callable[[Tally, Result], Result]
) -> dict[str, Progress]:
    """Fill the tallies. Of the causes, one comes back for each symptom and each shrunk case."""
    by_name = {tally.kernel.name: tally for tally in tallies}
    progress = {name: Progress() for name in by_name}
    unshrunk: dict[tuple[Any, ...], tuple[Tally, Result]] = {}
    for line, record in run.records():
        try:
            tally, so_far = by_name[record["kernel"]], progress[record["kernel"]]
            result = mark_known(tally, result_of(record, stored_case(record["case"])))
            so_far.add(record, result, paths := tally.path_numbers.read(record))
        except (KeyError, TypeError, ValueError) as error:
            raise run.damaged(line, error) from None
        if not record.get("shrunk"):
            tally.add(result, paths, is_steered="steered" in record)
        if "mishap" in record and result.case not in tally.mishaps:
            tally.mishaps.append(result.case)
        if result.failed and record.get("shrunk"):
            _add_cause(tally, result, minimal=True)
        elif result.failed:
            unshrunk.setdefault((tally, symptom(result)), (tally, result))
    for tally, result in unshrunk.values():
        if all(symptom(each.example) != symptom(result) for each in tally.causes):
            _add_cause(tally, result, minimal=False)
    return progress


def _add_cause(tally: Tally, example: Result, *, minimal: bool) -> None:
    form = symptom(example), features_of(example.case)
    if all(form not in each.forms for each in tally.causes):
        tally.causes.append(Cause(example, minimal, example.fits, [form]))
