"""A case that a kernel has been run on, as the trials and the diagnosis take it up."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Call
from attncheck.properties.readback import dropout
from attncheck.properties.triage.shrink import changed
from attncheck.properties.verdict.judge import Got, Judge, differing, measured
from attncheck.properties.verdict.result import Result
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.expected import Expectation
from attncheck.reference.problem import Problem

# Told of each trial and the case that it runs, so that a crash can be laid to the right one.
ANNOUNCE: ContextVar[Callable[[str | None, Case | None], None]] = ContextVar(
    "announce", default=lambda trial, variant: None
)


class NotApplicable(Exception):
    """The trial cannot be made on this case and kernel, and does not count as made."""


class Trial(NamedTuple):
    make: Callable[["CheckedCase"], Result | None]  # it returns a failure, or None
    #: How often it is chosen beside others that apply. With an infinite weight it always is.
    weight: float | Callable[["CheckedCase"], float] = 1.0


def require(condition: object) -> None:
    if not condition:
        raise NotApplicable


@dataclass(kw_only=True)
class CheckedCase:
    kernel: Kernel
    judge: Judge
    problem: Problem  # with the kernel's dropout mask
    got: Got
    expectation: Expectation
    within: Choices
    is_brief: bool = False  # it gets only some trials, and those may take short cuts
    #: The trial in progress, and the case that it last gave the kernel if that is another.
    trial: str | None = None
    variant: Case | None = None

    @property
    def case(self) -> Case:
        return self.problem.case

    @property
    def device(self) -> torch.device:
        return self.problem.q.device

    def begin(self, trial: str | None) -> None:
        self.trial, self.variant = trial, None
        ANNOUNCE.get()(trial, None)

    def varied(self, *options: dict[str, Any]) -> Case:
        """The case with the first of these changes that the kernel and the suite allow."""
        for changes in options:
            case = changed(self.kernel, self.case, changes)
            if case and not self.within.refusal(case):
                return case
        raise NotApplicable

    def call(self, problem: Problem | None = None, *, poisoned: bool = False) -> Call:
        problem = problem or self.problem
        if problem.case != self.case:
            require(not self.kernel.choices.refusal(problem.case))
            require(self.kernel.empty_rows or not Visibility(problem).has_empty_rows())
            self.variant = problem.case
            ANNOUNCE.get()(self.trial, problem.case)
        return Call(self.kernel, problem, poisoned=poisoned)

    def unchanged(self, got: Got, when: str) -> Result | None:
        """A failure unless these results are right for the case too. `when` says what differed."""
        ours = self.got
        new = {x: got[x] for x in differing({x: (got[x], ours[x]) for x in got if x in ours})}
        if all(x.passed for x in measured(new, self.expectation, self.case).values()):
            return None
        return self._failure(self.problem, {**ours, **new}, self.expectation, when)

    def right_for(self, problem: Problem, got: Got, when: str) -> Result | None:
        """A failure unless these are the results of another problem."""
        problem = without_unused_backward(dropout.with_keep(self.kernel, problem), got)
        return self._failure(problem, got, self.judge.expect(problem), when)

    def failure(self, kind: str, message: str, **details: Any) -> Result:
        name, case = self.kernel.name, self.case
        return Result(kernel=name, case=case, status="fail", kind=kind, message=message, **details)

    def _failure(
        self, problem: Problem, got: Got, expectation: Expectation, when: str
    ) -> Result | None:
        if not (result := self.judge.verdict(problem, got, expectation)).failed:
            return None
        result = self.judge.as_imprecise(result, without_unused_backward(problem, got), got)
        return dataclasses.replace(result, message=f"{result.message}\nThat was {when}.")


def without_unused_backward(problem: Problem, got: Got) -> Problem:
    """Without a backward pass if the results have none, which spares the reference's."""
    return dataclasses.replace(problem, dout=None) if got.keys() <= {"out", "lse"} else problem
