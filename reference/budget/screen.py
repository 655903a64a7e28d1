"""The screen: the float64 values, with a cheap lower bound on each sigma.

It keeps the budget's main terms and leaves out the rest, none of which is negative. So a result
that is well within its sigmas is within the whole budget's. It can pass a result, but not fail one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.blocks import SCREEN_ROWS, ByRow, Sums
from attncheck.reference.attention.grouped import fold_heads, over_keys, over_queries
from attncheck.reference.attention.masks import counted
from attncheck.reference.attention.values import Attention, ResultSums, RowGradients, Rows, times
from attncheck.reference.budget import products, totals
from attncheck.reference.budget.duplicates import DuplicateRows
from attncheck.reference.budget.forward import moved_weights
from attncheck.reference.budget.roundings import FAST_EXP, FP32, Roundings
from attncheck.reference.budget.scores import score_errors
from attncheck.reference.expected import Expectation, Expected, assembled
from attncheck.reference.problem import Problem

# With a larger error in a row's scores, the whole budget may be far above the screen. Such a row's
# output is given as NaN, which passes nothing.
LARGEST_SCORE_ERROR = 2.0**-6
# The whole budget weighs delta's error by the most that each weight could become. That sum has
# signs, so it may be a little under the one that takes the weights as they are.
SLACK = 0.9


def is_screenable(roundings: Roundings) -> bool:
    """Return False where the terms that the screen leaves out are usually the largest."""
    has_fp8_products = roundings.sum_unit > FP32
    is_flushed = roundings.arithmetic.flush_subnormals
    return not (roundings.scores.is_narrow or has_fp8_products or is_flushed)


def needs_score_errors(roundings: Roundings) -> bool:
    """Return whether the scores' errors count beside the rounding of the weights."""
    return roundings.prescaled or not roundings.weights.is_narrow


def least_exp_error(roundings: Roundings) -> float:
    is_fast = roundings.arithmetic.fast_exp and roundings.case.dtype != "fp32"
    return FAST_EXP if is_fast else 2 * FP32


def largest_top(roundings: Roundings) -> float:
    """Return the largest logit at which fp32 scores are still within `LARGEST_SCORE_ERROR`."""
    return LARGEST_SCORE_ERROR / (4 * products.dot_additions(roundings, roundings.case.head_dim))


def least_tiny(roundings: Roundings, scale: float = 1.0) -> float:
    """Return an error that a rounded weight, or else its whole size, is sure to be allowed."""
    weights = roundings.weights
    return scale * min(weights.tiny, weights.unit * weights.normal)


@torch.no_grad()
def screen(
    problem: Problem, arithmetic: Arithmetic, rows: Sequence[int] | None = None
) -> Expectation:
    """Return the screen. Of a sample, out and dQ have only the `rows` that are computed."""
    attention = Attention(problem, rows)
    found = _Screen(attention, Roundings(arithmetic, problem.case)).expectation()
    if problem.case.is_sampled:
        chosen = torch.tensor(attention.rows, device=problem.q.device)
        for name in found.tensors.keys() & {"out", "dq"}:
            each = found.tensors[name]
            found.tensors[name] = Expected(
                each.value[:, :, chosen], each.sigma[:, :, chosen], chosen
            )
    return found


class _Screen:
    def __init__(self, attention: Attention, roundings: Roundings) -> None:
        problem = attention.problem
        self._problem, self._case, self._roundings = problem, problem.case, roundings
        self._attention = attention
        self._duplicates = DuplicateRows(attention)
        self._variances, self._sums = ByRow(problem.case, torch.inf), Sums(problem.case)
        self._has_mass = self._case.dtype == "fp32"
        self._underflows = roundings.weights.normal > 2.0**-64
        steps = products.dot_additions(roundings, problem.case.head_dim)
        self._score_steps = steps * abs(problem.case.softmax_scale)
        self._v_squared = attention.v.square()
        if problem.dout is not None:
            self._k_squared = attention.k.square()

    def expectation(self) -> Expectation:
        attention, flags = self._attention, ByRow(self._case, False)
        results = ResultSums(attention)
        for block in attention.blocks(least_rows=SCREEN_ROWS):
            keys_seen, squares = counted(block.visible, 3), block.weights.square()
            errors, is_doubtful = self._score_errors(block)
            lse, variance, row_scale = self._forward(block, keys_seen, squares, errors)
            flags.put("empty", keys_seen == 0, block.rows)
            flags.put("doubtful", is_doubtful, block.rows)
            gradients = None
            if self._problem.dout is not None:
                gradients = attention.backward(block)
                of_out = gradients.dout, block.out, gradients.delta, variance, row_scale
                in_delta = totals.delta_variance(self._roundings, *of_out)
                moved = None if errors is None else (errors + lse).square_().mul_(squares)
                self._backward(block, gradients, keys_seen, squares, moved, in_delta)
            results.add(block, gradients)
        values, variances = results.finish(), dict(self._variances)
        values["out"].masked_fill_(flags["doubtful"], torch.nan)
        if self._problem.dout is not None:
            self._finish(values, variances, results.per_head)
        return assembled(self._roundings, values, variances, flags["empty"])

    def _score_errors(self, block: Rows) -> tuple[Tensor | None, Tensor]:
        """Return a bound on each score's sigma if those count, and the rows where it is large."""
        roundings = self._roundings
        is_doubtful = block.top.abs() > largest_top(roundings)
        if not needs_score_errors(roundings):
            return None, is_doubtful
        if roundings.prescaled or roundings.operand_unit or block.steps:
            errors = score_errors(roundings, block, self._duplicates)[0]
            mean = (block.weights * errors).sum(3, keepdim=True)
            return errors, is_doubtful | (mean > LARGEST_SCORE_ERROR)
        mass = over_keys(block.q.abs().mul_(self._score_steps), block.k.abs().mT)
        return mass.clamp_(least_exp_error(roundings), LARGEST_SCORE_ERROR), is_doubtful

    def _forward(
        self, block: Rows, keys_seen: Tensor, squares: Tensor, errors: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sigma of LSE, the variance of out, and the denominator's relative sigma."""
        roundings, out = self._roundings, block.out
        factors = products.sum_factors(roundings, keys_seen, roundings.arithmetic.accumulator)
        row_scale = totals.row_scale(roundings, keys_seen, block.sink_weight, block.top)
        applied = times(times(squares, block.dropout), block.dropout)
        variance = over_keys(applied, self._v_squared[:, :, block.keys]).mul_(factors.squares)
        variance.addcmul_(out, out * row_scale.square().add_(factors.value)).add_(factors.floor)
        if errors is None:
            of_the_sum = (1 - block.sink_weight).mul_(least_exp_error(roundings))
            if least_exp_error(roundings) < FAST_EXP and not block.steps:
                mass = over_keys(block.weights, block.k.abs()).mul_(block.q.abs())
                of_the_sum = of_the_sum.maximum(mass.sum(3, keepdim=True) * self._score_steps)
        else:
            moved = (block.weights * errors).clamp_max_(1)
            of_the_sum = moved.sum(3, keepdim=True)
            variance.add_(moved_weights(block, moved.square_()), alpha=SLACK)
        if self._has_mass:
            variance += over_keys(block.applied, block.v.abs()).mul_(factors.mass).square_()
        lse = totals.lse_sigma(roundings, block.lse, of_the_sum + row_scale)
        self._variances.put("out", variance, block.rows)
        self._variances.put(
            "lse", lse.square().masked_fill_(block.lse.isinf(), torch.inf), block.rows
        )
        return lse, variance, row_scale

    def _backward(
        self,
        block: Rows,
        exact: RowGradients,
        keys_seen: Tensor,
        squares: Tensor,
        moved: Tensor | None,
        in_delta: Tensor,
    ) -> None:
        """Add the block to the gradients' budgets. `moved` is the variance of a recomputed P."""
        roundings, case, unit = self._roundings, self._case, self._roundings.weight_unit
        noise = (block.weights * exact.dweights).square_()
        in_delta.add_(noise.sum(3, keepdim=True), alpha=2 * unit**2)
        noise.mul_(unit**2)
        if moved is not None:
            noise.addcmul_(moved, (exact.dweights - exact.delta).square_())
            sizes = over_keys(exact.dout.abs(), block.v.abs().mT).mul_(block.applied)
            sizes.mul_(products.dot_additions(roundings, case.value_dim)).square_()
            noise += sizes
            in_delta += sizes.sum(3, keepdim=True)
        self._add_summed(block, exact, noise, squares, in_delta)

        terms, chain_squared = exact.dproducts.square(), exact.chain**2
        noise.mul_(chain_squared)
        if self._underflows:
            noise += self._underflow(terms, roundings.later_scale)
        factors = products.sum_factors(
            roundings, keys_seen, roundings.arithmetic.gradient_accumulator
        )
        by_keys = torch.addcmul(noise, terms, factors.squares)
        variance = over_keys(by_keys, self._k_squared[:, :, block.keys])
        if isinstance(exact.chain, Tensor):
            pull = over_keys(block.weights * exact.chain, block.k)
        else:
            pull = over_keys(block.weights, block.k).mul_(exact.chain)
        variance.addcmul_(pull.square_(), in_delta, value=SLACK).add_(factors.floor)
        if self._has_mass:
            variance += over_keys(exact.dproducts.abs(), block.k.abs()).mul_(factors.mass).square_()
        self._variances.put("dq", variance, block.rows)
        self._variances.put("dq factor", factors.value, block.rows)

        noise.addcmul_(squares, in_delta * chain_squared)
        self._add_sums("dk", block, exact.dproducts, terms, noise, block.q)
        if self._underflows:
            lost = self._underflow(squares)
            moved = lost if moved is None else moved.add_(lost)
        dropped = block.dropout**2
        terms, moved = times(squares, dropped), None if moved is None else times(moved, dropped)
        if self._case.has_dropout:
            twice = 3 * unit**2 * terms
            moved = twice if moved is None else moved + twice
        self._add_sums("dv", block, block.applied, terms, moved, exact.dout)
        self._sums.add("queries", counted(block.visible, 2).mT.clone(), block.keys)

    def _underflow(self, squares: Tensor, scale: float = 1.0) -> Tensor:
        """Return what underflow adds to the variance of rounding numbers with these squares."""
        lost = squares.clamp_max(least_tiny(self._roundings, scale) ** 2)
        return lost.sub_(squares, alpha=self._roundings.weights.unit**2).clamp_min_(0)

    def _add_sums(
        self, name: str, block: Rows, w: Tensor, squares: Tensor, noise: Tensor | None, x: Tensor
    ) -> None:
        """Add to the sums over queries, for a gradient that is `w` transposed times `x`."""
        x_squared, heads = x.square(), self._case.heads_kv
        self._sums.add(f"{name} squares", over_queries(squares, x_squared, heads), block.keys)
        if noise is not None:
            self._sums.add(f"{name} noise", over_queries(noise, x_squared, heads), block.keys)
        if self._has_mass:
            self._sums.add(f"{name} mass", over_queries(w.abs(), x.abs(), heads), block.keys)

    def _add_summed(
        self, block: Rows, exact: RowGradients, noise: Tensor, squares: Tensor, in_delta: Tensor
    ) -> None:
        """Add to the variances of dBias and dSink."""
        roundings = self._roundings
        if (bias := self._problem.bias) is not None:
            unit = max(roundings.weight_unit, roundings.result.unit)
            own = torch.addcmul(noise, squares, in_delta)
            own.addcmul_(exact.dscores, exact.dscores, value=unit**2)
            self._sums.add_like("dbias", own, bias, block.place)
        if self._problem.sink_logits is not None:
            self._sums.add("dsink", (block.sink_weight.square() * in_delta).sum((0, 2, 3)))

    def _finish(
        self, values: dict[str, Tensor], variances: dict[str, Tensor], per_head: dict[str, Tensor]
    ) -> None:
        roundings, sums, case = self._roundings, self._sums, self._case
        queries = fold_heads(sums["queries"], case.group)
        factors = products.sum_factors(
            roundings, queries, roundings.arithmetic.gradient_accumulator
        )
        factor = variances.pop("dq factor").nan_to_num_(posinf=0)
        variances["dq"].addcmul_(values["dq"], values["dq"] * factor)
        for name in ("dk", "dv"):
            variance = sums[f"{name} squares"].mul_(factors.squares).add_(factors.floor)
            variance.addcmul_(values[name], values[name] * factors.value)
            if (noise := sums.get(f"{name} noise")) is not None:
                variance += noise
            if self._has_mass:
                variance += sums[f"{name} mass"].mul_(factors.mass).square_()
            variances[name] = variance
        totals.add_last_roundings(roundings, variances, per_head)
        for name in values.keys() & {"dbias", "dsink"}:
            stored = case.format_of("bias" if name == "dbias" else "sink_logits")
            variances[name] = sums[name] + totals.stored_sum(roundings, stored, values[name])
