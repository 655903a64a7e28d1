"""The gated delta rule, token by token. This is what it means."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_SEGMENT = 128  # tokens, between the states that are kept for the backward pass


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return out and the final state. Operands are (..., tokens, dim), and q has the scale."""
    outs = []
    for segment in zip(*(x.split(_SEGMENT, -2) for x in (q, k, v, g, beta)), strict=True):
        out, state = checkpoint(_steps, state, *segment, use_reentrant=False)
        outs.append(out)
    return torch.cat(outs, -2), state


def _steps(state: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
    outs = []
    for q, k, v, g, beta in zip(*(each.split(1, -2) for each in operands), strict=True):
        state = g.mT.exp() * state
        state = state + k.mT * (beta * (v - k @ state))
        outs.append(q @ state)
    return torch.cat(outs, -2), state
