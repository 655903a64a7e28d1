"""Faults in dropout's mask and in sink logits."""

import math

import torch
from torch import Tensor

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import TILE, Call, Gradients, Results, Saved, attend, band

CLASS = "sink logits, dropout"


def _keep(q: Tensor, k: Tensor, dropout_p: float, seed: int) -> Tensor:
    """Return a sound dropout mask, divided by 1 - p."""
    if not dropout_p:
        return torch.ones(1, 1, 1, 1, device=q.device).expand(*q.shape[:3], k.shape[2])
    draws = torch.rand(*q.shape[:3], k.shape[2], generator=torch.Generator().manual_seed(seed))
    return (draws.to(q.device) >= dropout_p) / (1 - dropout_p)


@planted(CLASS)
def dropout_same_for_each_head(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout_p: float, seed: int
) -> Results:
    """Dropout's counter takes the KV head, so the query heads of a group share one mask."""
    group = q.shape[1] // k.shape[1]
    keep = _keep(q, k, dropout_p, seed)[:, ::group].repeat_interleave(group, 1)
    return attend(Call(q, k, v, scale, band(q, k, causal), keep))


@planted(CLASS)
def dropout_same_for_each_batch(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout_p: float, seed: int
) -> Results:
    """Dropout's counter leaves out the batch, so all sequences share one mask."""
    return attend(Call(q, k, v, scale, band(q, k, causal), _keep(q[:1], k, dropout_p, seed)))


@planted(CLASS)
def dropout_same_for_each_tile(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout_p: float, seed: int
) -> Results:
    """Dropout's counter does not advance with the tile of keys, so the mask repeats every 64."""
    keep = _keep(q, k, dropout_p, seed)[..., torch.arange(k.shape[2], device=q.device) % TILE]
    return attend(Call(q, k, v, scale, band(q, k, causal), keep))


@planted(CLASS)
def dropout_ignores_seed(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout_p: float, seed: int
) -> Results:
    """The seed never reaches the generator, so every step drops the same weights."""
    return attend(Call(q, k, v, scale, band(q, k, causal), _keep(q, k, dropout_p, 0)))


@planted(CLASS)
def dropout_differs_in_backward(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout_p: float, seed: int
) -> Results:
    """Backward steps dropout's counter by Sq for each row where forward steps it by Sk."""

    def backward(call: Call, saved: Saved) -> Gradients:
        rows, keys = (torch.arange(each.shape[2], device=q.device) for each in (q, k))
        counters = (rows[:, None] * len(rows) + keys) % (len(rows) * len(keys))
        return dense.backward(call.replace(keep=keep.flatten(2)[..., counters]), saved)

    keep = _keep(q, k, dropout_p, seed)
    return attend(Call(q, k, v, scale, band(q, k, causal), keep), backward=backward)


@planted(CLASS, "AOTriton on gfx1100")
def dropout_spoils_dq(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout_p: float, seed: int
) -> Results:
    """The pass for dQ applies dropout's mask to dP, but does not divide it by 1 - p."""
    keep = _keep(q, k, dropout_p, seed)
    backward = dense.with_dq_from(lambda call: call.replace(keep=keep.sign()))
    return attend(Call(q, k, v, scale, band(q, k, causal), keep), backward=backward)


@planted(CLASS)
def sink_counted_in_each_split(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    sink_logits: Tensor | None,
    num_splits: int,
) -> Results:
    """Each split of the keys adds the sink logit to its own denominator."""
    if sink_logits is not None:
        sink_logits = sink_logits + math.log(min(num_splits, -(-k.shape[2] // TILE)))
    return dense.attend_tiled(
        q, k, v, scale=scale, causal=causal, sink_logits=sink_logits, num_splits=num_splits
    )
