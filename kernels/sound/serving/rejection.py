"""A paged kernel that checks its metadata before it trusts it."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.serving.append import paged_attention

REJECTS: dict[str, Any] = {"rejects_bad_metadata": True, "gradients": []}


def check_types(block_table: Tensor, lengths: Tensor) -> None:
    if any(
        x.dtype != torch.int32 or x.stride(-1) != 1
        for x in (block_table, lengths)
        if x.shape[-1] > 1
    ):
        raise TypeError("block_table and seqlens_k must be int32, with contiguous rows")
    if block_table.dim() != 2:
        raise ValueError("block_table must have a row for each sequence")


def check_reach(lengths: Tensor, most: int, what: str) -> None:
    if lengths.max() > most:
        raise ValueError(f"a sequence is longer than {what} allows")


@sound(**REJECTS)
def validating(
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
    """It refuses a sequence that is longer than its bound or its table."""
    check_types(block_table, seqlens_k)
    check_reach(seqlens_k, max_seqlen_k, "max_seqlen_k")
    check_reach(seqlens_k, block_table.shape[1] * k.shape[1], "block_table")
    return paged_attention(q, k, v, scale, causal, block_table, seqlens_k)
