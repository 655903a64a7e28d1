"""The fused path's expectation, with a check of the gradients' sums."""

import torch
from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.grouped import fold_heads
from attncheck.reference.attention.values import Attention
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.errors import Disagreement
from attncheck.reference.expected import Expectation, assembled
from attncheck.reference.fused.budget import Budget
from attncheck.reference.fused.launch import Launcher
from attncheck.reference.fused.values import Values
from attncheck.reference.problem import Problem


@torch.no_grad()
def expect(problem: Problem, arithmetic: Arithmetic) -> Expectation:
    """Return what the plain `expect` would, with mostly smaller sigmas. It computes every row."""
    attention, roundings = Attention(problem), Roundings(arithmetic, problem.case)
    launcher = Launcher(attention)
    values = Values(attention, launcher)
    variances = Budget(attention, launcher, values, roundings).variances
    # An element without a finite sigma would go unchecked.
    if not sum(each.amax() for name, each in variances.items() if name != "lse") < torch.inf:
        raise Disagreement("in a budget that is not finite")
    if attention.dout is not None:
        results = values.results
        _balance("dk", attention.k, results["dq"] * attention.q, results, variances)
        _balance("dv", attention.v, results["out"] * attention.dout, results, variances)
    empty_rows = values.keys_seen == 0
    return assembled(roundings, values.results, variances, empty_rows)


def _balance(
    name: str,
    operand: Tensor,
    by_query: Tensor,
    values: dict[str, Tensor],
    variances: dict[str, Tensor],
) -> None:
    """Raise unless each column of dK * K sums to that of dQ * Q, or of dV * V to that of out * dO.

    That ties the results for keys, which no sample of rows can check, to those for queries.
    """
    by_key, group = values[name] * operand, by_query.shape[1] // operand.shape[1]
    gap = by_key.sum(2) - fold_heads(by_query.sum(2), group)
    size = by_key.abs_().sum(2) + fold_heads(by_query.abs_().sum(2), group)
    sigma = variances[name].sqrt().mul_(operand).abs_().sum(2)
    if not (gap.abs() <= 1e-12 * size + 1e-6 * sigma).all():
        raise Disagreement(f"in the sums of {name}")
