"""One case, with its verdict explained."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic

import torch

from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.ruling import rule
from attncheck.kernels import registry
from attncheck.kernels.contract import Function
from attncheck.properties import trials
from attncheck.properties.autotuning import pins
from attncheck.properties.expectations.source import AUTO, ReferenceOptions
from attncheck.properties.selection import TrialSelection, members, unmet
from attncheck.properties.verdict.result import FATAL, SOME_TRIALS
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError, about
from attncheck.reference.family import parse_case
from attncheck.running import reproducing, text
from attncheck.running.known import KnownHere
from attncheck.running.report import Report
from attncheck.suites.search import variants
from attncheck.suites.search.explaining import explained
from attncheck.suites.suite import read_seconds
from attncheck.suites.workers import devices, processes
from attncheck.suites.workers.runners import InProcess, Listener, Runner, Worker
from attncheck.suites.workers.timeouts import TimeoutPolicy

_DIAGNOSIS_SECONDS = 10


def replay(
    kernel: Function | str,
    case: BaseCase | str,
    device: str | torch.device | None,
    *,
    properties: str | Sequence[str] | None = None,
    after: Sequence[str] = (),
    time: float | None = None,
    timeout: float | None = None,
    script: Path | None = None,
    options: ReferenceOptions = AUTO,
    show_output: Callable[[str], None] = lambda _: None,
    listener: Listener | None = None,
) -> Report:
    """Check one case, in a worker if there is a timeout. The cases in `after` run first."""
    with about("time"):
        seconds = math.inf if time is None else read_seconds(time)
    earlier = [*map(parse_case, after)]
    case = case if isinstance(case, BaseCase) else parse_case(case)
    with about("property"):
        asked = () if properties is None else trials.read_selection(properties)
    if script:
        if earlier:
            raise InputError("--script holds one case, so leave out --after")
        reproducing.require_free(script)
    chosen = devices.resolve(device)
    found = registry.resolve(kernel, chosen)
    for each in (*earlier, case):
        found.require_family(each.schema.op, "the case")
    registry.require_device(found, chosen)
    trials.exemptions(found)
    found.choices.refusal(found.adopt(case))  # a predicate that raises is the user's to mend
    runner: Runner = InProcess(found, chosen, options)
    if timeout is not None and processes.AVAILABLE:
        threads = torch.get_num_threads()
        runner = Worker(found, chosen, TimeoutPolicy(timeout), threads, options=options)
    with closing(runner):
        for each in earlier:
            runner.check(each)
        runner.listener, names = listener, members(asked or ["all"])
        result = runner.check(case, selection=TrialSelection(names=names, seconds=seconds))
        runner.listener = None
        if isinstance(runner, Worker) and result.kind not in FATAL:
            show_output(runner.output())
        if result.failed and not earlier:
            if alone := variants.alone(runner, result, runner.check):
                result = variants.without_blame(result, alone)
            result = explained(runner, result, monotonic() + _DIAGNOSIS_SECONDS)
    if result.status == "oom":
        raise InputError(result.message)
    # Entries are named, but one case gets its plain verdict, so that it can be bisected.
    known = KnownHere(Adiffs(), chosen).entries(found) if result.failed else []
    entries = rule(result, known).entries if known else ()
    verdict = text.verdict(found, result, entries)
    if not result.failed and (tried := pins.summary(result.trials)):
        verdict += f"\nTried {tried}."
    if untried := unmet(asked, result.trials) if result.status == "pass" else []:
        why = text.untried(found, untried[0])
        if SOME_TRIALS in result.unchecked:
            why = f"{untried[0]} was not tried, since the time ran out"
        elif untried[0] in result.unchecked:
            why = f"{untried[0]} was not tried, since {result.unchecked[untried[0]]}"
        verdict += f"\nNOT TESTED: {why}."
    if script and result.failed:
        verdict += f"\n{reproducing.write(script, found, result, chosen, timeout)}"
    elif script:
        verdict += "\nNo script was written, since the case did not fail."
    return Report.of(result, verdict, is_complete=not untried)
