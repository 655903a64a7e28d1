"""The terms of the budget that follow the sums over keys or queries. Both paths share them."""

import math
from collections.abc import Mapping

from torch import Tensor

from attncheck.reference.attention.grouped import fold_heads
from attncheck.reference.budget.products import running_sum
from attncheck.reference.budget.roundings import FP32, SCORE_REACH, Roundings


def softmax_step(roundings: Roundings) -> float:
    """Return the relative error of one elementwise step on a row's totals."""
    return 2 * FP32 + (roundings.scores.unit if roundings.scores.is_narrow else 0)


def row_scale(roundings: Roundings, keys_seen: Tensor, sink_weight: Tensor, top: Tensor) -> Tensor:
    """Return the relative error of the softmax's denominator, if it adds up unrounded weights."""
    summing = running_sum(roundings, keys_seen, roundings.arithmetic.accumulator)
    if roundings.arithmetic.merged_splits:
        summing = summing + merged_splits(top)
    return summing + softmax_step(roundings) * (1 + sink_weight * (1 + top.abs()))


def merged_splits(top: Tensor) -> Tensor:
    """Return the relative error of exp(a part's LSE - the whole's), when both are float32."""
    return 2 * FP32 * top.abs()


def lse_sigma(roundings: Roundings, lse: Tensor, of_the_sum: Tensor) -> Tensor:
    """Return the sigma of LSE, from the denominator's relative sigma and its own rounding."""
    return of_the_sum + softmax_step(roundings) * lse.nan_to_num(neginf=0).abs()


def delta_variance(
    roundings: Roundings, dout: Tensor, out: Tensor, delta: Tensor, variance: Tensor, scale: Tensor
) -> Tensor:
    """Return the variance of rowsum(dout * out), from out's `variance` and its row's `scale`."""
    from_out = (dout * variance).mul_(dout).sum(-1, keepdim=True) + delta_additions(dout, out)
    return from_out + ((scale + roundings.result.unit) * delta).square()


def delta_additions(dout: Tensor, out: Tensor) -> Tensor:
    """Return the variance of adding up delta in fp32."""
    return (FP32 * (2 + out.shape[-1] / 16) * (dout * out).abs_().sum(-1, keepdim=True)).square()


def sink_sums(
    sink_weight: Tensor,
    top: Tensor,
    delta: Tensor,
    sigmas: tuple[Tensor, Tensor],
    copies: Tensor,
    agreement: Tensor,
) -> dict[str, Tensor]:
    """Return what some rows add to the sums for dSink. The `sigmas` are LSE's and delta's."""
    weight = sink_weight * (SCORE_REACH * sigmas[0]).clamp_max(50).exp()
    term, from_delta = weight * delta, weight * sigmas[1]
    drift = term * recomputed_sink(sigmas[0], top)
    noise = copies * (from_delta.square() + drift.square())
    parts = {"noise": noise, "drift": drift, "delta": from_delta * agreement, "mass": term.abs()}
    return {f"dsink_{name}": part.sum((0, 2, 3)) for name, part in parts.items()}


def recomputed_sink(lse_sigma: Tensor, top: Tensor) -> Tensor:
    """Return the relative sigma of the sink's weight, as exp(logit - LSE)."""
    return lse_sigma + 2 * FP32 * (1 + top.abs())


def summed_variance(
    roundings: Roundings, name: str, value: Tensor, sums: Mapping[str, Tensor]
) -> Tensor:
    """Return the variance of dbias or dsink, from its `_noise`, `_drift`, `_delta` and `_mass`."""
    case = roundings.case
    terms_in_all = case.scores // (1 if name == "dbias" else case.max_k)
    variance = sums[f"{name}_noise"] + sums[f"{name}_drift"].square()
    variance += sums[f"{name}_delta"].square()
    variance += broadcast_additions(sums[f"{name}_mass"], terms_in_all / value.numel())
    stored = case.format_of("bias" if name == "dbias" else "sink_logits")
    if name == "dbias" and roundings.arithmetic.rounded_bias:
        variance += rounded_dbias(roundings, value)
    return variance + stored_sum(roundings, stored, value)


def rounded_dbias(roundings: Roundings, value: Tensor) -> Tensor:
    """Return the variance of dBias as the gradient of a bias that was scaled and rounded."""
    return (roundings.result.unit * value).square() + roundings.result.tiny**2


def broadcast_additions(mass: Tensor, count: float) -> Tensor:
    """Return the variance of adding `count` terms in fp32, along the axes of a broadcast."""
    return (FP32 * (2 + math.sqrt(count)) * mass).square()


def stored_sum(roundings: Roundings, number_format: str, value: Tensor) -> Tensor:
    """Return the variance of storing dBias or dSink in that format."""
    stored = roundings.to(number_format)
    return (max(stored.unit, roundings.scores.unit) * value).square() + stored.tiny**2


def add_last_roundings(
    roundings: Roundings, variances: dict[str, Tensor], per_head: Mapping[str, Tensor]
) -> None:
    """Add to the variances of dq, dk and dv what may happen after they are first rounded."""
    for name in ("dk", "dv") if roundings.case.gqa else ():
        variances[name] += rounded_head_shares(roundings, per_head[name])
    for name in ("dq", "dk"):
        variances[name] += scaled_underflow(roundings)


def rounded_head_shares(roundings: Roundings, per_head: Tensor) -> Tensor:
    """Return the variance of rounding each query head's share before its group is summed."""
    result, group = roundings.result, roundings.case.group
    shares = fold_heads((result.unit * per_head).square_().add_(result.tiny**2), group)
    return shares.add_(fold_heads(result.underflow(per_head), group).square())


def scaled_underflow(roundings: Roundings) -> float:
    """Return the variance of a subnormal dQ or dK that is scaled after it is rounded."""
    return (roundings.result.tiny * roundings.case.softmax_scale / roundings.case.keep_p) ** 2


def shared_gradient(roundings: Roundings, dk: Tensor) -> Tensor:
    """Return the variance of rounding dK again when dV is added to it, where K holds V."""
    return (roundings.result.unit * dk).square()
