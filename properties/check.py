"""Checking one case: the comparison with the float64 reference, and then the other properties."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties import diagnosis, inputs, trials
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.raised import headline, result_of_raising
from attncheck.properties.checked_case import CheckedCase, without_unused_backward
from attncheck.properties.expectations import memory
from attncheck.properties.expectations.source import AUTO, ExpectationSource, ReferenceOptions
from attncheck.properties.readback import dropout
from attncheck.properties.selection import VALUES_ONLY, TrialSelection
from attncheck.properties.trials import poison
from attncheck.properties.verdict.judge import Got, Judge, copied
from attncheck.properties.verdict.result import Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.fields import ALIGNMENTS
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
    likely: Sequence[Arithmetic] = (),
    selection: TrialSelection = VALUES_ONLY,
    options: ReferenceOptions = AUTO,
) -> Result:
    """Run and judge one case. `likely` are looser arithmetics to try first, if it fails."""
    case = kernel.adopt(case)
    result = partial(Result, kernel=kernel.name, case=case)
    if refusal := kernel.choices.refusal(case):
        return result(status="declined", message=f"the kernel does not claim this case: {refusal}")
    if shortage := memory.shortage(case, options.device or device):
        return result(status="oom", ran_out="harness", message=shortage)
    selection = trials.fitted(selection, kernel, case, device)
    try:
        with torch.inference_mode(False):  # the caller's would hide every gradient
            return _check(kernel, inputs.build(case, device), likely, selection, options)
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        message = f"the case is too large for memory: the harness met {headline(error)}"
        return result(status="oom", ran_out="harness", message=message)


def _check(
    kernel: Kernel,
    problem: Problem,
    likely: Sequence[Arithmetic],
    selection: TrialSelection,
    options: ReferenceOptions,
) -> Result:
    case, call = problem.case, None
    if not kernel.empty_rows and Visibility(problem).has_empty_rows():
        message = "a row sees no key, and empty_rows is False"
        return Result(kernel=kernel.name, case=case, status="declined", message=message)
    try:
        call = Call(kernel, problem)
        before = poison.Snapshot(call) if selection.has("inputs") else None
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
    got = copied(got) if selection.names else got
    del call, before  # the reference needs the memory
    reference, asked = ExpectationSource(options), without_unused_backward(problem, got)
    judge = dataclasses.replace(judge_of(kernel, likely), reference=reference)
    cached = reference.cached(asked, kernel.arithmetic)
    expectation = cached or reference.quickest(asked, kernel.arithmetic)
    checked = CheckedCase(
        kernel=kernel,
        judge=judge,
        problem=problem,
        got=got,
        expectation=judge.declared(expectation, problem),
        within=selection.within or Choices(),
        is_brief=selection.most is not None,
    )
    if changed:
        return checked.failure("overwrite", changed, trial="inputs", trials=("inputs",))
    result = dataclasses.replace(
        _compared(checked),
        unchecked=unchecked,
        trials=("inputs",) * selection.has("inputs"),
        reference=("shared" if cached else "fused")
        if checked.expectation.recompute_plain
        else None,
    )
    result = trials.made(checked, result, selection)
    if options.cache and not cached and result.status == "pass" and not reference.fallback:
        options.cache.store(asked, kernel.arithmetic, expectation)
    if selection.diagnose and result.failed:
        result = diagnosis.diagnosed(checked, result)
    return dataclasses.replace(result, fallback=reference.fallback)


def judge_of(kernel: Kernel, likely: Sequence[Arithmetic] = ()) -> Judge:
    base = math.log(2) if kernel.lse_base == "2" else 1
    empty_lse = None if kernel.empty_lse is None else kernel.empty_lse * base
    return Judge(kernel.name, kernel.arithmetic, empty_lse, likely)


def _compared(checked: CheckedCase) -> Result:
    kernel, judge, got = checked.kernel, checked.judge, checked.got
    problem = without_unused_backward(checked.problem, got)
    result = judge.verdict(problem, got, checked.expectation)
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
    return judge.as_imprecise(result, problem, got)
