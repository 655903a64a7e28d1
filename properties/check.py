"""Checking one case: the comparison with the float64 reference, and then the other properties."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties import diagnosis, trials
from attncheck.properties.autotuning import blame
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.raised import device_fault, headline, result_of_raising
from attncheck.properties.checked_case import CheckedCase, with_functions, without_unused_backward
from attncheck.properties.diagnosis import rounding
from attncheck.properties.expectations import memory
from attncheck.properties.expectations.source import AUTO, ExpectationSource, ReferenceOptions
from attncheck.properties.observer import UNOBSERVED, Observer
from attncheck.properties.readback import dropout
from attncheck.properties.selection import VALUES_ONLY, TrialSelection
from attncheck.properties.trials import poison
from attncheck.properties.verdict.judge import Got, Judge, copied, measured
from attncheck.properties.verdict.measurement import NEAR
from attncheck.properties.verdict.result import KINDS, Result
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.base_case import BaseCase
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.fields import ALIGNMENTS
from attncheck.reference.problem import Problem

_EMPTY_ROW = (
    "That row sees no key, so its output and gradients should be 0. If the kernel leaves such "
    "rows undefined, declare @attncheck.kernel(empty_rows=False)."
)
_LEAST_SUBNORMAL_SHARE = 0.25  # the smallest normal weight, over the mean weight
_LEAST_GAIN = 1.5
_MOST_FOR_ADVICE = 2**20  # elements of a drawn case, since it takes two whole budgets
_AT_EASE = 0.5  # of the limit. Normalised weights may pass a tighter budget too, but narrowly
_BUFFER = "The output is read from the buffer `out`, which held NaN before the call."
_FORWARD_ONLY = "That was in backward. If it has none, declare @attncheck.kernel(gradients=[])."


class Setup(NamedTuple):
    """What stays the same from one case to the next."""

    kernel: Kernel
    device: torch.device
    options: ReferenceOptions = AUTO
    observer: Observer = UNOBSERVED


# How a case of any family is checked: see `check_case`.
CheckCase = Callable[[Setup, Any, TrialSelection], Result]


def check_case(
    setup: Setup, case: Case, selection: TrialSelection = VALUES_ONLY, given: Problem | None = None
) -> Result:
    """Run one case, compare its values with the reference's, and make the selected trials.

    `given` has the inputs, if they are not to come from the case's recipes.
    """
    kernel, device, options, observer = setup
    case = kernel.adopt(case)

    def prepare() -> tuple[blame.Check, TrialSelection]:
        source = ExpectationSource(options, observer)
        inputs = dataclasses.replace(given, case=case) if given else source.built(case, device)
        problem = with_functions(kernel, inputs)
        return partial(_check, setup, source, problem), trials.fitted(
            selection, kernel, case, device
        )

    return if_possible(
        setup, case, partial(memory.shortage, case, options.device or device), prepare
    )


def if_possible(
    setup: Setup,
    case: BaseCase,
    shortage: Callable[[], str | None],
    prepare: Callable[[], tuple[blame.Check, TrialSelection]],
) -> Result:
    """Make the check of a case of any family, unless it is not claimed or the memory is short."""
    kernel, device, _, observer = setup
    result = partial(Result, kernel=kernel.name, case=case)
    if refusal := kernel.choices.refusal(case):
        return result(status="declined", message=f"the kernel does not claim this case: {refusal}")
    if message := shortage():
        return result(status="oom", ran_out="harness", message=message)
    try:
        with torch.inference_mode(False):  # the caller's would hide every gradient
            check, selection = prepare()
            tuners = Tuners(observer, device, TrialSelection(names=trials.exemptions(kernel)))
            return blame.checked(check, tuners, selection, observer)
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        message = f"the case is too large for memory: the harness met {headline(error)}"
        return result(status="oom", ran_out="harness", message=message)


def _check(
    setup: Setup,
    source: ExpectationSource,
    problem: Problem,
    tuners: Tuners,
    selection: TrialSelection,
) -> Result:
    (kernel, _, options, _), observer, case, call = setup, tuners.observer, problem.case, None
    if is_undefined := not kernel.empty_rows and Visibility(problem).has_empty_rows():
        observer.on_undefined()
    try:
        call = Call(kernel, problem, observer)
        before = poison.Snapshot(call) if selection.has("inputs") else None
        got: Got = call.run()
        problem = dropout.with_keep(kernel, problem, observer)
    except (Exception, SystemExit) as error:
        result = result_of_raising(kernel.name, case, error)
        if is_undefined and result.failed:
            return declined_for_empty_rows(result)
        if result.kind == "error" and call and call.in_backward and kernel.gradients is None:
            return dataclasses.replace(result, message=f"{result.message}\n{_FORWARD_ONLY}")
        return result
    unchecked = call.unchecked
    changes = before.changes_later(at_once=observer.waits) if before else None
    if case.is_sampled:
        unchecked["most queries"] = f"sample_rows chose {case.sample_rows:,} of them"
    if is_undefined:
        unchecked["empty rows"] = "empty_rows is False"
    has_differentiable_lse = "lse" in got and call.given["lse"].requires_grad
    got = copied(got) if selection.names else got
    del call, before  # the reference needs the memory
    asked = without_unused_backward(problem, got)
    judge = dataclasses.replace(judge_of(kernel), source=source, likely=selection.likely)
    cached = source.cached(asked, kernel.arithmetic)
    expectation = cached or source.quickest(asked, kernel.arithmetic)
    declared, within = judge.declared(expectation, problem), selection.within or Choices()
    is_brief = selection.most is not None
    checked = CheckedCase(
        kernel, observer, judge, problem, got, declared, within, rounding.labelled, is_brief
    )
    checked.is_drawn = selection.within is not None
    checked.unchecked, checked.has_differentiable_lse = unchecked, has_differentiable_lse
    checked.tuners = tuners
    result = _judged(checked, asked, selection, changes)
    if options.cache and not cached and result.status == "pass" and not source.fallback:
        options.cache.store(asked, kernel.arithmetic, expectation)
    if selection.diagnose and result.failed:
        result = diagnosis.diagnosed(checked, result)
    return dataclasses.replace(result, unchecked=unchecked, fallback=source.fallback)


def _judged(
    checked: CheckedCase,
    asked: Problem,
    selection: TrialSelection,
    changes: Callable[[], str | None] | None,
) -> Result:
    """Return the result of the values and the trials. `changes` says what befell the inputs."""
    verdict = checked.judge.judging(asked, checked.got, checked.expectation, NEAR)
    made, tried = ("inputs",) * selection.has("inputs"), None
    if selection.names and checked.expectation.is_fused and not checked.observer.waits:
        # Nearly all values pass, so the trials are launched before that is known.
        hoped = Result(kernel=checked.kernel.name, case=checked.case, status="pass", trials=made)
        tried = trials.made(checked, hoped, selection)
        if tried.kind == "error" and device_fault(checked.device):
            return tried  # nothing more can be read, and the attempt would lose the trial's name
    if changes and (changed := changes()):
        return checked.failure("overwrite", changed, trial="inputs", trials=("inputs",))
    result = _compared(checked, verdict())
    result = dataclasses.replace(result, trials=made, reference=checked.expectation.way)
    if not tried or result.status != "pass":
        return trials.made(checked, result, selection)
    return tried if tried.failed else dataclasses.replace(result, trials=tried.trials)


def judge_of(kernel: Kernel) -> Judge:
    base = math.log(2) if kernel.lse_base == "2" else 1
    empty_lse = None if kernel.empty_lse is None else kernel.empty_lse * base
    return Judge(kernel.name, kernel.arithmetic, empty_lse, kernel.empty_rows)


def declined_for_empty_rows(failure: Result) -> Result:
    """Return the result of a case with an empty row, on which such a kernel could not run."""
    message = f"a row sees no key, empty_rows is False, and {KINDS[str(failure.kind)]}"
    return Result(kernel=failure.kernel, case=failure.case, status="declined", message=message)


def _compared(checked: CheckedCase, result: Result) -> Result:
    """Return the verdict on the values, with what else they show."""
    kernel, judge, got = checked.kernel, checked.judge, checked.got
    problem = without_unused_backward(checked.problem, got)
    if not result.failed:
        if problem.keep is not None and (fault := dropout.rate_fault(problem)):
            return dataclasses.replace(
                result, status="fail", kind="wrong", tensor="dropout", message=fault
            )
        return dataclasses.replace(result, fits_tighter=_fits_tighter(checked))
    if problem.case.alignment_matters and "align" not in kernel.keywords:
        other = problem.case.replace(align=next(x for x in ALIGNMENTS if x != kernel.align))
        if judge.fits(dataclasses.replace(problem, case=other), got):
            return dataclasses.replace(result, misaligned=True)
    if problem.case.out_buffer != "none" and (result.kind, result.tensor) == ("nan", "out"):
        result = dataclasses.replace(result, message=f"{result.message}\n{_BUFFER}")
    if result.in_empty_row and result.tensor != "lse":
        return dataclasses.replace(result, message=f"{result.message}\n{_EMPTY_ROW}")
    return rounding.labelled(checked, result, problem, got)


def _fits_tighter(checked: CheckedCase) -> bool | None:
    """Return whether out fits with ease without the room for normalised weights, where large."""
    case, declared = checked.case, checked.judge.arithmetic
    weights = Roundings(declared, case).weights
    if not declared.normalised_weights or case.max_k * weights.normal < _LEAST_SUBNORMAL_SHARE:
        return None
    elements = case.scores + case.batch * case.heads_kv * case.max_k * case.head_dim
    if checked.is_drawn and elements > _MOST_FOR_ADVICE:
        return None
    tighter = dataclasses.replace(declared, normalised_weights=False)
    judge, forward = checked.judge.unscreened, dataclasses.replace(checked.problem, dout=None)
    usual = judge.expect(forward) if checked.expectation.is_screen else checked.expectation
    expectation = dataclasses.replace(judge, arithmetic=tighter).expect(forward)
    gains = usual.tensors["out"].sigma / expectation.tensors["out"].sigma
    if not gains.nanmedian() >= _LEAST_GAIN:
        return None
    return measured({"out": checked.got["out"]}, expectation, case)["out"].load <= _AT_EASE
