"""One rank's part of the keys, and the merge of such parts."""

import math

import torch
from torch import Tensor

from attncheck.kernels.merging import merge_kernel
from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.serving import dense


def places(k: Tensor, ranks: int, rank: int, run: int) -> Tensor:
    """Return where this rank's keys stand in their sequence."""
    rounds = torch.arange(-(-k.shape[2] // run), device=k.device)[:, None] * ranks + rank
    return (rounds * run + torch.arange(run, device=k.device)).flatten()[: k.shape[2]]


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, j: Tensor, whole: Tensor
) -> Results:
    diagonal = dense.positions(q, k.shape[2], whole)[0]
    return dense.attend(dense.scores_of(q, k, scale), (j <= diagonal) | (not causal), v, q.dtype)


@sound()
def one_rank(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cp_world_size: int,
    cp_rank: int,
    cp_interleave: int,
    cp_seqlens_k: Tensor,
) -> Results:
    """It has every W-th key, every W-th run of keys, or one slice."""
    j = places(k, cp_world_size, cp_rank, cp_interleave)
    return attend(q, k, v, scale, causal, j, cp_seqlens_k)


def shares_of(lses: Tensor) -> tuple[Tensor, Tensor]:
    """Return each part's share, and the whole LSE. An empty part's is infinite, of either sign."""
    lses = lses.where(lses.isfinite(), -math.inf)
    return lses.softmax(0).nan_to_num(0)[..., None], lses.logsumexp(0)


@sound(merge_kernel, empty_part=(math.nan, math.inf))
def merged_parts(outs: Tensor, lses: Tensor) -> Results:
    """It merges parts of which the empty ones hold NaN, and have an LSE of +inf."""
    shares, lse = shares_of(lses)
    return (shares * outs.float()).where(shares > 0, 0).sum(0).to(outs.dtype), lse
