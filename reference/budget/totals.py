"""The terms of the budget that follow the sums over keys or queries. Both paths share them."""

from collections.abc import Mapping

from torch import Tensor

from attncheck.reference.attention.values import fold_heads
from attncheck.reference.budget.roundings import FP32, SCORE_REACH, Roundings


def _step(roundings: Roundings) -> float:
    return 2 * FP32 + (roundings.scores.unit if roundings.scores.is_narrow else 0)


def row_scale(roundings: Roundings, keys_seen: Tensor, sink_weight: Tensor, top: Tensor) -> Tensor:
    """The relative error of the softmax's denominator, if it adds up unrounded weights."""
    summing = roundings.running_sum(keys_seen, roundings.arithmetic.accumulator)
    return summing + _step(roundings) * (1 + sink_weight * (1 + top.abs()))


def lse_sigma(roundings: Roundings, lse: Tensor, of_the_sum: Tensor) -> Tensor:
    return of_the_sum + _step(roundings) * lse.nan_to_num(neginf=0).abs()


def delta_variance(
    roundings: Roundings,
    *,
    dout: Tensor,
    out: Tensor,
    delta: Tensor,
    out_variance: Tensor,
    row_scale: Tensor,
) -> Tensor:
    """Of rowsum(dout * out), short of what each key's errors bring."""
    variance = (dout * out_variance).mul_(dout).sum(-1, keepdim=True)
    products = (dout * out).abs_().sum(-1, keepdim=True)
    variance += (FP32 * (2 + out.shape[-1] / 16) * products).square()
    return variance + ((row_scale + roundings.result.unit) * delta).square()


def sink_sums(
    *,
    sink_weight: Tensor,
    top: Tensor,
    lse_sigma: Tensor,
    delta: Tensor,
    delta_sigma: Tensor,
    copies: Tensor,
    agreement: Tensor,
) -> dict[str, Tensor]:
    """What some rows add to the sums that `summed_variance` takes for dSink."""
    weight = sink_weight * (SCORE_REACH * lse_sigma).clamp_max(50).exp()
    term, from_delta = weight * delta, weight * delta_sigma
    drift = term * (lse_sigma + 2 * FP32 * (1 + top.abs()))
    parts = {
        "noise": copies * (from_delta.square() + drift.square()),
        "drift": drift,
        "delta": from_delta * agreement,
        "mass": term.abs(),
    }
    return {f"dsink_{name}": part.sum((0, 2, 3)) for name, part in parts.items()}


def summed_variance(
    roundings: Roundings, name: str, value: Tensor, sums: Mapping[str, Tensor]
) -> Tensor:
    """Of dbias or dsink, from the sums called `name_noise`, `_drift`, `_delta` and `_mass`."""
    case = roundings.case
    terms_in_all = case.batch * case.heads_q * case.max_q * (case.max_k if name == "dbias" else 1)
    stored = roundings.to(case.format_of("bias") if name == "dbias" else "fp32")
    variance = sums[f"{name}_noise"] + sums[f"{name}_drift"].square()
    variance += sums[f"{name}_delta"].square()
    variance += (FP32 * (2 + (terms_in_all / value.numel()) ** 0.5) * sums[f"{name}_mass"]).square()
    unit = max(stored.unit, roundings.scores.unit)
    return variance + (unit * value).square() + stored.tiny**2


def add_last_roundings(
    roundings: Roundings, variances: dict[str, Tensor], per_head: Mapping[str, Tensor]
) -> None:
    """To the variances of dq, dk and dv."""
    case, result = roundings.case, roundings.result
    if case.gqa:  # each query head's share may be rounded before the group is summed
        for name in ("dk", "dv"):
            shares = (result.unit * per_head[name]).square_().add_(result.tiny**2)
            variances[name] += fold_heads(shares, case.group)
            variances[name] += fold_heads(result.underflow(per_head[name]), case.group).square()
    for name in ("dq", "dk"):  # they may be scaled after they are rounded
        variances[name] += (result.tiny * case.softmax_scale / (1 - case.dropout_p)) ** 2
