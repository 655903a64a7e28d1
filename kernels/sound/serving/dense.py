"""Attention over a whole matrix of scores, in steps that the serving kernels share."""

import torch
from torch import Tensor

from attncheck.kernels.sound.flash import Results


def each_head(q: Tensor, keyed: Tensor) -> Tensor:
    return keyed.float().repeat_interleave(q.shape[1] // keyed.shape[1], 1)


def scores_of(q: Tensor, k: Tensor, scale: float) -> Tensor:
    return q.float() @ each_head(q, k).mT * scale


def positions(q: Tensor, keys: int, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return each query's diagonal key, for each sequence if they have `lengths`, and the keys."""
    ends = keys if lengths is None else lengths.view(-1, 1, 1, 1)
    rows = torch.arange(q.shape[2], device=q.device)[:, None]
    return rows + ends - q.shape[2], torch.arange(keys, device=q.device)


def within(q: Tensor, keys: int, lengths: Tensor, causal: bool) -> Tensor:
    diagonal, j = positions(q, keys, lengths)
    return j <= (diagonal if causal else diagonal[:, :, -1:])


def softmax(scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return weights whose largest is 1, their sums, which are 1 in an empty row, and the LSE."""
    scores = scores.masked_fill(~visible, -torch.inf)
    top = scores.detach().amax(3, keepdim=True)
    weights = (scores - top.nan_to_num(neginf=0)).exp()
    total = weights.sum(3, keepdim=True)
    total = total.where(total > 0, 1)
    return weights, total, (top + total.detach().log())[..., 0]


def attend(scores: Tensor, visible: Tensor, v: Tensor, dtype: torch.dtype) -> Results:
    """Return out and LSE, with the weights rounded to the dtype on the way forward."""
    weights, total, lse = softmax(scores, visible)
    rounded = weights + (weights.to(dtype).float() - weights).detach()
    return (rounded @ each_head(scores, v) / total).to(dtype), lse


def gathered(pool: Tensor, block_table: Tensor, lengths: Tensor) -> Tensor:
    """Return a pool's tokens as (batch, heads, keys, dim), with zeros past each sequence's end."""
    raw = pool.view(torch.uint8) if pool.element_size() == 1 else pool
    tokens = raw[block_table.long()].flatten(1, 2)
    is_used = torch.arange(tokens.shape[1], device=pool.device) < lengths[:, None]
    return tokens.where(is_used[..., None, None], 0).transpose(1, 2).view(pool.dtype)
