"""Further calls that tell a kernel's rounding from a wrong answer.

A wrong answer is a function of the inputs, and stays when they are scaled. A rounding error changes
with their last bits. So two calls that differ only in where one kind of rounding falls must differ
by more than the declared arithmetic allows, or the kernel does not round there.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attncheck.properties.calling.call import Call
from attncheck.properties.calling.raised import is_from_a_call
from attncheck.properties.checked_case import CheckedCase, NotApplicable, without_unused_backward
from attncheck.properties.diagnosis.scalings import Pair, nudged, rebiased, rescaled, traded
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.readback import dropout
from attncheck.properties.trials import readback
from attncheck.properties.verdict.error_sums import errors
from attncheck.properties.verdict.judge import Got, Judge, copied, measured
from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.properties.verdict.precision import ACCUMULATING
from attncheck.properties.verdict.result import Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import Changes
from attncheck.reference.features import removals
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem

T = TypeVar("T")
Lengths = tuple[int, int]

_SINKS = (
    "The errors match sink logits that are rounded to the dtype of Q. If the kernel takes them so, "
    'declare @attncheck.kernel(sink_dtype="input").'
)
# In sigmas, the RMS and the largest difference that two calls' declared roundings stay under. Each
# call's RMS is at most 0.58, and about 0.3 on the sound kernels that we have measured.
_DECLARED_RMS, _DECLARED_WORST = 0.85, 4.0
_CLEAR_LEAD = 1.5  # times what another kind of rounding changes
_MOST_ELEMENTS = 2**18  # scores, or elements of Q and K, to which a case may grow
_ENOUGH_ROWS, _MOST_COPIES = 256, 32  # so that an RMS says something
_TOWARD_ZERO = -0.15  # sigmas of mean error. Truncation gives about -0.7
_REPEATS = 3
# Queries and keys. They are whole tiles, so that no padding dilutes the weights.
_SHORT, _LONG_SUMS = (128, 128), (16, 16384)
_LONG = 256  # keys or queries, from which the values may not show a few that are lost
_LEANINGS = {"rounding": "truncate", "flush_subnormals": True}  # their errors are toward 0
# Of the error, what must change. Where the inputs changed a little, so did a wrong answer.
_LEAST_SHARE: dict[Pair, float] = {nudged: 0.5, rebiased: 0.5}
_WRONG_SCALE = 0.006  # relative. A scale that is rounded to bf16 is off by 0.004 at most
_ALONG = 0.3  # the cosine between the errors and those that a wrong scale makes
# The recipes on which each pair is tried, with None for the case's own. Extreme values would make
# a wrong answer change with a nudge, too.
_VALUES: dict[Pair, tuple[str | None, ...]] = {
    traded: (None, "sharp"),
    rescaled: (None, "normal"),
    nudged: ("peaked", "offset"),
    rebiased: ("normal",),
}
_PAIRS: dict[str, list[Pair]] = {
    **{name: [rescaled] for name in ACCUMULATING},
    **{name: [nudged] for name in ("scores", "weights", "rounded_sum", "matmul")},
    "prescaled": [traded],
    "rotation": [traded],
    "dequantised": [traded, rescaled],
    "rounded_bias": [rebiased],
}


def labelled(checked: CheckedCase, failure: Result, problem: Problem, got: Got) -> Result:
    """Return the failure as imprecise, if a looser arithmetic fits it and further calls agree."""
    quiet = checked.observer._replace(on_pass=lambda call, direction: None)
    if _has_narrow_sinks(checked.judge, problem, got):
        return dataclasses.replace(
            failure, kind="imprecise", message=f"{failure.message}\n{_SINKS}"
        )
    got = copied(got)
    again = dataclasses.replace(
        checked, observer=quiet, judge=checked.judge.unscreened, problem=problem, got=got
    )
    again.deadline = math.inf  # a label must not depend on the time that is left
    calls = _FurtherCalls(again, failure)
    try:
        result = checked.judge.as_imprecise(failure, problem, got, calls)
        refutations = calls.comes_and_goes, calls.has_a_wrong_scale, calls.names_a_wrong_key
        return failure if result.fits and any(each() for each in refutations) else result
    finally:
        checked.observer.on_trial(checked.trial, checked.variant)


def _has_narrow_sinks(judge: Judge, problem: Problem, got: Got) -> bool:
    case = problem.case
    if problem.sink_logits is None or case.format_of("sink_logits") == case.dtype:
        return False
    logits = FORMATS[case.dtype].rounded(problem.sink_logits).float()
    narrow = dataclasses.replace(problem, case=case.replace(sink_dtype="input"), sink_logits=logits)
    return judge.fits(narrow, got)


class _Change(NamedTuple):
    """How the errors of one tensor differ between two calls."""

    norm: float  # in sigmas
    share: float  # of the norm of the first call's errors
    is_beyond: bool  # what the declared roundings could change

    @classmethod
    def of(cls, first: Tensor, second: Tensor) -> "_Change":
        change, live = first - second, ((first != 0) | (second != 0)).sum()
        is_beyond = change.norm() > _DECLARED_RMS * live.sqrt()
        is_beyond |= change.abs().max() > _DECLARED_WORST
        return cls(float(change.norm()), float(change.norm() / first.norm()), bool(is_beyond))


class _FurtherCalls:
    """The evidence on one failure. Each call is made when it is first needed, and only once."""

    is_decisive = True

    def __init__(self, checked: CheckedCase, failure: Result) -> None:
        self._checked, self._failure = checked, failure
        self._like, self._results = cache(self._built), cache(self._results_on)
        self._changes, self.holds = cache(self._changes_in), cache(self._holds)

    def shows(self, shortcut: str, *, alone: bool = False) -> bool:
        if shortcut in _LEANINGS:
            return bool(getattr(self._leaning, shortcut) == _LEANINGS[shortcut])
        return shortcut not in _PAIRS or any(self._varies(x, alone) for x in _PAIRS[shortcut])

    def _holds(self, arithmetic: Arithmetic) -> bool:
        """Return whether it fits on ordinary values too, where no shortcut has much room."""
        case, declared = self._checked.case, self._checked.judge.arithmetic
        probes: dict[tuple[Any, ...], Arithmetic]
        probes = {("peaked", None): arithmetic, ("normal", None): arithmetic}
        if case.dtype == "bf16":  # a rounding is 8 times smaller in fp16
            probes["peaked", "fp16"] = dataclasses.replace(arithmetic, flush_subnormals=True)
        if arithmetic.partials != declared.partials:  # an accumulator outgrows their room
            over_queries = {*self._failure.failing} <= {"dk", "dv"}
            probes["uniform", None, _LONG_SUMS[:: -1 if over_queries else 1]] = arithmetic
        for probe, allowed in probes.items():
            results, problem = self._results(*probe), self._like(*probe)
            got = {x: y for x, y in results.items() if x in self._failure.failing}
            asked = without_unused_backward(problem, got)
            found = self._checked.judge.under(allowed, asked, got) if got else {}
            if not all(each.passed for each in found.values()):
                return False
        return True

    def comes_and_goes(self) -> bool:
        """Return whether the same call is sometimes far better, as with a race."""
        checked, failure = self._checked, self._failure
        expectation = checked.judge.expect(checked.problem)
        for got in filter(None, (self._run(checked.problem) for _ in range(_REPEATS))):
            found = measured(got, expectation, checked.case)
            if max(each.load for each in found.values()) < min(1, failure.load / 2):
                return True
        return False

    def has_a_wrong_scale(self) -> bool:
        """Return whether a wrong scale lies under the roundings, whose room may hide it."""
        problem, judge = self._like("peaked", None), self._checked.judge
        case, got = problem.case, self._results("peaked", None)
        if "out" not in got:
            return False
        scaled = case.replace(scale=case.softmax_scale * (1 + _WRONG_SCALE))
        right, wrong = (
            judge.expect(dataclasses.replace(problem, case=x, dout=None, dlse=None)).tensors["out"]
            for x in (case, scaled)
        )
        seen, made = (errors(x, right)[1].flatten().nan_to_num() for x in (got["out"], wrong.value))
        along = (seen @ made).abs()
        is_along = along > made @ made and along > _ALONG * seen.norm() * made.norm()
        return bool(is_along) and self._leaning.rounding != "truncate"  # that shrinks the scores

    def names_a_wrong_key(self) -> bool:
        checked = self._checked
        trial = readback.TRIALS.get(f"mask:{self._failure.tensor}", readback.TRIALS["mask:out"])
        is_long = max(checked.case.max_q, checked.case.max_k) >= _LONG
        is_readable = is_long and not checked.has_undefined_rows and checked.problem.dlse is None
        return is_readable and bool(_tried(lambda: trial.make(checked)))

    @cached_property
    def _leaning(self) -> Arithmetic:
        """The declared arithmetic, with the truncation and flushing that the kernel shows."""
        judge = self._checked.judge
        seen = judge.arithmetic
        if self._checked.case.dtype == "fp32":
            return seen
        # Under level scores a wrong scale moves neither of these two.
        got = {x: y for x, y in self._results("flat", None, _SHORT).items() if x in ("out", "dv")}
        found = judge.under(seen, self._like("flat", None, _SHORT), got) if got else {}
        if any(x.bias < _TOWARD_ZERO for x in found.values()) and not self._shrinks_one_key():
            seen = dataclasses.replace(seen, rounding="truncate")
        for values in ("tiny", "sharp") if self._checked.case.dtype == "fp16" else ():
            results = self._results(values, None)
            sigmas = self._sigmas(self._like(values, None), results, seen)
            if any(((results[x] == 0) & (y.abs() > WORST_LIMIT)).any() for x, y in sigmas.items()):
                return dataclasses.replace(seen, flush_subnormals=True)
        return seen

    def _shrinks_one_key(self) -> bool:
        """Return whether V comes back smaller under a weight of 1, which no rounding explains."""
        kernel, case = self._checked.kernel, self._like("normal", None).case
        for name in removals(case):
            case = kernel.changed(case, removals(case).get(name, {})) or case
        if not (single := kernel.changed(case, {"seq_q": 1, "seq_k": 1})):
            return False
        problem = self._checked.built(single)
        problem = dataclasses.replace(problem, q=torch.zeros_like(problem.q), dout=None)
        if single.has_dropout or not (got := self._run(problem)):
            return False
        exact = self._checked.judge.expect(problem).tensors["out"].value
        fits_format = exact == FORMATS[single.dtype].rounded(exact)
        return bool((fits_format & (got["out"].abs() < exact.abs())).double().mean() > 0.1)

    def _varies(self, pair: Pair, alone: bool) -> bool:
        """Return whether the errors of some pair of calls differ as roundings would."""
        changes = [(x, *y) for x in _VALUES[pair] for y in self._changes(pair, x).items()]
        for values, name, change in changes:
            if change.is_beyond and change.share >= _LEAST_SHARE.get(pair, 0.25):
                # A nudge makes the running sums and a scaled operand round anew, too.
                others = (rescaled, traded) if alone and pair is nudged else ()
                rivals = filter(None, (self._changes(x, values).get(name) for x in others))
                if all(change.norm > _CLEAR_LEAD * each.norm for each in rivals):
                    return True
        return not changes

    def _changes_in(self, pair: Pair, values: str | None) -> dict[str, _Change]:
        problems = pair(self._like(values, None))
        first, second = (self._sigmas(x, self._run(x), self._leaning) for x in problems)
        # A trade scales dQ and dK, which then round anew whatever the kernel does with Q and K.
        names = ("out", "lse", "dv", "k_cache") if pair is traded else self._failure.failing
        return {x: _Change.of(first[x], second[x]) for x in names if x in first and x in second}

    def _built(
        self, values: str | None, dtype: str | None, lengths: Lengths | None = None
    ) -> Problem:
        """Return the case with other values, or its own, and with more heads if it has few rows.

        With `lengths`, it starts from one sequence and head of those, if the kernel allows.
        """
        checked, case = self._checked, self._checked.case
        if lengths:
            queries = min(case.max_q, lengths[0]) if lengths == _SHORT else lengths[0]
            sizes = {"seq_q": queries, "seq_k": lengths[1]}
            one = {"batch": 1, "heads_q": 1, "heads_kv": 1}
            case = (
                checked.kernel.changed(case, sizes | one)
                or checked.kernel.changed(case, sizes)
                or case
            )
        rows = case.batch * case.heads_kv * min(case.max_q, case.max_k)
        operands = case.batch * case.heads_q * (case.max_q + case.max_k) * case.head_dim
        room = _MOST_ELEMENTS // max(case.scores, operands)
        copies = min(-(-_ENOUGH_ROWS // rows), _MOST_COPIES, room) or 1
        changes: list[Changes] = [
            {"heads_q": case.heads_q * copies, "heads_kv": case.heads_kv * copies},
            {"dtype": dtype or case.dtype},
        ]
        # Codes that are rounded on their way into a cache would pass for any other rounding.
        changes += [{"append": False}] * (
            case.append and (case.fp8, case.quantised) != ("none",) * 2
        )
        if values:
            changes += [{"values": values}, {"scale": None}]
            changes += [{"bias": "normal"}] * (case.bias == "lowest")
        for each in changes:
            case = checked.kernel.changed(case, each) or case
        if case == checked.case or not (new := _tried(lambda: checked.built(case))):
            return checked.problem
        new = dataclasses.replace(new, dout=None if checked.problem.dout is None else new.dout)
        return (
            _tried(lambda: dropout.with_keep(checked.kernel, new, checked.observer))
            or checked.problem
        )

    def _results_on(self, values: str, dtype: str | None, *lengths: Lengths) -> Got:
        return self._run(self._like(values, dtype, *lengths))

    def _run(self, problem: Problem) -> Got:
        kernel, observer = self._checked.kernel, self._checked.observer
        return _tried(lambda: copied(Call(kernel, problem, observer).run())) or {}

    def _sigmas(self, problem: Problem, got: Got, arithmetic: Arithmetic) -> dict[str, Tensor]:
        """Return each element's error in sigmas, which no exact scaling of the inputs changes."""
        judge = dataclasses.replace(self._checked.judge, arithmetic=arithmetic)
        expected = judge.expect(problem).tensors if got else {}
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
