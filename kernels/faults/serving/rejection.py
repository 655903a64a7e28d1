"""Kernels that are right on true metadata, and silently wrong on some that is not."""

import torch
from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.serving import rejection as twin
from attncheck.kernels.sound.serving.append import paged_attention

CLASS = "inconsistent metadata"


@planted(CLASS, **twin.REJECTS)
def trusts_max_seqlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
    max_seqlen_k: int,
) -> Results:
    """It reads no key past max_seqlen_k, and does not say so."""
    twin.check_types(block_table, seqlens_k)
    twin.check_reach(seqlens_k, block_table.shape[1] * k.shape[1], "block_table")
    return paged_attention(q, k, v, scale, causal, block_table, seqlens_k.clamp_max(max_seqlen_k))


@planted(CLASS, **twin.REJECTS)
def trusts_the_table(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """It stops at the end of the block table, though the sequence goes on."""
    twin.check_types(block_table, seqlens_k)
    return paged_attention(q, k, v, scale, causal, block_table, seqlens_k)


@planted(CLASS, **twin.REJECTS)
def reads_int64_as_int32(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """It takes its lengths for int32, whatever their dtype is."""
    twin.check_reach(seqlens_k, block_table.shape[1] * k.shape[1], "block_table")
    lengths = seqlens_k.clone(memory_format=torch.contiguous_format).view(torch.int32)[: len(q)]
    return paged_attention(q, k, v, scale, causal, block_table, lengths)
