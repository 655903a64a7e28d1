"""The gated delta rule by chunks, with every rounding that its kernels are known to make.

`docs/delta-rule.md` gives the formulas. A value whose uses should cancel in the backward pass gets
a rounding for each use, since a kernel computes their gradients from different rounded terms.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.reference.operators.rounder import Rounder


def chunked(
    operands: tuple[Tensor, ...], state: Tensor, chunk: int, rounded: Rounder
) -> tuple[Tensor, Tensor]:
    """Return what `recurrence` does for q, k, v, g and beta."""
    tokens, r = operands[0].shape[-2], rounded.operand
    chunk = min(chunk, 1 << (tokens - 1).bit_length())
    q, k, v, g, beta = (
        pad(each, (0, 0, 0, -tokens % chunk)).unflatten(-2, (-1, chunk)) for each in operands
    )
    # A recurrent kernel rounds each token's decay, and those errors compound. A GPU's exp also
    # errs more often one way than the other.
    decays = g.detach().clamp_min(-50).exp()
    errors = rounded.fp32(decays) / decays * rounded.fp32(torch.ones_like(decays))
    logs = rounded.fp32((g + errors.log()).cumsum(-2))

    def decayed(x: Tensor, log: Tensor) -> Tensor:
        return r(x * rounded.gradient(log.exp().expand_as(x)))

    weighted = k * rounded.gradient(beta.expand_as(k))
    scores, overlaps = _products(torch.stack([q, weighted], 1), k, logs, rounded).unbind(1)
    inverse = _inverse(rounded.fp32_operand(overlaps.tril(-1)), rounded)
    u = r(inverse @ r(v * rounded.gradient(beta.expand_as(v))))
    w = r(inverse @ decayed(weighted, logs))
    last = logs[..., -1:, :]
    to_the_end = rounded.gradient(last.expand_as(logs)) - rounded.gradient(logs)

    entering, corrected = [], []
    parts = u, w, decayed(k, to_the_end).mT, last.mT.exp(), k.detach().mT, to_the_end.detach().exp()
    for u_now, w_now, written, decay, keys, shares in zip(
        *(x.unbind(-3) for x in parts), strict=True
    ):
        entering.append(r(state))
        corrected.append(new := r(u_now - w_now @ entering[-1]))
        added = rounded.gradient(written @ new)  # the state's gradient is an operand there
        state = rounded.gradient(decay.expand_as(state)) * state + added
        if shares.shape[-1] == 1:  # a head's decay may go on the new values, and not on the keys
            state = state + keys @ (r(new * shares) - new * shares)
        state = rounded.to(rounded.arithmetic.accumulator, state)
    out = decayed(q, logs) @ torch.stack(entering, -3) + r(scores) @ torch.stack(corrected, -3)
    return out.flatten(-3, -2)[..., :tokens, :], state


def _products(a: Tensor, b: Tensor, logs: Tensor, rounded: Rounder) -> Tensor:
    """Return the sums of a_i * b_j * exp(logs_i - logs_j) for j <= i. `a` has one more axis."""
    b, logs, r = b.unsqueeze(1), logs.unsqueeze(1), rounded.operand
    rows, columns = rounded.gradient(logs), rounded.gradient(logs)
    if logs.shape[-1] == 1:
        return (r(a) @ r(b).mT) * (rows - columns.mT).tril().exp().tril()
    # Each pair lies on both sides of one cut between blocks. From there, no factor is over 1.
    total = torch.diag_embed(r(a * b * (rows - columns).exp()).sum(-1))
    place = torch.arange(chunk := a.shape[-2], device=a.device)
    for size in (1 << level for level in range(chunk.bit_length() - 1)):
        is_later = (place // size % 2 == 1)[:, None]
        cuts = place // (2 * size) * (2 * size) + size - 1
        at_the_cut = logs.detach()[..., cuts, :]
        later = r(a * ((rows - at_the_cut) * is_later).exp())
        earlier = r(b * ((at_the_cut - columns) * ~is_later).exp())
        total = total + (later @ earlier.mT) * (is_later & ~is_later.T & (cuts[:, None] == cuts))
    return total


class _Inverse(torch.autograd.Function):
    """The inverse of I + M for a strictly lower M. Its backward pass uses the rounded value."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor, rounded: Rounder) -> Tensor:
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        exact = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
        ctx.rounded = rounded
        ctx.save_for_backward(inverse := rounded.operand(exact))
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (inverse,), r = ctx.saved_tensors, ctx.rounded.operand
        return -r(inverse.mT @ r(r(gradient.tril(-1)) @ inverse.mT)).tril(-1), None


_inverse: Callable[[Tensor, Rounder], Tensor] = _Inverse.apply
