"""The gradient that flows back through LSE, on which ring attention and merged splits depend."""

import dataclasses

import torch

from attncheck.properties.calling.raised import is_from_a_call
from attncheck.properties.checked_case import CheckedCase, NotApplicable, Trial, require
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.readback import dropout
from attncheck.properties.verdict.judge import Got, copied, measured
from attncheck.properties.verdict.result import LSE_GRADIENT, Result
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.base_case import Changes
from attncheck.reference.expected import Expectation
from attncheck.reference.features import removals
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem
from attncheck.reference.tensors import GRADIENTS

_WHEN = "with a gradient for LSE beside that for out"
_SMALL: tuple[Changes, ...] = ({"batch": 1, "seq_q": 24, "seq_k": 24}, {"values": "normal"})
_DECLARE = "If it should take one, declare @attncheck.kernel(lse_gradient=True)"


def _with_dlse(problem: Problem, empty_rows: torch.Tensor) -> Problem:
    """Add a gradient of about the size of dP, in the rows that have a dO and see some key."""
    case, dout = problem.case, problem["dout"]
    size = problem.real("v").square().mean().sqrt() * case.value_dim**0.5
    dlse = Noise(case.seed, dout.device).normal("dlse", (*dout.shape[:3], 1)) * size
    return dataclasses.replace(
        problem, dlse=(dlse * (dout.bool().any(3, True) & ~empty_rows)).float()
    )


def _fits(got: Got, expectation: Expectation, problem: Problem) -> bool:
    return all(each.passed for each in measured(got, expectation, problem.case).values())


def _lse_gradient(checked: CheckedCase) -> Result | None:
    kernel, case, plain = checked.kernel, checked.case, checked.expectation
    require(("dq" in checked.got or "dk" in checked.got) and not case.fp8_backward)
    if not checked.has_differentiable_lse:
        if "lse" in checked.got:
            # A search has many such cases, and most kernels' LSE is never differentiable.
            is_due = not checked.is_brief or case.seed % 4 == 0
            if is_due and (failure := _unless_consistent(checked, takes=False)):
                return failure
            checked.unchecked[LSE_GRADIENT] = "LSE is not differentiable"
        require(kernel.lse_gradient)
        message = "the kernel declares lse_gradient, but returns no LSE that is differentiable"
        return checked.failure("shape", message, tensor="lse")
    problem = _with_dlse(checked.problem, plain.empty_rows)
    got = _gradients(checked, problem)
    # Autograd makes NaN of logsumexp over nothing, even where the gradient is 0.
    has_idle_rows = bool(plain.empty_rows.any()) or case.varlen in ("padded", "strided")
    is_excusable = has_idle_rows and not kernel.lse_gradient
    if is_excusable and any(got[x].isnan().any() for x in GRADIENTS if x in got):
        checked.unchecked[LSE_GRADIENT] = f"it is NaN beside rows that see no key. {_DECLARE}"
        raise NotApplicable
    if _fits(got, checked.judge.expect(problem), problem):
        require(not _fits(got, plain, problem))  # or the gradient was too small to show
        return _unless_consistent(checked, takes=True)
    if kernel.lse_gradient or not _fits(got, plain, problem):
        return checked.right_for(problem, got, _WHEN)
    if failure := _unless_consistent(checked, takes=False):
        return failure
    checked.unchecked[LSE_GRADIENT] = f"the kernel ignores it. {_DECLARE}"
    raise NotApplicable


def _gradients(checked: CheckedCase, problem: Problem, *, is_differentiable: bool = False) -> Got:
    """Return the results. Unless it declared otherwise, a kernel may refuse the gradient.

    `is_differentiable` requires that of LSE.
    """
    call = checked.call(problem)
    try:
        call.forward()
        require(not is_differentiable or ("lse" in call.given and call.given["lse"].requires_grad))
        call.backward()
        got = copied(call.results())
    except Exception as error:
        if checked.kernel.lse_gradient or is_out_of_memory(error) or not is_from_a_call(error):
            raise
        checked.unchecked[LSE_GRADIENT] = f"backward raised {type(error).__name__}"
        raise NotApplicable from None
    if reason := call.unchecked.get("gradients"):
        checked.unchecked[LSE_GRADIENT] = reason
        raise NotApplicable
    return got


def _unless_consistent(checked: CheckedCase, *, takes: bool) -> Result | None:
    """Return a failure if a small, plain case ignores the gradient where this one takes it.

    Or the other way round. Only a kernel that ignores it everywhere has left it out on purpose.
    """
    kernel, case = checked.kernel, checked.case
    if kernel.lse_gradient:
        return None
    for changes in _SMALL:
        case = kernel.changed(case, changes) or case
    for name in removals(case):
        case = kernel.changed(case, removals(case).get(name, {})) or case
    small = checked.built(case)
    if case == checked.case or Visibility(small).has_empty_rows():
        return None
    small = dropout.with_keep(kernel, small, checked.observer)
    both = _with_dlse(small, torch.zeros((), dtype=torch.bool, device=checked.device))
    try:
        got = _gradients(checked, both, is_differentiable=not takes)
    except NotApplicable:
        return None
    finally:
        checked.variant = None
    if tuple(_fits(got, checked.judge.expect(x), x) for x in (small, both)) != (takes, not takes):
        return None
    ignoring = both if takes else _with_dlse(checked.problem, checked.expectation.empty_rows)
    when = f"{_WHEN}. It ignores that here, and takes it in {checked.case if takes else case}"
    return checked.right_for(ignoring, _gradients(checked, ignoring), when)


TRIALS = {"lse-gradient": Trial(_lse_gradient, 2)}
