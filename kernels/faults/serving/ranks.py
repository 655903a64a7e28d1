"""Faults in one rank's part of the keys, and in the merge of parts."""

import math

from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.merging import merge_kernel
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.serving import ranks as twin

CLASS = "ranks and merges"


@planted(CLASS)
def rank_is_left_out_of_the_position(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cp_world_size: int,
    cp_rank: int,
    cp_seqlens_k: Tensor,
) -> Results:
    """Every rank masks its keys as if it were the first."""
    return twin.attend(q, k, v, scale, causal, twin.places(k, cp_world_size, 0, 1), cp_seqlens_k)


@planted(CLASS)
def empty_rank_has_an_lse_of_0(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cp_world_size: int,
    cp_rank: int,
    cp_seqlens_k: Tensor,
) -> Results:
    """A row that sees none of this rank's keys gets an LSE of 0, and so a share in the merge."""
    j = twin.places(k, cp_world_size, cp_rank, 1)
    out, lse = twin.attend(q, k, v, scale, causal, j, cp_seqlens_k)
    return out, lse.nan_to_num(neginf=0)


@planted(CLASS, maker=merge_kernel, empty_part=(math.nan, -math.inf))
def merge_multiplies_nan_by_0(outs: Tensor, lses: Tensor) -> Results:
    """An empty part's output is multiplied by its share of 0, though it may hold NaN."""
    shares, lse = twin.shares_of(lses)
    return (shares * outs.float()).sum(0).to(outs.dtype), lse


@planted(CLASS, maker=merge_kernel)
def merge_of_empty_parts_is_nan(outs: Tensor, lses: Tensor) -> Results:
    """Where all the parts are empty, their shares are 0 over 0."""
    return (lses.softmax(0)[..., None] * outs.float()).sum(0).to(outs.dtype), lses.logsumexp(0)
