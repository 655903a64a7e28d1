"""A kernel whose bits depend on nothing but a row and its keys."""

import functools
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.serving import dense

SMALL: dict[str, Any] = {
    "head_dims": (8, 16, 64),
    "gradients": [],
    "accepts": {"seq_q": range(80), "seq_k": range(200), "batch": range(1, 300)},
}


def one_by_one(terms: Tensor) -> Tensor:
    """Add along the last axis, from its start."""
    return functools.reduce(torch.add, terms.unbind(-1))


def in_order(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Tensor) -> Results:
    """Add every sum one term at a time. A hidden key adds exactly 0."""
    keys, values = dense.each_head(q, k), dense.each_head(q, v)
    scores = one_by_one(q.float()[:, :, :, None] * keys[:, :, None]) * scale
    scores = scores.masked_fill(~visible, -torch.inf)
    top = scores.amax(3, keepdim=True)
    weights = (scores - top.nan_to_num(neginf=0)).exp()
    values = values.where(visible.any(2)[..., None], 0)
    total, sums = (
        one_by_one(weights)[..., None],
        one_by_one(weights[:, :, :, None] * values.mT[:, :, None]),
    )
    return (sums / total.clamp_min(1)).to(q.dtype), (top + total.log())[..., 0]


@sound(**SMALL, batch_invariant="tokens")
def fixed_order(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, seqlens_k: Tensor
) -> Results:
    """It has one order of additions for all shapes."""
    return in_order(q, k, v, scale, dense.within(q, k.shape[2], seqlens_k, causal))
