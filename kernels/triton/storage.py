"""The contract's varlen and paging keywords, reduced to a start and a length for each sequence."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    count: int
    longest: int  # or a bound on it
    starts: Tensor | None = None  # in tokens, or with paging in entries of `pages`
    lengths: Tensor | None = None
    pages: Tensor | None = None


def stored(
    side: str,
    tensor: Tensor,
    cumulative: Tensor | None,
    starts: Tensor | None,
    lengths: Tensor | None,
    longest: int | None,
) -> Sequences:
    """Dense, padded, packed or strided. Without `longest`, the last two wait for the device."""
    if cumulative is not None:
        starts, lengths = cumulative[:-1], cumulative.diff()
    axes = 4 if starts is None else 3
    if tensor.dim() != axes:
        form = "(batch, heads, tokens, dim)" if starts is None else "(tokens, heads, dim)"
        raise ValueError(f"{side} must be {form}, got {tuple(tensor.shape)}")
    if starts is None:
        if lengths is not None and lengths.shape != tensor.shape[:1]:
            raise ValueError(f"seqlens_{side} must have one length for each sequence")
        return Sequences(len(tensor), tensor.shape[2], lengths=lengths)
    if lengths is None or lengths.shape != starts.shape:
        raise ValueError(f"seq_starts_{side} needs seqlens_{side} of the same shape")
    return Sequences(
        len(starts), int(lengths.max()) if longest is None else longest, starts, lengths
    )


def block_table(table: Tensor, lengths: Tensor | None, page_size: int) -> Sequences:
    if table.dim() != 2 or lengths is None or lengths.shape != table.shape[:1]:
        raise ValueError("block_table must be (batch, pages), with seqlens_k of shape (batch,)")
    count, width = table.shape
    starts = torch.arange(
        0, count * max(width, 1), max(width, 1), dtype=torch.int32, device=table.device
    )
    return Sequences(count, width * page_size, starts, lengths, table)


def csr(
    indptr: Tensor,
    indices: Tensor | None,
    last_page_len: Tensor | None,
    page_size: int,
    longest: int | None,
) -> Sequences:
    if indices is None or last_page_len is None or len(last_page_len) != len(indptr) - 1:
        raise ValueError("kv_indptr needs kv_indices, and kv_last_page_len of shape (batch,)")
    lengths = ((indptr.diff() - 1) * page_size + last_page_len).clamp_min(0)
    bound = len(indices) * page_size if longest is None else longest
    return Sequences(len(lengths), bound, indptr[:-1], lengths, indices)
