"""One case, with its verdict explained."""

from collections.abc import Callable, Sequence

import torch

from attncheck import text
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.ruling import rule
from attncheck.kernels import registry
from attncheck.kernels.contract import Function
from attncheck.known import KnownHere
from attncheck.properties.result import FATAL, STATUSES
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError
from attncheck.run import Report
from attncheck.suites import devices, processes
from attncheck.suites.patience import Patience
from attncheck.suites.runners import InProcess, Runner, Worker


def replay(
    kernel: Function | str,
    case: Case | str,
    device: str | torch.device | None,
    *,
    after: Sequence[str] = (),
    timeout: float | None = None,
    show_output: Callable[[str], None] = lambda _: None,
) -> Report:
    """With a timeout, it runs in a worker. `after` holds cases to run first in the same process."""
    cases = [*map(Case.parse, after), case if isinstance(case, Case) else Case.parse(case)]
    chosen = devices.resolve(device)
    found = registry.resolve(kernel, chosen)
    registry.require_device(found, chosen)
    runner: Runner = InProcess(found, chosen)
    if timeout is not None and processes.AVAILABLE:
        runner = Worker(found, chosen, Patience(timeout), torch.get_num_threads())
    try:
        for each in cases:
            result = runner.check(each)
        if isinstance(runner, Worker) and result.kind not in FATAL:
            show_output(runner.output())
    finally:
        runner.close()
    if result.status == "oom":
        raise InputError(result.message)
    # Entries are named, but one case gets its plain verdict, so that it can be bisected.
    entries = (
        rule(result, KnownHere(Adiffs(), chosen).entries(found)).entries if result.failed else ()
    )
    return Report(
        counts={status: int(status == result.status) for status in STATUSES},
        failures=[result.case] if result.failed else [],
        passed=result.status == "pass",
        text=text.verdict(found, result, entries),
    )
