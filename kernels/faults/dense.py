"""Sound attention over the whole matrix of scores, with passes that a fault can replace."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels import tiled

Window = tuple[int | None, int | None]
Results = tuple[Tensor, Tensor]  # out and LSE
Gradients = tuple[Tensor, Tensor, Tensor]  # dQ, dK and dV

TILE = 64
SMALL_DIMS = (8, 16, 32, 64, 128)  # the first two leave a case room for a very long axis
EVERY_EIGHTH_DIM = range(8, 257, 8)


@dataclass(frozen=True)
class Call:
    """What both passes read. `visible` and `keep` broadcast to `(B, Hq, Sq, Sk)`."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    visible: Tensor
    keep: Tensor | float = 1.0  # dropout's mask over 1 - p

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    def per_query_head(self, keyed: Tensor) -> Tensor:
        return keyed.float().repeat_interleave(self.q.shape[1] // keyed.shape[1], 1)

    def per_kv_head(self, gradient: Tensor) -> Tensor:
        return torch.unflatten(gradient, 1, (self.k.shape[1], -1)).sum(2)

    def products(self) -> Tensor:
        return self.q.float() @ self.per_query_head(self.k).mT

    def scores(self) -> Tensor:
        return (self.products() * self.scale).masked_fill(~self.visible, -torch.inf)

    def rounded(self, weights: Tensor) -> Tensor:
        return weights.to(self.q.dtype).float()


@dataclass(frozen=True)
class Saved:
    """What the backward pass has besides the call."""

    out: Tensor
    lse: Tensor
    dout: Tensor


Forward = Callable[[Call], Results]
Backward = Callable[[Call, Saved], Gradients]

# For the faults that need a feature which `Call` lacks.
attend_tiled: Callable[..., Results] = tiled.attention


def positions(q: Tensor, k: Tensor, lengths_k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the queries' positions among the keys, aligned bottom-right, and the keys' indices."""
    ends = k.shape[2] if lengths_k is None else lengths_k.view(-1, 1, 1, 1)
    rows = torch.arange(q.shape[2], device=q.device)[:, None]
    return rows + ends - q.shape[2], torch.arange(k.shape[2], device=q.device)


def band(
    q: Tensor,
    k: Tensor,
    causal: bool,
    window: Window = (None, None),
    lengths_k: Tensor | None = None,
) -> Tensor:
    """Return which keys each query sees, as `(Sq, Sk)`, or as `(B, 1, Sq, Sk)` with lengths."""
    position, j = positions(q, k, lengths_k)
    left, right = window[0], 0 if causal else window[1]
    visible = j <= position[..., -1:, :].expand_as(position)
    if right is not None:
        visible &= j <= position + right
    if left is not None:
        visible &= j >= position - left
    return visible


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def row_maximum(scores: Tensor) -> Tensor:
    """Return each row's largest score, or 0 for a row that sees no key."""
    top = scores.amax(3, keepdim=True)
    return top.masked_fill(top == -torch.inf, 0)


def from_scores(call: Call, scores: Tensor, top: Tensor | None = None) -> Results:
    """Run the forward pass from the softmax on. Subtract `top`, by default each row's maximum."""
    top = row_maximum(scores) if top is None else top
    weights = (scores - top).exp()
    total = weights.sum(3, keepdim=True)
    sums = (call.rounded(weights) * call.keep) @ call.per_query_head(call.v)
    out = sums / total.masked_fill(total == 0, 1)
    return out.to(call.q.dtype), (top + total.log())[..., 0]


def forward(call: Call) -> Results:
    return from_scores(call, call.scores())


def backward(call: Call, saved: Saved) -> Gradients:
    """Return dQ, dK and dV in float32."""
    dout = saved.dout.float()
    weights = (call.scores() - saved.lse.nan_to_num(neginf=0)[..., None]).exp()
    dweights = (dout @ call.per_query_head(call.v).mT) * call.keep
    delta = (dout * saved.out.float()).sum(3, keepdim=True)
    dproducts = call.rounded(weights * (dweights - delta)) * call.scale
    return (
        dproducts @ call.per_query_head(call.k),
        call.per_kv_head(dproducts.mT @ call.q.float()),
        call.per_kv_head((call.rounded(weights) * call.keep).mT @ dout),
    )


def attend(call: Call, *, forward: Forward = forward, backward: Backward = backward) -> Results:
    """Join two passes into a function that is differentiable in q, k and v."""
    results: Results = _Passes.apply(  # type: ignore[no-untyped-call]
        call.q, call.k, call.v, call, forward, backward
    )
    return results


def with_dq_from(altered: Callable[[Call], Call]) -> Backward:
    """Return a backward pass in two kernels, of which the one for dQ sees an altered call."""
    return lambda call, saved: (backward(altered(call), saved)[0], *backward(call, saved)[1:])


def with_dk_and_dv_from(altered: Callable[[Call], Call]) -> Backward:
    return lambda call, saved: (backward(call, saved)[0], *backward(altered(call), saved)[1:])


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: Call, forward: Forward, backward: Backward
    ) -> Results:
        out, lse = forward(call)
        ctx.save_for_backward(out, lse)
        ctx.call, ctx.second_pass = call, backward
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, _dlse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse = ctx.saved_tensors
        return *ctx.second_pass(ctx.call, Saved(out, lse, dout)), None, None, None
