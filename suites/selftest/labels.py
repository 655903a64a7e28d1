"""Whether what a run would report of a planted fault is true: its label, and its cause."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from attncheck.kernels.contract import Kernel
from attncheck.kernels.fault_truths import MECHANISMS, TRUTHS, Truth
from attncheck.properties.triage.causes import Cause
from attncheck.properties.verdict.result import UNREPEATED, Result
from attncheck.suites.combinations import Combinations, labels_of
from attncheck.suites.search.checker import Checker
from attncheck.suites.search.tally import Tally
from attncheck.suites.suite import Suite
from attncheck.suites.units import Unit
from attncheck.suites.workers.runners import Runner

FURTHER_CASES = 20  # after the one that caught it, so that a cause can be reported twice


@dataclass(frozen=True)
class Grade:
    """Each field says what was wrong with the report, or is None."""

    label: str | None
    cause: str | None
    is_excused: bool  # some failure of a wrong answer was called imprecise


def graded(runner: Runner, suite: Suite, first: Result, units: Iterable[Unit]) -> Grade:
    """Triage the units as a run would. The first of them is the one that failed as `first`."""
    kernel, failures = runner.kernel, [first]
    truth, tally = TRUTHS[kernel.name.rpartition(":")[2]], Tally(kernel, Combinations(()))

    def store(result: Result, *, shrunk: bool = False, unconfirmed: bool = False) -> None:
        failures.extend([result] * result.failed)

    checker = Checker(tally, replace(suite, shrink_time=20), lambda result: result)
    for unit in units if first.kind != "hang" else ():  # each hang would take a timeout
        checker.do(runner, unit, store)
    causes = tally.causes or [Cause(first, minimal=False, fits=first.fits)]
    mislabelled = [x.example for x in causes if x.example.kind not in truth.kinds.split()]
    wrong = [*filter(None, (_untrue(kernel, truth, each) for each in causes))]
    wrong += [f"it is reported as {len(causes)} causes"] * (len(causes) > 1)
    return Grade(
        label=next((f"{x.title}, on {x.case}" for x in mislabelled), None),
        cause=next(iter(wrong), None),
        is_excused=not truth.shortcuts and any(each.kind == "imprecise" for each in failures),
    )


def _untrue(kernel: Kernel, truth: Truth, cause: Cause) -> str | None:
    example = cause.example
    if example.blamed in MECHANISMS and example.blamed not in truth.mechanisms.split():
        return f"the {example.blamed} property is blamed, on {example.case}"
    if truth.shortcuts:
        offered = {key for each in cause.fits for key in each.looser_than(kernel.arithmetic)}
        is_true = offered == {*truth.shortcuts.split()}
        return None if is_true else f"{' and '.join(sorted(offered)) or 'nothing'} is offered"
    if not cause.minimal or example.repeats in UNREPEATED:
        return None  # the report names no feature
    labels = example.case.schema.labels
    optional = {
        labels[x] for x, off in example.case.schema.off.items() if kernel.choices.allows(x, off)
    }
    needless = labels_of(example.case) & optional - {*truth.features.split()}
    return (
        f"it is said to need {', '.join(sorted(needless))}, on {example.case}" if needless else None
    )
