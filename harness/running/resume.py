"""`run --resume`: the arguments of a stored run, and what it has done."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from attncheck.properties.triage.causes import Cause, symptom
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase, features_of
from attncheck.reference.errors import InputError
from attncheck.reference.family import stored_case
from attncheck.running.plan import Request
from attncheck.suites.runs.stored_run import StoredRun, result_of
from attncheck.suites.search.tally import Tally

_AS_GIVEN = (
    *("seed", "cases", "time", "timeout", "workers", "adiffs", "properties"),
    *("reference", "reference_device"),
)
# What must stay the same, or the folder would mix two runs.
_SAME = {
    "suite_digest": "the suite's cases",
    "seed": "the seed",
    "properties": "the properties",
    "shard": "the shard",
    "architecture": "the architecture",
    "versions": "the toolchain",
    "kernels": "the kernels, their files or what they declare",
}


@dataclass
class Progress:
    """What a stored run has done for one kernel."""

    done: set[int] = field(default_factory=set)
    retried: set[BaseCase] = field(default_factory=set)  # and the failures, which need no retry
    seconds: float = 0.0


def completed(request: Request, runs: Sequence[StoredRun]) -> Request:
    """Return the request, with what it leaves out taken from the stored run."""
    run, header = runs[0], runs[0].header
    if "suite_digest" not in header or header.get("by") == "pytest":
        raise InputError(f"{run.path} was not made by `attncheck run`, so that cannot resume it")
    stored: dict[str, Any] = {key: header.get(key) for key in _AS_GIVEN}
    stored["shard"] = header.get("shard") and "{}/{}".format(*header["shard"])
    stored["device"] = ",".join(device for each in runs for device in each.header["devices"])
    if request.suite is None and request.like is None:
        stored |= {"like": header["like"]} if header.get("like") else {"suite": header["suite"]}
    changes = {key: value for key, value in stored.items() if getattr(request, key) is None}
    if not request.kernels:
        changes["kernels"] = [run.address(name) or name for name in header["kernels"]]
    return dataclasses.replace(request, **changes)


def require_same(run: StoredRun, header: dict[str, Any]) -> None:
    for key, what in _SAME.items():
        before: Any = run.header.get(key)
        now = header[key]
        if key == "kernels":  # a checkout may have moved
            before, now = ({k: v | {"address": None} for k, v in x.items()} for x in (before, now))
        if before != now:
            values = f" from {before} to {now}" if key in ("seed", "shard", "architecture") else ""
            raise InputError(f"cannot resume {run.path}: {what} changed{values}; start a new run")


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
        except (KeyError, TypeError, ValueError) as error:
            raise run.damaged(line, error) from None
        so_far.seconds = max(so_far.seconds, record.get("seconds", 0))
        if "unit" in record:
            so_far.done.add(record["unit"])
        if result.kind or "unit" not in record:
            so_far.retried.add(result.case)
        if not record.get("shrunk"):
            tally.add(result)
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
