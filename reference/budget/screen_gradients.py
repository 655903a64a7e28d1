"""The screen's lower bounds on the variances of the gradients."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import ByRow, Sums
from attncheck.reference.attention.grouped import fold_heads, over_keys, over_queries
from attncheck.reference.attention.masks import counted
from attncheck.reference.attention.values import RowGradients, Rows, times
from attncheck.reference.budget import products, totals
from attncheck.reference.budget.roundings import Roundings, chain_error
from attncheck.reference.problem import Problem

# The whole budget weighs delta's error by the most that each weight could become. That sum has
# signs, so it may be a little under the one that takes the weights as they are.
SLACK = 0.9
SURE = 0.98  # of a sum of products whose factors may have been rounded to bf16
FAINT = 1e-32  # a float32 variance that subnormal terms may have added up to, by being rounded up


def surely(variance: Tensor) -> Tensor:
    """Lower a variance by what its own roundings may have added. An overflow allows nothing."""
    variance.nan_to_num_(0, 0).mul_(SURE)
    return variance if variance.dtype == torch.float64 else variance.sub_(FAINT).clamp_min_(0)


def least_tiny(roundings: Roundings, scale: float = 1.0) -> float:
    """Return an error that a rounded weight, or else its whole size, is sure to be allowed."""
    weights = roundings.weights
    return scale * min(weights.tiny, weights.unit * weights.normal)


class Operand:
    """An operand, with its squares and magnitudes once they are asked for."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    @cached_property
    def squares(self) -> Tensor:
        return self.values.square()

    @cached_property
    def sizes(self) -> Tensor:
        return self.values.abs()


class ScreenedRows(NamedTuple):
    """What the screen's forward pass knows of one block."""

    p: Tensor
    squares: Tensor  # of p
    dropout: Tensor | float
    score_errors: Tensor | None  # None where they do not count
    slope_errors: list[Tensor]  # of each score function
    keys_seen: Tensor
    is_doubtful: Tensor
    lse: Tensor  # its sigma
    out_variance: Tensor
    row_scale: Tensor


class GradientScreen:
    def __init__(self, problem: Problem, roundings: Roundings, k: Operand, v: Operand) -> None:
        self._problem, self._case, self._roundings = problem, problem.case, roundings
        self._k, self._v, self._has_mass = k, v, problem.case.dtype == "fp32"
        self._dtype = k.values.dtype
        self._by_row, self._sums = ByRow(problem.case, torch.inf), Sums(problem.case)
        self._accumulator = roundings.arithmetic.gradient_accumulator
        self._underflows = roundings.weights.normal > 2.0**-64

    def add(self, block: Rows, exact: RowGradients, row: ScreenedRows) -> None:
        roundings, unit = self._roundings, self._roundings.weight_unit
        dout, dp, moved = Operand(exact.dout.to(self._dtype)), exact.dweights.to(self._dtype), None
        of_out = (
            block.out.to(self._dtype),
            exact.delta.to(self._dtype),
            row.out_variance,
            row.row_scale,
        )
        in_delta = totals.delta_variance(roundings, dout.values, *of_out)
        noise = (row.p * dp).square_().mul_(unit**2)
        in_delta.add_(noise.sum(3, keepdim=True), alpha=2)
        if row.score_errors is not None:
            moved = (row.score_errors + row.lse).square_().mul_(row.squares)  # a recomputed P
            noise.addcmul_(moved, (exact.dweights - exact.delta).to(self._dtype).square())
            sizes = over_keys(dout.sizes, self._v.sizes[:, :, block.keys].mT)
            sizes.mul_(times(row.p, row.dropout))
            sizes.mul_(products.dot_additions(roundings, self._case.value_dim)).square_()
            noise += sizes
            in_delta += sizes.sum(3, keepdim=True)
        self._add_dbias_and_dsink(block, exact, row, noise, in_delta)
        self._add_dq_and_dk(block, exact, row, noise, in_delta)

        if self._underflows:
            lost = self._underflow(row.squares)
            moved = lost if moved is None else moved.add_(lost)
        if self._case.has_dropout:
            twice = 3 * unit**2 * row.squares
            moved = (twice if moved is None else moved + twice).mul_(row.dropout**2)
        terms = times(row.p, row.dropout), times(row.squares, row.dropout**2)
        self._add_sums("dv", block, *terms, moved, dout)
        self._sums.add(
            "queries", counted(block.visible, 2).mT.to(self._dtype, copy=True), block.keys
        )

    def _add_dq_and_dk(
        self, block: Rows, exact: RowGradients, row: ScreenedRows, noise: Tensor, in_delta: Tensor
    ) -> None:
        """Add a block. `noise` is the variance of dS, which this takes over."""
        roundings, k, keys, w = (
            self._roundings,
            self._k,
            block.keys,
            exact.dproducts.to(self._dtype),
        )
        chain = exact.chain.to(self._dtype) if isinstance(exact.chain, Tensor) else exact.chain
        squares = w.square()
        noise.mul_(chain**2)
        if row.slope_errors:  # where a cap is saturated, they are all that the gradient is
            errors = chain_error(self._case.softmax_scale, exact.slopes, row.slope_errors)
            noise += (exact.dscores * errors).square_()
        if self._underflows:
            noise += self._underflow(squares, roundings.later_scale)
        factors = products.sum_factors(roundings, row.keys_seen, self._accumulator)
        variance = over_keys(noise.addcmul(squares, factors.squares), k.squares[:, :, keys])
        if isinstance(chain, Tensor):
            pull = over_keys(row.p * chain, k.values[:, :, keys])
        else:
            pull = over_keys(row.p, k.values[:, :, keys]).mul_(chain)
        variance.addcmul_(pull.square_(), in_delta, value=SLACK).add_(factors.floor)
        if self._has_mass:
            variance += over_keys(w.abs(), k.sizes[:, :, keys]).mul_(factors.mass).square_()
        self._by_row.put("dq", surely(variance), block.rows)
        self._by_row.put("value factor", factors.value, block.rows)
        noise.addcmul_(row.squares, in_delta * chain**2)
        self._add_sums("dk", block, w, squares, noise, Operand(block.q.to(self._dtype)))

    def _underflow(self, squares: Tensor, scale: float = 1.0) -> Tensor:
        """Return what underflow adds to the variance of rounding numbers with these squares."""
        lost = squares.clamp_max(least_tiny(self._roundings, scale) ** 2)
        return lost.sub_(squares, alpha=self._roundings.weights.unit**2).clamp_min_(0)

    def _add_sums(
        self, name: str, block: Rows, w: Tensor, squares: Tensor, noise: Tensor | None, x: Operand
    ) -> None:
        """Add to the sums over queries, for a gradient that is `w` transposed times `x`."""
        parts = {"squares": (squares, x.squares)}
        parts |= {} if noise is None else {"noise": (noise, x.squares)}
        parts |= {"mass": (w.abs(), x.sizes)} if self._has_mass else {}
        for part, factors in parts.items():
            term = over_queries(factors[0], factors[1], self._case.heads_kv)
            self._sums.add(f"{name} {part}", term, block.keys)

    def _add_dbias_and_dsink(
        self, block: Rows, exact: RowGradients, row: ScreenedRows, noise: Tensor, in_delta: Tensor
    ) -> None:
        if (bias := self._problem.bias) is not None:
            unit, ds = (
                max(self._roundings.weight_unit, self._roundings.result.unit),
                exact.dscores.to(self._dtype),
            )
            own = noise.addcmul(row.squares, in_delta).addcmul_(ds, ds, value=unit**2)
            self._sums.add_like("dbias", own, bias, block.place)
        if self._problem.sink_logits is not None:
            self._sums.add(
                "dsink", (block.sink_weight.to(self._dtype).square() * in_delta).sum((0, 2, 3))
            )

    def finish(self, values: dict[str, Tensor], per_head: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the variance of each gradient."""
        roundings, sums, case = self._roundings, self._sums, self._case
        factors = products.sum_factors(
            roundings, fold_heads(sums["queries"], case.group), self._accumulator
        )
        factor = self._by_row["value factor"].nan_to_num_(posinf=0)
        of_value = surely(values["dq"].to(self._dtype).square().mul_(factor))
        variances = {"dq": self._by_row["dq"].add_(of_value)}
        for name in ("dk", "dv"):
            variance = values[name].to(self._dtype).square().mul_(factors.value).add_(factors.floor)
            variance.addcmul_(sums[f"{name} squares"], factors.squares)
            if (noise := sums.get(f"{name} noise")) is not None:
                variance += noise
            if self._has_mass:
                variance += sums[f"{name} mass"].mul_(factors.mass).square_()
            if case.gqa:  # each query head's share may be rounded
                shares = fold_heads(per_head[name].to(self._dtype).square(), case.group)
                variance.add_(shares, alpha=roundings.result.unit**2)
                variance += case.group * roundings.result.tiny**2
            variances[name] = surely(variance)
        for name in ("dq", "dk"):
            variances[name] += SURE * totals.scaled_underflow(roundings)
        for name in values.keys() & {"dbias", "dsink"}:
            stored = case.format_of("bias" if name == "dbias" else "sink_logits")
            variances[name] = surely(
                sums[name] + totals.stored_sum(roundings, stored, values[name].to(self._dtype))
            )
        return variances
