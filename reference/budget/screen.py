"""The screen: the float64 values, with a cheap lower bound on each sigma.

It keeps the budget's main terms and leaves out the rest, none of which is negative. So a result
that is well within its sigmas is within the whole budget's. It can pass a result, but not fail one.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.blocks import SCREEN_ROWS, ByRow
from attncheck.reference.attention.grouped import over_keys
from attncheck.reference.attention.masks import counted
from attncheck.reference.attention.values import Attention, ResultSums, Rows, times
from attncheck.reference.budget import products, totals
from attncheck.reference.budget.duplicates import DuplicateRows
from attncheck.reference.budget.forward import moved_weights
from attncheck.reference.budget.roundings import FAST_EXP, FP32, Roundings
from attncheck.reference.budget.scores import score_errors
from attncheck.reference.budget.screen_gradients import (
    GradientScreen,
    Operand,
    ScreenedRows,
    surely,
)
from attncheck.reference.case import Case
from attncheck.reference.expected import Expectation, Expected, assembled
from attncheck.reference.features import FEATURES
from attncheck.reference.features.feature import ScoreFunction
from attncheck.reference.problem import Problem

# With a larger error in a row's scores, the whole budget may be far above the screen. Such a row's
# output is given as NaN, which passes nothing.
LARGEST_SCORE_ERROR = 2.0**-6
# About the standard deviation of a row's scores under each recipe, at the default scale.
_SPREADS = {"normal": 1, "uniform": 1, "flat": 1, "offset": 2, "outliers": 3, "peaked": 4}
_WIDEST_SPREAD = 4.5


def is_screenable(roundings: Roundings) -> bool:
    """Return False where the terms that the screen leaves out are usually the largest."""
    has_fp8_products = roundings.sum_unit > FP32
    is_coarse = roundings.arithmetic.flush_subnormals or roundings.arithmetic.quantises != "none"
    is_known = all(x.screened or not x.is_on(roundings.case) for x in FEATURES)
    return is_known and not (roundings.scores.is_narrow or has_fp8_products or is_coarse)


def needs_score_errors(roundings: Roundings) -> bool:
    """Return whether the scores' errors count beside the rounding of the weights."""
    has_function = any(isinstance(x, ScoreFunction) and x.is_on(roundings.case) for x in FEATURES)
    return has_function or roundings.prescaled or not roundings.weights.is_narrow


def may_have_faint_weights(case: Case) -> bool:
    """Guess whether some squared weights are beyond float32, whose sums take half the time."""
    spread = abs(case.softmax_scale) * case.head_dim**0.5 * _SPREADS.get(case.values, torch.inf)
    return (
        not spread <= _WIDEST_SPREAD or case.alibi or case.bias not in ("none", "normal", "neg_inf")
    )


def least_exp_error(roundings: Roundings) -> float:
    is_fast = roundings.arithmetic.fast_exp and roundings.case.dtype != "fp32"
    return FAST_EXP if is_fast else 2 * FP32


def largest_top(roundings: Roundings) -> float:
    """Return the largest logit at which fp32 scores are still within `LARGEST_SCORE_ERROR`."""
    return LARGEST_SCORE_ERROR / (4 * products.dot_additions(roundings, roundings.case.head_dim))


@torch.no_grad()
def screen(
    problem: Problem, arithmetic: Arithmetic, rows: Sequence[int] | None = None
) -> Expectation:
    """Return the screen. Of a sample, out and dQ have only the `rows` that are computed."""
    attention = Attention(problem, rows)
    with torch.autocast(problem.q.device.type, enabled=False):
        found = _Screen(attention, Roundings(arithmetic, problem.case)).expectation()
    if problem.case.is_sampled:
        chosen = torch.tensor(attention.rows).to(problem.q.device, non_blocking=True)
        for name in found.tensors.keys() & {"out", "dq"}:
            each = found.tensors[name]
            found.tensors[name] = Expected(
                each.value[:, :, chosen], each.sigma[:, :, chosen], chosen
            )
    return found


class _Screen:
    def __init__(self, attention: Attention, roundings: Roundings) -> None:
        self._attention, self._roundings, self._case = attention, roundings, attention.case
        self._variances = ByRow(attention.case, torch.inf)
        self._dtype = torch.float64 if may_have_faint_weights(attention.case) else torch.float32
        steps = products.dot_additions(roundings, self._case.head_dim)
        self._score_steps = steps * abs(self._case.softmax_scale)
        self._k, self._v = (Operand(x.to(self._dtype)) for x in (attention.k, attention.v))

    def expectation(self) -> Expectation:
        attention, roundings, flags = self._attention, self._roundings, ByRow(self._case, False)
        results, backward = ResultSums(attention), None
        if attention.dout is not None:
            backward = GradientScreen(attention.problem, roundings, self._k, self._v)
        for block in attention.blocks(least_rows=SCREEN_ROWS):
            row = self._forward(block)
            flags.put("empty", row.keys_seen == 0, block.rows)
            flags.put("doubtful", row.is_doubtful, block.rows)
            gradients = None
            if backward:
                backward.add(block, gradients := attention.backward(block), row)
            results.add(block, gradients)
        values, variances = results.finish(), dict(self._variances)
        values["out"].masked_fill_(flags["doubtful"], torch.nan)
        if backward:
            variances |= backward.finish(values, results.per_head)
        return assembled(roundings, values, variances, flags["empty"])

    def _score_errors(self, block: Rows, p: Tensor) -> tuple[Tensor | None, list[Tensor], Tensor]:
        """Return bounds on the sigmas of scores and slopes that count, and the doubtful rows."""
        roundings = self._roundings
        is_doubtful = block.top.abs() > largest_top(roundings)
        if not needs_score_errors(roundings):
            return None, [], is_doubtful
        if roundings.prescaled or roundings.operand_unit or block.steps:
            errors, slopes = score_errors(roundings, block, self._duplicates)
            errors = errors.to(self._dtype)
            mean = (p * errors).sum(3, keepdim=True)
            return errors.clamp_max_(1), slopes, is_doubtful | ~(mean <= LARGEST_SCORE_ERROR)
        sizes = block.q.to(self._dtype).abs().mul_(self._score_steps)
        mass = over_keys(sizes, self._k.sizes[:, :, block.keys].mT)
        return mass.clamp_(least_exp_error(roundings), LARGEST_SCORE_ERROR), [], is_doubtful

    @cached_property
    def _duplicates(self) -> DuplicateRows:
        return DuplicateRows(self._attention)

    def _forward(self, block: Rows) -> ScreenedRows:
        roundings, keys, out, p = (
            self._roundings,
            block.keys,
            block.out.to(self._dtype),
            block.weights.to(self._dtype),
        )
        keys_seen, squares = counted(block.visible, 3).to(self._dtype), p.square()
        dropout = (
            block.dropout.to(self._dtype) if isinstance(block.dropout, Tensor) else block.dropout
        )
        errors, slopes, is_doubtful = self._score_errors(block, p)
        factors = products.sum_factors(roundings, keys_seen, roundings.arithmetic.accumulator)
        row_scale = totals.row_scale(roundings, keys_seen, block.sink_weight, block.top).to(
            self._dtype
        )
        variance = over_keys(times(squares, dropout**2), self._v.squares[:, :, keys])
        variance.mul_(factors.squares).addcmul_(out, out * (row_scale.square() + factors.value))
        if errors is None:
            of_the_sum = (1 - block.sink_weight).mul_(least_exp_error(roundings))
            if least_exp_error(roundings) < FAST_EXP:
                mass = over_keys(p, self._k.sizes[:, :, keys]).mul_(block.q.to(self._dtype).abs())
                of_the_sum = of_the_sum.maximum(mass.sum(3, keepdim=True) * self._score_steps)
        else:
            moved = p * errors
            of_the_sum = moved.sum(3, keepdim=True)
            variance += moved_weights(block, moved.square_().double())  # its sums cancel
        if self._case.dtype == "fp32":
            mass = over_keys(times(p, dropout), self._v.sizes[:, :, keys])
            variance += mass.mul_(factors.mass).square_()
        lse = totals.lse_sigma(roundings, block.lse, of_the_sum + row_scale).to(self._dtype)
        self._variances.put("out", surely(variance.add_(factors.floor)), block.rows)
        of_lse = surely(lse.square()).masked_fill_(block.lse.isinf(), torch.inf)
        self._variances.put("lse", of_lse, block.rows)
        return ScreenedRows(
            p, squares, dropout, errors, slopes, keys_seen, is_doubtful, lse, variance, row_scale
        )
