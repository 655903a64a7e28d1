"""Checking one case: the comparison with the float64 reference, and then the other properties."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties import diagnosis, dropout, inputs, memory, trials
from attncheck.properties.call import Call
from attncheck.properties.judging import Got, Judge, copied
from attncheck.properties.raised import headline, result_of_raising
from attncheck.properties.result import Result
from attncheck.properties.route import AUTO, Reference, Route
from attncheck.properties.scope import VALUES_ONLY, Scope
from attncheck.properties.subject import Subject, as_far_as
from attncheck.properties.trials import poison
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.fields import ALIGNMENTS
from attncheck.reference.masks import Visibility
from attncheck.reference.problem import Problem

_EMPTY_ROW = (
    "That row sees no key, so its output and gradients should be 0. If the kernel leaves such "
    "rows undefined, declare @attncheck.kernel(empty_rows=False)."
)
_FORWARD_ONLY = "That was in backward. If it has none, declare @attncheck.kernel(gradients=[])."


def check_case(
    kernel: Kernel,
    case: Case,
    device: torch.device,
    suspects: Sequence[Arithmetic] = (),
    scope: Scope = VALUES_ONLY,
    route: Route = AUTO,
) -> Result:
    """Run and judge one case. `suspects` are looser arithmetics to try first, if it fails."""
    case = kernel.adopt(case)
    result = partial(Result, kernel=kernel.name, case=case)
    if refusal := kernel.choices.refusal(case):
        return result(status="declined", message=f"the kernel does not claim this case: {refusal}")
    if shortage := memory.shortage(case, route.device or device):
        return result(status="oom", ran_out="harness", message=shortage)
    scope = trials.fitted(scope, kernel, case, device)
    try:
        with torch.inference_mode(False):  # the caller's would hide every gradient
            return _check(kernel, inputs.build(case, device), suspects, scope, route)
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        message = f"the case is too large for memory: the harness met {headline(error)}"
        return result(status="oom", ran_out="harness", message=message)


def _check(
    kernel: Kernel, problem: Problem, suspects: Sequence[Arithmetic], scope: Scope, route: Route
) -> Result:
    case, call = problem.case, None
    if not kernel.empty_rows and Visibility(problem).has_empty_rows():
        message = "a row sees no key, and empty_rows is False"
        return Result(kernel=kernel.name, case=case, status="declined", message=message)
    try:
        call = Call(kernel, problem)
        before = poison.Snapshot(call) if scope.has("inputs") else None
        got: Got = call.run()
        problem = dropout.with_keep(kernel, problem)
    except (Exception, SystemExit) as error:
        result = result_of_raising(kernel.name, case, error)
        if result.kind == "error" and call and call.in_backward and kernel.gradients is None:
            return dataclasses.replace(result, message=f"{result.message}\n{_FORWARD_ONLY}")
        return result
    unchecked, changed = call.unchecked, before and before.changes()
    if case.is_sampled:
        unchecked["most queries"] = f"sample_rows chose {case.sample_rows:,} of them"
    got = copied(got) if scope.names else got
    del call, before  # the reference needs the memory
    reference, asked = Reference(route), as_far_as(problem, got)
    judge = dataclasses.replace(judge_of(kernel, suspects), reference=reference)
    shelved = reference.shelved(asked, kernel.arithmetic)
    expectation = shelved or reference.quickest(asked, kernel.arithmetic)
    subject = Subject(
        kernel=kernel,
        judge=judge,
        problem=problem,
        got=got,
        expectation=judge.declared(expectation, problem),
        within=scope.within or Choices(),
        is_brief=scope.most is not None,
    )
    if changed:
        return subject.failure("overwrite", changed, trial="inputs", trials=("inputs",))
    result = dataclasses.replace(
        _compared(subject),
        unchecked=unchecked,
        trials=("inputs",) * scope.has("inputs"),
        reference=("shared" if shelved else "fused") if subject.expectation.authority else None,
    )
    result = trials.made(subject, result, scope)
    if route.shelf and not shelved and result.status == "pass" and not reference.fallback:
        route.shelf.put(asked, kernel.arithmetic, expectation)
    if scope.diagnose and result.failed:
        result = diagnosis.diagnosed(subject, result)
    return dataclasses.replace(result, fallback=reference.fallback)


def judge_of(kernel: Kernel, suspects: Sequence[Arithmetic] = ()) -> Judge:
    base = math.log(2) if kernel.lse_base == "2" else 1
    empty_lse = None if kernel.empty_lse is None else kernel.empty_lse * base
    return Judge(kernel.name, kernel.arithmetic, empty_lse, suspects)


def _compared(subject: Subject) -> Result:
    kernel, judge, got = subject.kernel, subject.judge, subject.got
    problem = as_far_as(subject.problem, got)
    result = judge.verdict(problem, got, subject.expectation)
    if not result.failed:
        if problem.keep is not None and (fault := dropout.rate_fault(problem)):
            return dataclasses.replace(
                result, status="fail", kind="wrong", tensor="dropout", message=fault
            )
        return result
    if problem.case.alignment_matters and "align" not in kernel.keywords:
        other = problem.case.replace(align=next(x for x in ALIGNMENTS if x != kernel.align))
        if judge.fits(dataclasses.replace(problem, case=other), got):
            return dataclasses.replace(result, misaligned=True)
    if result.in_empty_row and result.tensor != "lse":
        return dataclasses.replace(result, message=f"{result.message}\n{_EMPTY_ROW}")
    return judge.excused(result, problem, got)
