"""The budget's terms for a score, from q.k to the argument of exp. Each is a variance."""

import torch
from torch import Tensor

from attncheck.reference.attention.grouped import over_keys
from attncheck.reference.attention.values import Rows
from attncheck.reference.budget.duplicates import DuplicateRows, likeness
from attncheck.reference.budget.products import dot_variance
from attncheck.reference.budget.roundings import FAST_EXP, FP32, Roundings


def score_errors(
    roundings: Roundings, block: Rows, duplicates: DuplicateRows, of_operands: Tensor | float = 0.0
) -> tuple[Tensor, list[Tensor]]:
    """Return the sigma of each score as it enters exp, and of each score function's slope.

    `of_operands` is the variance that q.k has from errors in Q and K themselves.
    """
    scale, total, slopes = roundings.case.softmax_scale, block.raw, []
    variance = scale**2 * dot_variance(roundings, block.q, block.k, block.raw / (scale or 1))
    if isinstance(of_operands, Tensor):
        variance += scale**2 * of_operands
    if roundings.prescaled:
        variance += prescaled_operands(roundings, block)
        variance += prescaled_underflow(roundings, block, duplicates.longest_key)
        variance += like_significands(roundings, block, duplicates)
    variance += scaled_product(roundings, block.raw)
    for function, before, total in block.steps:
        variance, slope = function.errors(roundings, before, total, variance)
        slopes.append(slope)
    for feature, term in block.added:
        total = total + term
        variance += addition(roundings, term, total) + feature.errors(roundings, term)
    if block.modified:
        variance, slope = block.modified.errors(roundings, variance)
        total = block.modified.after.nan_to_num(neginf=0)
        slopes.append(slope)
    gap = (total - block.top).abs()
    variance += subtracted_maximum(block.top, gap)
    if roundings.scores.is_narrow:
        variance += narrow_exp(roundings, gap)
    if roundings.arithmetic.fast_exp and roundings.case.dtype != "fp32":
        variance += polynomial_exp()
    return variance.sqrt() * block.visible, slopes


def prescaled_operands(roundings: Roundings, block: Rows) -> Tensor:
    """Return the term for rounding a scaled operand. It may be either, so both count."""
    squares = over_keys(block.q.square(), block.k.square().mT)
    return 2 * (roundings.result.unit * roundings.case.softmax_scale) ** 2 * squares


def prescaled_underflow(roundings: Roundings, block: Rows, longest_key: Tensor) -> Tensor:
    """Return the term for a scaled operand's subnormal elements, times the other operand."""
    return roundings.result.tiny**2 * (block.q.square().sum(-1, keepdim=True) + longest_key)


def like_significands(roundings: Roundings, block: Rows, duplicates: DuplicateRows) -> Tensor:
    """Return the term for scaled elements that all round one way, which scales the whole score."""
    alike: Tensor | float = 1.0
    if roundings.arithmetic.rounding != "truncate":
        alike = torch.maximum(likeness(block.q), duplicates.key_likeness[..., block.keys])
    return alike * (roundings.result.unit * block.raw).square()


def scaled_product(roundings: Roundings, raw: Tensor) -> Tensor:
    """Return the term for rounding the product, and then the product scaled."""
    return 2 * (roundings.scores.unit * raw).square()


def addition(roundings: Roundings, term: Tensor, total: Tensor) -> Tensor:
    """Return the term for adding something to a score, which rounds both that and the sum."""
    return roundings.scores.unit**2 * (term.square() + total.square())


def subtracted_maximum(top: Tensor, gap: Tensor) -> Tensor:
    """Return the term for exp in fp32. The maximum may go before or after a change to base 2."""
    return (2 * FP32 * (1 + top.abs() + gap)).square()


def narrow_exp(roundings: Roundings, gap: Tensor) -> Tensor:
    """Return the term for rounding the argument and the result of exp to 16 bits."""
    return (roundings.scores.unit * (1 + gap)).square()


def polynomial_exp() -> float:
    """Return the term for an exp that is a cubic polynomial."""
    return FAST_EXP**2
