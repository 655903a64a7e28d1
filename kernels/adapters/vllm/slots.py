"""Where tokens lie in packed and paged storage. Nothing here waits for the GPU."""

import torch
from torch import Tensor

import attncheck


def packed_rows(cu_seqlens_q: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return each row's sequence, and its index in that. A spare row has the index -1."""
    row = torch.arange(rows, device=cu_seqlens_q.device)
    ends = cu_seqlens_q[1:].long()
    sequence = torch.searchsorted(ends, row, right=True).clamp_max(len(ends) - 1)
    return sequence, (row - cu_seqlens_q[sequence]).where(row < ends[-1], -1)


def slots_of(block_table: Tensor, sequence: Tensor, position: Tensor, page_size: int) -> Tensor:
    """Return the slots of these keys in the pool. A negative position gives -1, which is none."""
    page = block_table[sequence, position.clamp_min(0) // page_size].long()
    return (page * page_size + position % page_size).where(position >= 0, -1)


def slot_mapping(
    new: Tensor, cache: Tensor, cu_seqlens_q: Tensor, seqlens_k: Tensor, block_table: Tensor
) -> Tensor:
    """Return the slot of each new token, as vLLM's cache writers take it."""
    sequence, index = packed_rows(cu_seqlens_q, len(new))
    position = (seqlens_k - cu_seqlens_q.diff())[sequence] + index
    return slots_of(block_table, sequence, position.where(index >= 0, -1), cache.shape[1])


def require_writable(k_new: Tensor, v_new: Tensor, k: Tensor, v: Tensor) -> None:
    """Decline what `reshape_and_cache_flash` has no strides for, in Triton and in CUDA.

    It takes one set for both pools, and only the token's for what it reads.
    """
    axes = zip(k.shape, k.stride(), v.stride(), strict=True)
    if any(size > 1 and of_k != of_v for size, of_k, of_v in axes):
        raise attncheck.Unsupported("the cache writer takes one set of strides for K and V")
    if not (k_new[0].is_contiguous() and v_new[0].is_contiguous()):
        raise attncheck.Unsupported("the cache writer takes a new token's heads side by side")
