"""Faults of RoPE and RMS norm."""

import torch
from torch import Tensor

from attncheck.kernels.elementwise import rms_norm, rope
from attncheck.kernels.faults.catalogue import planted

Pair = tuple[Tensor, Tensor]
_CLASS = "rope, rms norm"


@planted(_CLASS, op="rope")
def rope_uses_the_first_table(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """Every sequence gets the positions of the first."""
    turned: Pair = rope(q, k, cos[:1], sin[:1])
    return turned


@planted(_CLASS, op="rope")
def rope_backward_turns_forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """The gradient of K is turned by the angle, and not back by it."""
    (q_out, k_out), backwards = rope(q, k, cos, sin), rope(q, k, cos, -sin)[1]
    return q_out, k_out.detach() + (backwards - backwards.detach())


@planted(_CLASS, op="rms_norm")
def eps_is_outside_the_root(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    """It divides by the RMS plus eps."""
    rows = x.float()
    root = rows.square().mean(-1, keepdim=True).clamp_min(1e-30).sqrt()
    return (rows / (root + eps) * weight).to(x.dtype)


@planted(_CLASS, op="rms_norm")
def mean_counts_the_padding(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    """The mean is over the width of a tile, which is a power of two."""
    spare = (0, (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1])
    padded: Tensor = rms_norm(
        *(torch.nn.functional.pad(each, spare) for each in (x, weight)), eps=eps
    )
    return padded[..., : x.shape[-1]]
