"""Further calls that tell a kernel's rounding from a wrong answer.

A wrong answer is a function of the inputs, and stays when they are scaled. A rounding error changes
with their last bits. So two calls that differ only in where one kind of rounding falls must differ
by more than the declared arithmetic allows, or the kernel does not round there.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from attncheck.properties import inputs
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.raised import is_from_a_call
from attncheck.properties.checked_case import CheckedCase, NotApplicable
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.trials import readback
from attncheck.properties.verdict.error_sums import errors
from attncheck.properties.verdict.judge import Got, Judge, copied
from attncheck.properties.verdict.precision import ACCUMULATING
from attncheck.properties.verdict.result import Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem

T = TypeVar("T")
Pair = Callable[[Problem], tuple[Problem, Problem]]

_SINKS = (
    "The errors match sink logits that are rounded to the dtype of Q. If the kernel takes them so, "
    'declare @attncheck.kernel(sink_dtype="input").'
)
_FACTOR = 0.75  # it is exact once two bits have been dropped
_NUDGE = 1 - 2.0**-7 * 1.1  # about two steps of bf16
# Two calls' declared roundings differ by an RMS of at most 0.58 sqrt(2) sigma. A slight failure
# cannot be expected to show more than a share of its own RMS.
_BEYOND_DECLARED, _OF_THE_FAILURE = 0.9, 0.6
_TOWARD_ZERO = -0.15  # sigmas of mean error. Truncation gives about -0.7
_LONG = 256  # keys or queries, from which the values may not show a few that are lost


def labelled(checked: CheckedCase, failure: Result, problem: Problem, got: Got) -> Result:
    """Return the failure as imprecise, if a looser arithmetic fits it and further calls agree."""
    quiet = checked.observer._replace(on_pass=lambda call, direction: None)
    if _has_narrow_sinks(checked.judge, problem, got):
        return dataclasses.replace(
            failure, kind="imprecise", message=f"{failure.message}\n{_SINKS}"
        )
    got = copied(got)
    again = dataclasses.replace(checked, observer=quiet, problem=problem, got=got)
    calls = _FurtherCalls(again, failure)
    try:
        result = checked.judge.as_imprecise(failure, problem, got, calls)
        return failure if result.fits and calls.names_a_wrong_key() else result
    finally:
        checked.observer.on_trial(checked.trial, checked.variant)


def _has_narrow_sinks(judge: Judge, problem: Problem, got: Got) -> bool:
    case = problem.case
    if problem.sink_logits is None or case.format_of("sink_logits") == case.dtype:
        return False
    logits = FORMATS[case.dtype].rounded(problem.sink_logits).float()
    narrow = dataclasses.replace(problem, case=case.replace(sink_dtype="input"), sink_logits=logits)
    return judge.fits(narrow, got)


class _FurtherCalls:
    def __init__(self, checked: CheckedCase, failure: Result) -> None:
        self._checked, self._failure = checked, failure
        self._varies, self.holds = cache(self._varies_in), cache(self._holds)

    def shows(self, shortcut: str) -> bool:
        if shortcut == "rounding":
            stored = (x for name, x in self._failure.measurements.items() if name != "lse")
            return any(each.bias < _TOWARD_ZERO for each in stored)
        pair = _PAIRS.get(shortcut)
        return pair is None or self._varies(pair)

    def _holds(self, arithmetic: Arithmetic) -> bool:
        under = (self._checked.judge.under(arithmetic, *each) for each in self._ordinary)
        return all(
            each[name].passed for each in under for name in self._failure.failing if name in each
        )

    def names_a_wrong_key(self) -> bool:
        checked = self._checked
        trial = readback.TRIALS.get(f"mask:{self._failure.origin}", readback.TRIALS["mask:out"])
        is_long = max(checked.case.max_q, checked.case.max_k) >= _LONG
        is_readable = is_long and not checked.has_undefined_rows and checked.problem.dlse is None
        return is_readable and bool(_tried(lambda: trial.make(checked)))

    @cached_property
    def _ordinary(self) -> list[tuple[Problem, Got]]:
        """The case on ordinary values, where no shortcut has much room, with the results."""
        checked, found = self._checked, []
        for values in ("peaked", "normal"):
            case = checked.kernel.changed(checked.case, {"values": values}) or checked.case
            if not 0.01 <= case.softmax_scale <= 0.3:
                case = checked.kernel.changed(case, {"scale": None}) or case
            new = inputs.build(case, checked.device)
            dout = None if checked.problem.dout is None else new.dout
            problem = dataclasses.replace(new, dout=dout, keep=checked.problem.keep)
            if got := self._run(problem):
                found.append((problem, got))
        return found

    def _run(self, problem: Problem) -> Got | None:
        kernel, observer = self._checked.kernel, self._checked.observer
        return _tried(lambda: copied(Call(kernel, problem, observer).run()))

    def _varies_in(self, pair: Pair) -> bool:
        """Return whether the errors of some pair of calls differ as roundings would."""
        problems = [problem for problem, _ in self._ordinary]
        if pair in _EXACT:  # otherwise extreme values would change a wrong answer too
            problems.insert(0, self._checked.problem)
        is_refuted = False
        for problem in problems:
            first, second = map(self._sigmas, pair(problem))
            for name in (x for x in self._failure.failing if x in first and x in second):
                live = max(1, int(((first[name] != 0) | (second[name] != 0)).sum()))
                own, change = (
                    float(x.norm()) / live**0.5 for x in (first[name], first[name] - second[name])
                )
                least = min(
                    _BEYOND_DECLARED, _OF_THE_FAILURE * self._failure.measurements[name].rms
                )
                if change >= max(least, 0 if pair in _EXACT else own / 2):
                    return True
                is_refuted = True
        return not is_refuted

    def _sigmas(self, problem: Problem) -> dict[str, Tensor]:
        """Return each element's error in sigmas, which no exact scaling of the inputs changes."""
        if not (got := self._run(problem)):
            return {}
        expected = self._checked.judge.expect(problem).tensors
        found = {name: errors(got[name], expected[name])[1] for name in got if name in expected}
        return {name: each for name, each in found.items() if each.isfinite().all()}


def _tried(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except NotApplicable:
        return None
    except (Exception, SystemExit) as error:  # a kernel that fails may fail in these calls too
        if not (is_from_a_call(error) or is_out_of_memory(error)):
            raise
        return None


def _scaled(
    problem: Problem, names: Sequence[str], factor: float, *, exact: bool = False
) -> Problem:
    """Return the problem with those tensors scaled. To be `exact`, they first lose two bits."""
    tensors: dict[str, Any] = {}
    descales = dict(problem.descales)
    for name in names:
        if name in descales:
            descales[name] = descales[name] * factor
        elif (tensor := getattr(problem, name)) is not None:
            bits = tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16)
            coarse = (bits & ~3).view(tensor.dtype) if exact else tensor
            tensors[name] = (coarse.double() * factor).to(tensor.dtype)
    if problem.case.shared_kv:
        tensors["v"] = tensors.get("k", problem.k)[..., : problem.case.value_dim]
        descales |= {"v": descales["k"]} if "k" in descales else {}
    return dataclasses.replace(problem, descales=descales, **tensors)


def _traded(problem: Problem) -> tuple[Problem, Problem]:
    """Move a factor from Q to K. The scores stay the same, and a scaled operand rounds anew."""
    coarse = _scaled(problem, ("q", "k"), 1, exact=True)
    return _scaled(coarse, ["q"], _FACTOR), _scaled(coarse, ["k"], _FACTOR)


def _rescaled(problem: Problem) -> tuple[Problem, Problem]:
    """Scale V and dO. The weights stay the same, and every running sum rounds anew."""
    names = ("v", "dout", "dlse")
    first = _scaled(problem, names, 1, exact=True)
    if problem.case.shared_kv:
        one, other = _traded(first)
        return one, _scaled(other, names[1:], _FACTOR)
    return first, _scaled(_scaled(first, names, _FACTOR), ["dlse"], _FACTOR)


def _nudged(problem: Problem) -> tuple[Problem, Problem]:
    """Change Q and K a little, so that every score and weight rounds anew."""
    return problem, _scaled(problem, ["q", "k"], _NUDGE)


def _rebiased(problem: Problem) -> tuple[Problem, Problem]:
    """Change the bias a little, so that it rounds anew."""
    return problem, _scaled(problem, ["bias"], _NUDGE)


_EXACT = (_traded, _rescaled)
_PAIRS: dict[str, Pair] = {
    **dict.fromkeys(ACCUMULATING, _rescaled),
    "prescaled": _traded,
    **dict.fromkeys(("scores", "weights", "rounded_sum", "matmul", "dequantised"), _nudged),
    "rounded_bias": _rebiased,
}
