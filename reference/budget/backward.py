"""The error budget of the backward pass: dQ, dK, dV, dBias and dSink."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.reference.attention.blocks import SMALLEST_TILE, ByRow, Positions, Sums
from attncheck.reference.attention.values import (
    Attention,
    RowGradients,
    Rows,
    fold_heads,
    over_keys,
    over_queries,
)
from attncheck.reference.budget import totals
from attncheck.reference.budget.duplicates import DuplicateRows, group_copies
from attncheck.reference.budget.forward import RowErrors
from attncheck.reference.budget.roundings import FP32, SCORE_REACH, TIE, Roundings, Terms

# A recomputed weight is not bounded by 1. Past e^100 it is out of every format's range.
_LARGEST_LOG_WEIGHT = 100.0


class BackwardBudget:
    def __init__(self, attention: Attention, roundings: Roundings, copies: DuplicateRows) -> None:
        self._attention, self._roundings, self._copies = attention, roundings, copies
        case = attention.case
        self._accumulator = roundings.arithmetic.gradient_accumulator
        self._prescale = case.softmax_scale if roundings.prescaled else 0.0
        self._by_row = ByRow(case, torch.inf)
        self._terms = {"dk": Sums(case), "dv": Sums(case)}  # the fields of their Terms
        self._sums = Sums(case)
        self._has_equal_keys = bool((copies.k > 1).any())
        self._over_queries = partial(over_queries, heads_kv=case.heads_kv)

    def add(self, block: Rows, gradients: RowGradients, errors: RowErrors) -> None:
        attention, roundings = self._attention, self._roundings
        problem, case = attention.problem, attention.case
        p, dout, dp = block.weights, gradients.dout, gradients.dweights
        copies, k_copies = self._copies.queries[:, :, block.rows], self._copies.k[..., block.keys]
        pair_copies = self._copies.keys[..., block.keys]

        # P is recomputed as exp(score - LSE), so nothing normalises the errors of the two.
        reach = (errors.log_reach + SCORE_REACH * errors.lse).clamp_max(_LARGEST_LOG_WEIGHT).exp()
        p_error = reach * (errors.scores + errors.lse)

        dp_variance = roundings.dot_variance(dout, block.v, dp) * block.dropout**2
        dp_variance += (roundings.weight_unit * dp).square() + roundings.weights.underflow(dp) ** 2
        centred = dp - gradients.delta
        delta_sigma = self._delta_variance(block, gradients, errors, dp_variance).sqrt()
        delta_error = reach * delta_sigma  # what it does to each dS

        ds_drift = p_error * centred
        ds_noise = ds_drift.square() + reach.square() * dp_variance
        in_row_sum = p.square() * dp_variance + self._forward_mismatch(block, gradients, errors)
        ds_noise += _at_running_maxima(block.log_weights, in_row_sum)
        # dS may be made from P as rounded or flushed.
        p_lost = roundings.weights.underflow(p)
        ds_noise += (p_lost * centred).square()
        ds_drift = ds_drift + p_lost * (p < roundings.weights.tiny) * centred

        chain = gradients.chain
        drift, noise = ds_drift * chain, ds_noise * chain**2
        if errors.tanh is not None and case.softcap is not None:
            # The cap's slope is 1 - tanh^2, which cancels when the cap is saturated.
            slope_error = 2 * errors.tanh * (block.capped.abs() / case.softcap + errors.tanh)
            from_slope = reach * centred * case.softmax_scale * slope_error
            drift, noise = drift + from_slope, noise + from_slope.square()
        later_scale = roundings.later_scale
        lost = roundings.weights.underflow(gradients.dproducts, later_scale)
        drift, noise = drift + lost, noise + lost.square()

        dproducts, from_delta = gradients.dproducts, delta_error * chain
        # Delta's error is rounded along with dS, so it does not cancel over the keys exactly.
        noise += roundings.weights.underflow(SCORE_REACH * from_delta, later_scale).square()
        noise += (roundings.weight_unit * from_delta).square()
        key_copies = pair_copies
        if isinstance(block.dropout, Tensor):  # dropped keys of equal K have one dS, whatever V is
            key_copies = torch.where(block.dropout == 0, k_copies, key_copies)
        terms = roundings.terms(
            over_keys,
            dproducts,
            block.k,
            copies=key_copies,
            noise=noise,
            drift=drift,
            prescale=self._prescale,
        )
        dq = over_keys(dproducts, block.k)
        variance = roundings.sum_variance(terms, dq, errors.keys_seen, self._accumulator)
        if isinstance(block.dropout, Tensor):
            dropped = (block.dropout == 0) & block.visible
            step = 2 * roundings.weights.tiny * later_scale
            variance = variance + _near_equal(dproducts, lost, dropped, step, block.k)
        if self._has_equal_keys:  # their weights round alike, whatever their V
            moved = (p_lost + roundings.weight_unit * p) * centred * chain
            groups, present = (
                each.repeat_interleave(case.group, 1)[:, :, None] for each in group_copies(block.k)
            )
            groups = groups.expand_as(moved)
            shared = torch.zeros_like(moved).scatter_add_(3, groups, moved).gather(3, groups)
            each = shared.square() / present * (k_copies > 1)
            variance = variance + over_keys(each, block.k.square())
        self._by_row.put("dq", variance + over_keys(from_delta, block.k).square(), block.rows)

        noise = noise + from_delta.square()
        self._add_terms("dk", block.keys, dproducts, block.q, copies, noise, drift)
        from_deltas = self._over_queries(from_delta * self._copies.agreement, block.q)
        self._sums.add("dk_delta", from_deltas, block.keys)
        dv_error = (p_error + p_lost) * block.dropout
        alike = self._copies.dout[:, :, block.rows]
        applied, dv_noise = p * block.dropout, dv_error.square()
        if case.dropout_p:  # a weight may be rounded, rescaled and rounded again: twice the error
            dv_noise += 3 * (roundings.weight_unit * applied).square()
        self._add_terms("dv", block.keys, applied, dout, alike, dv_noise, dv_error)
        self._sums.add("queries", block.visible.sum(2).double()[..., None], block.keys)

        if problem.bias is not None:
            ds = gradients.dscores
            # dS may be stored in the input dtype before the broadcast axes are summed.
            stored = max(roundings.weight_unit, roundings.result.unit)
            lost = roundings.result.underflow(ds)
            noise = ds_noise + (stored * ds).square() + lost.square() + delta_error.square()
            along_keys = problem.bias.shape[3] == 1
            parts = {
                "noise": copies * noise * (pair_copies if along_keys else 1),
                "drift": ds_drift + lost,
                "delta": delta_error * (1 if along_keys else self._copies.agreement),
                "mass": ds.abs(),
            }
            for name, part in parts.items():
                self._sums.add_like(f"dbias_{name}", part, problem.bias, block.place)
        if problem.sink_logits is not None:
            parts = totals.sink_sums(
                sink_weight=block.sink_weight,
                top=block.top,
                lse_sigma=errors.lse,
                delta=gradients.delta,
                delta_sigma=delta_sigma,
                copies=copies,
                agreement=self._copies.agreement,
            )
            for name, part in parts.items():
                self._sums.add(name, part)

    def _forward_mismatch(self, block: Rows, gradients: RowGradients, errors: RowErrors) -> Tensor:
        """Each key's part of the variance that the roundings of out give to a row's sum of dS."""
        summing = FP32 * (2 + (errors.keys_seen / SMALLEST_TILE).sqrt() / 2) * gradients.delta
        unit, terms = self._roundings.weight_unit, block.weights * gradients.dweights
        terms, alike = self._roundings.with_like_weights(block.log_weights, terms)
        return block.weights * summing.square() + unit**2 * (terms * alike).clamp_min(0)

    def _delta_variance(
        self, block: Rows, gradients: RowGradients, errors: RowErrors, dp_variance: Tensor
    ) -> Tensor:
        """Delta is rowsum(dout * out) with out as rounded, or else rowsum(P * dP)."""
        roundings, p, dp = self._roundings, block.weights, gradients.dweights
        # One weight's error moves every element of out together, so it is counted through dP.
        moved = (roundings.weight_unit * p + roundings.weights.underflow(p)) * dp
        moved = moved.square() + (errors.weights * (dp - gradients.delta)).square()
        each_key = self._copies.keys[..., block.keys] * (moved + p.square() * dp_variance)
        return each_key.sum(-1, keepdim=True) + totals.delta_variance(
            roundings,
            dout=gradients.dout,
            out=block.out,
            delta=gradients.delta,
            out_variance=errors.out_variance,
            row_scale=errors.row_scale,
        )

    def _add_terms(
        self,
        name: str,
        keys: Positions,
        w: Tensor,
        x: Tensor,
        copies: Tensor,
        noise: Tensor,
        drift: Tensor,
    ) -> None:
        terms = self._roundings.terms(
            self._over_queries,
            w,
            x,
            copies=copies,
            noise=noise,
            drift=drift,
            prescale=self._prescale if name == "dk" else 0.0,
        )
        for field, term in vars(terms).items():
            if isinstance(term, Tensor):
                self._terms[name].add(field, term, keys)

    def finish(self, values: dict[str, Tensor], per_head: dict[str, Tensor]) -> dict[str, Tensor]:
        """The variance of each gradient."""
        roundings, case, sums = self._roundings, self._attention.case, self._sums
        queries = fold_heads(sums["queries"], case.group)
        variances = dict(self._by_row)
        for name, fields in self._terms.items():
            variances[name] = roundings.sum_variance(
                Terms(**fields), values[name], queries, self._accumulator
            )
        variances["dk"] += sums["dk_delta"].square()
        totals.add_last_roundings(roundings, variances, per_head)
        for name in values.keys() & {"dbias", "dsink"}:
            variances[name] = totals.summed_variance(roundings, name, values[name], sums)
        return variances


def _near_equal(ds: Tensor, lost: Tensor, dropped: Tensor, step: float, k: Tensor) -> Tensor:
    """The variance that dQ gains when the subnormal dS of a row's dropped keys are near equal.

    They round alike. Or they lie astride a boundary, and those with the higher scores round up,
    so that the errors follow K.
    """
    mean = (ds * dropped).sum(-1, keepdim=True) / dropped.sum(-1, keepdim=True).clamp_min(1)
    alike = lost * (dropped & ((ds - mean).abs() < step))
    return over_keys(alike, k).square() + over_keys(alike * (ds - mean).sign(), k).square()


def _at_running_maxima(log_weights: Tensor, variance: Tensor) -> Tensor:
    """The variance that dS gains when autograd differentiates through a row's maximum.

    The maximum's gradient is the row's sum of dS, which is 0 but for its rounding errors. So a key
    that is the maximum so far, at the end of some tile, collects the errors of the keys so far.
    Keys that tie with it share those among them.
    """
    spare = (0, -log_weights.shape[3] % SMALLEST_TILE)
    tiles = pad(log_weights, spare, value=-torch.inf).unflatten(3, (-1, SMALLEST_TILE))
    tops, within = tiles.max(4)
    earlier = pad(tops.cummax(3).values[..., :-1], (1, 0), value=-torch.inf)
    numbers = torch.arange(tops.shape[3], device=tops.device)
    leading_tile = (numbers * (tops > earlier)).cummax(3).values
    leader = leading_tile * SMALLEST_TILE + within.gather(3, leading_tile)
    so_far = pad(variance, spare).unflatten(3, (-1, SMALLEST_TILE)).sum(4).cumsum(3)
    collected = torch.zeros_like(variance).scatter_reduce_(3, leader, so_far, "amax")
    tied = (tiles >= tops.cummax(3).values[..., None] - TIE) & (tiles > -torch.inf)
    ties = torch.zeros_like(variance).scatter_add_(3, leader, tied.sum(4, dtype=variance.dtype))
    shares = (collected / ties.clamp_min(1)).gather(3, leader)[..., None] * tied
    return torch.maximum(collected, shares.flatten(3)[..., : variance.shape[3]])
