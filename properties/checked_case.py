"""A case that a kernel has been run on, as the trials and the diagnosis take it up."""

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.calling.call import Call
from attncheck.properties.observer import Observer
from attncheck.properties.readback import dropout
from attncheck.properties.verdict.judge import Got, Judge, copied, differing, measuring
from attncheck.properties.verdict.result import SOME_TRIALS, Result
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.expected import Expectation
from attncheck.reference.features.functions.calling import FunctionError
from attncheck.reference.problem import Problem
from attncheck.reference.tensors import GRADIENTS


class NotApplicable(Exception):
    """The trial cannot be made on this case and kernel, and does not count as made."""


class Trial(NamedTuple):
    make: Callable[["CheckedCase"], Result | None]  # it returns a failure, or None
    #: How often it is chosen beside others that apply. With an infinite weight it always is.
    weight: float | Callable[["CheckedCase"], float] = 1.0


class Pending(NamedTuple):
    """A trial's verdict that has not been read yet."""

    trial: str | None
    variant: Case | None
    finish: Callable[[], Result | None]


def require(condition: object) -> None:
    if not condition:
        raise NotApplicable


@dataclass
class CheckedCase:
    kernel: Kernel
    observer: Observer
    judge: Judge
    problem: Problem  # with the kernel's dropout mask
    got: Got
    expectation: Expectation
    within: Choices
    #: It returns a failure of these results, as imprecise if a looser arithmetic accounts for it.
    label: Callable[["CheckedCase", Result, Problem, Got], Result]
    is_brief: bool = False  # it gets only some trials, and those may take short cuts
    is_drawn: bool = False  # the search drew it, and no user asked for it
    #: The trial in progress, and the case that it last gave the kernel if that is another.
    trial: str | None = None
    variant: Case | None = None
    unchecked: dict[str, str] = field(default_factory=dict)  # as in a result
    has_differentiable_lse: bool = False
    deadline: float = math.inf  # of the trials, on the monotonic clock
    pending: list[Pending] | None = None  # None while each verdict is read at once
    tuners: Tuners | None = None  # what its observer has seen of Triton's autotuners

    @property
    def case(self) -> Case:
        return self.problem.case

    @property
    def device(self) -> torch.device:
        return self.problem.q.device

    @property
    def is_random(self) -> bool:
        """Whether the kernel drew a dropout mask. A call of another form may draw another."""
        return self.problem.keep is not None

    @property
    def has_undefined_rows(self) -> bool:
        """Whether some query sees no key, and the kernel leaves such rows undefined."""
        return not self.kernel.empty_rows and bool(self.expectation.empty_rows.any())

    def begin(self, trial: str | None) -> None:
        self.trial, self.variant = trial, None
        self.observer.on_trial(trial, None)

    def require_time(self) -> None:
        if time.monotonic() > self.deadline:
            self.unchecked[SOME_TRIALS] = "their time ran out"
            raise NotApplicable

    def varied(self, *options: dict[str, Any]) -> Case:
        """Return the case with the first of these changes that the kernel and the suite allow."""
        for changes in options:
            case = self.kernel.changed(self.case, changes)
            if case and not self.within.refusal(case):
                return case
        raise NotApplicable

    def built(self, case: Case) -> Problem:
        """Return the inputs of another case, unless it lies beyond a user's function."""
        try:
            return with_functions(self.kernel, self.judge.source.built(case, self.device))
        except FunctionError:
            raise NotApplicable from None

    def call(self, problem: Problem | None = None, *, poisoned: bool = False) -> Call:
        self.require_time()
        problem = problem or self.problem
        if problem.case != self.case:
            require(not self.kernel.choices.refusal(problem.case))
            require(self.kernel.empty_rows or not Visibility(problem).has_empty_rows())
            self.variant = problem.case
            self.observer.on_trial(self.trial, problem.case)
        return Call(self.kernel, problem, self.observer, poisoned=poisoned)

    def later(self, finish: Callable[[], Result | None]) -> Result | None:
        """Return the failure that `finish` gives, unless that may wait until the trials end."""
        if self.pending is None:
            return finish()
        self.pending.append(Pending(self.trial, self.variant, finish))
        return None

    def kept(self, got: Got) -> Got:
        """Return results that `later` may read, though the kernel reuses their memory."""
        return got if self.pending is None else copied(got)

    def unchanged(self, got: Got, when: str, advice: str = "") -> Result | None:
        """Return a failure unless these results fit the case too. `when` says what differed."""
        ours, problem, expectation = self.got, self.problem, self.expectation
        pairs = {x: (got[x], ours[x]) for x in got if x in ours}
        # Fused kernels measure a result as quickly as they would find it equal.
        new = self.kept({x: got[x] for x in (pairs if expectation.is_fused else differing(pairs))})
        found = measuring(new, expectation, self.case)

        def finish() -> Result | None:
            if all(each.passed for each in found().values()):
                return None
            result = self.judge.verdict(problem, {**ours, **new}, expectation)
            return self._labelled(result, problem, {**ours, **new}, f"{when}. {advice}".strip())

        return self.later(finish)

    def right_for(self, problem: Problem, got: Got, when: str) -> Result | None:
        """Return a failure unless these are the right results of that other problem."""
        problem = dropout.with_keep(self.kernel, problem, self.observer)
        problem = without_unused_backward(problem, got)
        got = self.kept(got)
        verdict = self.judge.judging(problem, got, self.judge.expect(problem))
        return self.later(lambda: self._labelled(verdict(), problem, got, f"{when}."))

    def failure(self, kind: str, message: str, **details: Any) -> Result:
        name, case = self.kernel.name, self.case
        return Result(kernel=name, case=case, status="fail", kind=kind, message=message, **details)

    def _labelled(self, result: Result, problem: Problem, got: Got, when: str) -> Result | None:
        if not result.failed:
            return None
        self.deadline = math.inf  # whatever else it takes to report this is done
        result = self.label(self, result, without_unused_backward(problem, got), got)
        return dataclasses.replace(result, message=f"{result.message}\nThat was {when}")


def with_functions(kernel: Kernel, problem: Problem) -> Problem:
    """Return the problem with the kernel's `mask_mod` and `score_mod`.

    They are tried at once, since their error would look like a failure inside the kernel.
    """
    if not problem.case.has_functions:
        return problem
    problem = dataclasses.replace(problem, functions=kernel.functions)
    Visibility(problem).visible(slice(problem.case.max_q - 1, None))
    return problem


def without_unused_backward(problem: Problem, got: Got) -> Problem:
    """Return the problem without dO if the results have no gradient, which spares work."""
    return problem if got.keys() & GRADIENTS else dataclasses.replace(problem, dout=None)
