"""The error budget of the forward pass: from the scores to out and LSE."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.reference.attention.grouped import over_keys
from attncheck.reference.attention.masks import counted
from attncheck.reference.attention.values import Rows
from attncheck.reference.budget import products, totals
from attncheck.reference.budget.duplicates import DuplicateRows
from attncheck.reference.budget.operands import OperandErrors
from attncheck.reference.budget.roundings import FP32, SCORE_REACH, TIE, Roundings
from attncheck.reference.budget.scores import score_errors

_BY_CHANCE = 3  # standard deviations
_LARGEST_LEAD = 89  # beyond it, exp overflows float32


@dataclass(frozen=True)
class RowErrors:
    """The errors of one block of rows. Each is a sigma unless it is called a variance."""

    scores: Tensor
    slopes: list[Tensor]  # of each score function
    weights: Tensor  # what the scores' errors do to each weight
    log_reach: Tensor  # the log of the largest weight that those errors could give
    keys_seen: Tensor
    row_scale: Tensor  # relative, and common to the whole row
    lse: Tensor
    lost_rows: Tensor  # bool: rounding the scores leaves nothing of the softmax
    out_variance: Tensor


def forward_errors(
    roundings: Roundings, block: Rows, duplicates: DuplicateRows, operands: OperandErrors
) -> RowErrors:
    arithmetic, p, out = roundings.arithmetic, block.weights, block.out
    copies = duplicates.keys[..., block.keys]
    scores, slopes = score_errors(roundings, block, duplicates, operands.in_scores(block))
    keys_seen = counted(block.visible, 3)

    # To first order a score's error e moves its weight by p * e. Scores so large that e nears
    # 1 can lift a weight from nothing, so p is replaced by the most that it could become.
    row_error = (p * scores).sum(-1, keepdim=True)
    log_reach = block.log_weights + SCORE_REACH * (scores + row_error)
    reach = log_reach.clamp_max(0).exp()
    weights = (reach * scores + lifted_weights(p, reach, row_error)).clamp_max(1)
    variance = moved_weights(block, copies * weights.square())

    row_scale = totals.row_scale(roundings, keys_seen, block.sink_weight, block.top)
    if arithmetic.late_sink and roundings.case.sink_logits:
        row_scale += late_sink(block)
    p_lost, lost_rows = weight_underflow(roundings, p), row_error > 1
    if not arithmetic.normalised_weights:
        p_lost = unnormalised_underflow(roundings, p, block.sink_weight)
    if arithmetic.rounded_sum:
        row_scale += rounded_denominator(roundings, block, copies)
        row_scale += p_lost.sum(-1, keepdim=True)
    variance += rescaled_rows(out, row_scale + lost_rows)

    # Weights may be normalised before they are rounded, and dropout may rescale them after.
    applied, lost, prescale = block.applied, p_lost * block.dropout, roundings.dequantised
    errors = lost.square(), lost
    terms = products.terms_of(roundings, over_keys, applied, block.v, errors, copies, prescale)
    variance += products.sum_variance(roundings, terms, out, keys_seen, arithmetic.accumulator)
    variance += operands.in_out(block, copies)
    if arithmetic.level_weights:
        variance += level_weights(roundings, block)

    lse = totals.lse_sigma(roundings, block.lse, moved_denominator(reach, scores) + row_scale)
    if roundings.scores.is_narrow:
        overflows = _overflowing_rows(roundings, block)
        lse, variance = (each.masked_fill(overflows, torch.inf) for each in (lse, variance))
    return RowErrors(
        scores, slopes, weights, log_reach, keys_seen, row_scale, lse, lost_rows, variance
    )


def lifted_weights(p: Tensor, reach: Tensor, row_error: Tensor) -> Tensor:
    """Return the sigma that a weight gains when errors lower the rest of its row."""
    return (reach - p) * row_error.clamp_max(1)


def moved_weights(block: Rows, moved: Tensor) -> Tensor:
    """Return the variance of out, from that of each weight.

    Normalising takes back the common part, so a moved weight pulls out toward its own value.
    """
    kept, v, out = moved * block.dropout, block.v, block.out
    variance = over_keys(kept * block.dropout, v.square()) - 2 * out * over_keys(kept, v)
    return (variance + out.square() * moved.sum(-1, keepdim=True)).clamp_min(0)


def weight_underflow(roundings: Roundings, p: Tensor) -> Tensor:
    """Return what each weight loses if it is subnormal when it is rounded."""
    return roundings.weights.underflow(p)


def unnormalised_underflow(roundings: Roundings, p: Tensor, sink_weight: Tensor) -> Tensor:
    """Return what each weight loses if it is rounded while the row's largest is 1 or more.

    That may be the sink's: kernels start their running maximum at it, or rescale to it at the end.
    """
    largest = p.amax(-1, keepdim=True).maximum(sink_weight).clamp_min(1e-300)
    return largest * roundings.weights.underflow(p / largest)


def late_sink(block: Rows) -> Tensor:
    """Return the relative sigma of a denominator whose sink is measured from the largest score.

    The sink's lead over that score rounds on the way into exp, and again on the way out of log.
    """
    lead = -block.shifted.amax(-1, keepdim=True).nan_to_num(neginf=0)
    return 2 * FP32 * block.sink_weight * lead.clamp_max(_LARGEST_LEAD)


def rounded_denominator(roundings: Roundings, block: Rows, copies: Tensor) -> Tensor | float:
    """Return the relative sigma of a denominator that adds the weights after their rounding."""
    if roundings.arithmetic.rounding == "truncate":
        return roundings.weight_unit
    rounds, alike = roundings.with_like_weights(block.log_weights, block.weights)
    squares = torch.maximum(copies * block.weights.square(), rounds * alike)
    return roundings.weight_unit * squares.sum(-1, keepdim=True).sqrt()


def level_weights(roundings: Roundings, block: Rows) -> Tensor:
    """Return the variance of out where V follows the scores, and the weights span few roundings.

    Rounding then levels the weights or makes a step of them, so that their errors follow the scores
    too. V does so where it is part of K. What chance alone gives is in `rounded_weights`.
    """
    p, unit = block.weights, roundings.weight_unit
    logits = block.log_weights.masked_fill(p == 0, 0)
    total = p.sum(-1, keepdim=True).clamp_min(1e-300)
    centred = logits - (p * logits).sum(-1, keepdim=True) / total
    spread = ((p * centred.square()).sum(-1, keepdim=True) / total).sqrt().clamp_min(TIE)
    leaning = block.applied * centred / spread
    chance = over_keys(leaning.square(), block.v.square()).sqrt()
    following = (over_keys(leaning, block.v).abs() - _BY_CHANCE * chance).clamp_min(0)
    return (unit * (unit / spread).square().clamp_max(1) * following).square()


def rescaled_rows(out: Tensor, row_scale: Tensor) -> Tensor:
    """Return the variance that the denominator's relative sigma gives out."""
    return (row_scale * out).square()


def moved_denominator(reach: Tensor, scores: Tensor) -> Tensor:
    """Return the relative sigma that the scores give the denominator, if all err one way."""
    return (reach * scores).sum(-1, keepdim=True)


def _overflowing_rows(roundings: Roundings, block: Rows) -> Tensor:
    """Mark the rows whose 16-bit scores leave their format, so that any result may follow."""
    largest = block.raw.abs().amax(-1, keepdim=True)
    unscaled = largest / min(1, abs(roundings.case.softmax_scale) or 1)
    return torch.maximum(unscaled, block.top.abs()) >= roundings.scores.largest
