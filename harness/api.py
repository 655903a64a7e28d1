"""Checking a kernel from Python."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from attncheck.kernels import registry
from attncheck.kernels.contract import Function
from attncheck.properties.verdict.result import STATUSES
from attncheck.reference.case import Case
from attncheck.reference.errors import Unavailable
from attncheck.running import text
from attncheck.running.plan import Request, read_reference_options
from attncheck.running.replaying import replay
from attncheck.running.report import Report
from attncheck.running.run import Run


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
    properties: str | Sequence[str] | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    adiffs: str | Path | None = None,
    out: str | Path | None = None,
    reference: str | None = None,
    reference_device: str | torch.device | None = None,
    fail_fast: bool = False,
    steer: bool = True,
    raises: bool = True,
) -> Report:
    """Fuzz a kernel as `attncheck run` does, and raise `CheckFailed` unless it passes.

    A function runs in this process, with all its state, unless `workers` or `timeout` is given.
    A kernel that is given by name runs in a worker. A run folder is written only if `out` is given.
    With `raises=False` it returns the report whatever that says.
    """
    __tracebackhide__ = True
    if registry.LOADING.get():
        return _SKIPPED
    if workers is None and timeout is None and not isinstance(kernel, str):
        workers = int(device == "all" or "," in str(device))
    request = request_from(locals(), kernels=[kernel])
    try:
        run = Run(request)
    except Unavailable as error:
        return not_passed(_without_results(f"Nothing was tested: {error}"), raises)
    if out is not None:
        run.open_folder(Path(out))
    run.search()
    report = run.report()
    if not report.passed:
        return not_passed(report, raises)
    known = [text.known(*each) for part in run.parts for each in part.known()]
    for caveat in (*known, *(each for tally in run.tallies for each in text.caveats(tally))):
        warnings.warn(caveat, stacklevel=2)
    return report


def check_case(
    kernel: Function | str,
    case: Case | str,
    *,
    device: str | torch.device | None = None,
    properties: str | Sequence[str] | None = None,
    reference: str | None = None,
    reference_device: str | torch.device | None = None,
    time: float | None = None,
    raises: bool = True,
) -> Report:
    """Check one case as `attncheck replay` does, and raise `CheckFailed` if the kernel fails.

    A declined or uninformative case raises nothing, and its report has `passed` False. `time`
    bounds the trials, in seconds. With `raises=False` it returns the report of a failure too.
    """
    __tracebackhide__ = True
    if registry.LOADING.get():
        return _SKIPPED
    try:
        options = read_reference_options(reference, reference_device)
        report = replay(kernel, case, device, properties=properties, options=options, time=time)
    except Unavailable as error:
        return not_passed(_without_results(f"Nothing was tested: {error}"), raises)
    return not_passed(report, raises) if report.failures else report


def as_tests(
    kernel: Function | str,
    suite: str | Path = "smoke",
    *,
    cases: int | None = None,
    seed: int | None = None,
    properties: str | Sequence[str] | None = None,
) -> Callable[..., None]:
    """Return a pytest test with an item for each of the suite's cases. Name it `test_something`."""

    def test(self: object = None, /, *, attncheck_unit: Any) -> None:
        __tracebackhide__ = True
        attncheck_unit()

    given = {"suite": suite, "cases": cases, "seed": seed, "properties": properties}
    vars(test)["attncheck"] = {"kernels": [kernel], **given}
    return test


def not_passed(report: Report, raises: bool) -> Report:
    __tracebackhide__ = True
    if raises:
        raise CheckFailed(report) from None
    return report


def request_from(arguments: Mapping[str, Any], **changes: Any) -> Request:
    """Return the request that takes each field from `changes`, or the argument of its name."""
    names = arguments.keys() & {field.name for field in dataclasses.fields(Request)}
    return Request(**{name: arguments[name] for name in names} | changes)


def _without_results(message: str) -> Report:
    return Report(counts=dict.fromkeys(STATUSES, 0), failures=[], passed=False, text=message)


# What a check at a file's top level gives while the file is imported for its kernel. It says
# `passed` so that an assertion beside it does not stop the import.
_SKIPPED = dataclasses.replace(_without_results("not run during this import"), passed=True)
