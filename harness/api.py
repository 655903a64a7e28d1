"""Checking a kernel from Python."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from attncheck import text
from attncheck.adiffs.entry import Entry
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.ruling import rule
from attncheck.kernels import registry
from attncheck.kernels.contract import Function, Kernel
from attncheck.known import KnownHere
from attncheck.properties import agreement
from attncheck.properties.result import STATUSES, Result
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, Unavailable
from attncheck.run import Report, Run
from attncheck.suites import devices


class CheckFailed(AssertionError):
    """A kernel failed, or nothing could be tested. `report` holds the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def check(
    kernel: Function | str,
    suite: str | Path = "smoke",
    *,
    device: str | torch.device | None = None,
    time: float | None = None,
    cases: int | None = None,
    seed: int = 0,
    adiffs: str | Path | None = None,
    out: str | Path | None = None,
) -> Report:
    """Fuzz a kernel as `attncheck run` does, and raise `CheckFailed` unless it passes.

    A run folder is written only if `out` is given.
    """
    __tracebackhide__ = True
    if registry.LOADING.get():
        return _SKIPPED
    try:
        run = Run.plan(
            [kernel], suite, device=device, time=time, cases=cases, seed=seed, adiffs=adiffs
        )
    except Unavailable as error:
        raise CheckFailed(_without_results(f"Nothing was tested: {error}")) from None
    if out is not None:
        run.open_folder(Path(out))
    run.search()
    report = run.report()
    if not report.passed:
        raise CheckFailed(report)
    for caveat in (*run.known(), *text.caveats(run.tallies[0])):
        warnings.warn(caveat, stacklevel=2)
    return report


def check_case(
    kernel: Function | str, case: Case | str, *, device: str | torch.device | None = None
) -> Report:
    """Check one case as `attncheck replay` does, and raise `CheckFailed` if the kernel fails.

    A declined or uninformative case raises nothing, and its report has `passed` False.
    """
    __tracebackhide__ = True
    if registry.LOADING.get():
        return _SKIPPED
    try:
        chosen = devices.resolve(device)
        found = registry.resolve(kernel, chosen)
        registry.require_device(found, chosen)
    except Unavailable as error:
        raise CheckFailed(_without_results(f"Nothing was tested: {error}")) from None
    with devices.current(chosen):
        parsed = case if isinstance(case, Case) else Case.parse(case)
        result = agreement.check_case(found, parsed, chosen)
    if result.status == "oom":
        raise InputError(result.message)
    report = Report(
        counts={status: int(status == result.status) for status in STATUSES},
        failures=[result.case] if result.failed else [],
        passed=result.status == "pass",
        text=text.verdict(found, result, _entries_covering(found, result, chosen)),
    )
    if result.failed:
        raise CheckFailed(report)
    return report


def _entries_covering(kernel: Kernel, result: Result, device: torch.device) -> Sequence[Entry]:
    """For information only: one case gets its plain verdict, so that it can be bisected."""
    if not result.failed:
        return ()
    return rule(result, KnownHere(Adiffs(), device).entries(kernel)).entries


def _without_results(message: str) -> Report:
    return Report(counts=dict.fromkeys(STATUSES, 0), failures=[], passed=False, text=message)


# What a check at a file's top level gives while the file is imported for its kernel. It says
# `passed` so that an assertion beside it does not stop the import.
_SKIPPED = dataclasses.replace(_without_results("not run during this import"), passed=True)
