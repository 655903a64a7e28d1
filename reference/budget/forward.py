"""The error budget of the forward pass: from the scores to out and LSE."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attncheck.reference.attention.values import Attention, Rows, over_keys
from attncheck.reference.budget import totals
from attncheck.reference.budget.duplicates import DuplicateRows, count_copies
from attncheck.reference.budget.roundings import FAST_EXP, FAST_TANH, FP32, SCORE_REACH, Roundings


@dataclass(frozen=True)
class RowErrors:
    """The errors of one block of rows. Each is a sigma unless it is called a variance."""

    scores: Tensor
    tanh: Tensor | None
    weights: Tensor  # what the scores' errors do to each weight
    log_reach: Tensor  # the log of the largest weight that those errors could give
    keys_seen: Tensor
    row_scale: Tensor  # relative, and common to the whole row
    lse: Tensor
    lost_rows: Tensor  # bool: rounding the scores leaves nothing of the softmax
    out_variance: Tensor


class ForwardBudget:
    def __init__(self, attention: Attention, roundings: Roundings, copies: DuplicateRows) -> None:
        self._attention, self._roundings, self._copies = attention, roundings, copies

    def errors(self, block: Rows) -> RowErrors:
        roundings, v, key_copies = self._roundings, block.v, self._copies.keys[..., block.keys]
        arithmetic, p, out = roundings.arithmetic, block.weights, block.out
        scores, tanh = self._score_errors(block)
        keys_seen = block.visible.sum(-1, keepdim=True).double()

        # To first order a score's error e moves its weight by p * e. Scores so large that e nears
        # 1 can lift a weight from nothing, so p is replaced by the most that it could become.
        row_error = (p * scores).sum(-1, keepdim=True)
        log_reach = block.log_weights + SCORE_REACH * (scores + row_error)
        reach = log_reach.clamp_max(0).exp()
        weights = (reach * scores + (reach - p) * row_error.clamp_max(1)).clamp_max(1)

        # Normalising takes back the common part: a moved weight pulls out toward its own value.
        moved = key_copies * weights.square()
        kept = moved * block.dropout
        variance = over_keys(kept * block.dropout, v.square()) - 2 * out * over_keys(kept, v)
        variance = (variance + out.square() * moved.sum(-1, keepdim=True)).clamp_min(0)

        row_scale = totals.row_scale(roundings, keys_seen, block.sink_weight, block.top)
        if arithmetic.rounded_sum:
            rounds, alike = roundings.with_like_weights(block.log_weights, p)
            squares = torch.maximum(key_copies * p.square(), rounds * alike)
            rounded = squares.sum(-1, keepdim=True).sqrt()
            row_scale += roundings.weight_unit * (
                1 if arithmetic.rounding == "truncate" else rounded
            )
            row_scale += roundings.weights.underflow(p).sum(-1, keepdim=True)
        lost_rows = row_error > 1
        variance += ((row_scale + lost_rows) * out).square()

        applied = p * block.dropout
        # Weights may be normalised before they are rounded, and dropout may rescale them after.
        lost = roundings.weights.underflow(p) * block.dropout
        terms = roundings.terms(
            over_keys,
            applied,
            v,
            copies=key_copies,
            noise=lost.square(),
            drift=lost,
            prescale=float(roundings.dequantised),
        )
        variance += roundings.sum_variance(terms, out, keys_seen, arithmetic.accumulator)

        of_the_sum = (reach * scores).sum(-1, keepdim=True) + row_scale
        lse = totals.lse_sigma(roundings, block.lse, of_the_sum)
        if roundings.scores.is_narrow:
            overflows = self._overflowing_rows(block)
            lse, variance = (each.masked_fill(overflows, torch.inf) for each in (lse, variance))
        return RowErrors(
            scores, tanh, weights, log_reach, keys_seen, row_scale, lse, lost_rows, variance
        )

    @cached_property
    def _key_likeness(self) -> Tensor:
        return _likeness(self._attention.k).repeat_interleave(self._attention.case.group, 1).mT

    @cached_property
    def _longest_key(self) -> Tensor:
        """As a square."""
        return self._attention.k.square().sum(-1).amax()

    def _overflowing_rows(self, block: Rows) -> Tensor:
        """Rows whose 16-bit scores leave their format, so that any result may follow."""
        products = block.raw.abs().amax(-1, keepdim=True)
        unscaled = products / min(1, abs(self._attention.case.softmax_scale) or 1)
        return torch.maximum(unscaled, block.top.abs()) >= self._roundings.scores.largest

    def _score_errors(self, block: Rows) -> tuple[Tensor, Tensor | None]:
        """The sigma of each score as it enters exp, and of the soft cap's tanh."""
        roundings, case, k = self._roundings, self._attention.case, block.k
        scale, narrow = case.softmax_scale, roundings.scores.is_narrow
        unit = roundings.scores.unit

        variance = scale**2 * roundings.dot_variance(block.q, k, block.raw / (scale or 1))
        if roundings.prescaled:
            # Either operand may be the scaled one, so take the error of both.
            rounding = roundings.result
            squares = over_keys(block.q.square(), k.square().mT)
            variance += 2 * (rounding.unit * scale) ** 2 * squares
            lengths = block.q.square().sum(-1, keepdim=True) + self._longest_key
            variance += rounding.tiny**2 * lengths
            alike: Tensor | float = 1.0
            if roundings.arithmetic.rounding != "truncate":
                alike = torch.maximum(_likeness(block.q), self._key_likeness[..., block.keys])
            variance += alike * (rounding.unit * block.raw).square()
        variance += 2 * (unit * block.raw).square()  # the product, and the product scaled

        tanh = None
        if case.softcap is not None:
            value = block.capped / case.softcap
            slope = 1 - value.square()
            relative = 2 * unit + (FAST_TANH if roundings.arithmetic.fast_tanh else 0)
            argument = (variance + (unit * block.raw).square()).sqrt() / case.softcap
            # The slope is taken where the argument's error could bring it, at most a factor e^2
            # for each unit. A tanh made from exp has an absolute error of a few fp32 roundings.
            slope = (slope * (2 * SCORE_REACH * argument).clamp_max(50).exp()).clamp_max(1)
            tanh = slope * argument + relative * value.abs() + 2 * FP32
            variance = (case.softcap * tanh).square()

        # Each addition rounds its operand and its sum. Then the row's maximum is subtracted,
        # before or after a change to base 2, and exp has an error of its own.
        total = block.capped
        for term in block.added:
            total = total + term
            variance += unit**2 * (term.square() + total.square())
        gap = (total - block.top).abs()
        variance += (2 * FP32 * (1 + block.top.abs() + gap)).square()
        if narrow:
            variance += (unit * (1 + gap)).square()
        if roundings.arithmetic.fast_exp and case.dtype != "fp32":
            variance += FAST_EXP**2
        return variance.sqrt() * block.visible, tanh


def _likeness(rows: Tensor) -> Tensor:
    """The chance that two elements of a row have one significand, so that they round alike."""
    copies = count_copies(torch.frexp(rows.abs()).mantissa[..., None])
    return copies.mean(-1, keepdim=True) / rows.shape[-1]
