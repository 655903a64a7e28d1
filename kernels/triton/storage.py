"""The contract's varlen and paging keywords, reduced to a start and a length for each sequence."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.kernels.triton.variants import MAX_LENGTH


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
    """Return the sequences of dense, padded, packed or strided storage.

    Without `longest`, the last two wait for the device.
    """
    if cumulative is not None:
        starts, lengths = cumulative[:-1], cumulative.diff() if lengths is None else lengths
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
    return Sequences(len(starts), _longest(lengths, longest), starts, lengths)


def block_table(table: Tensor, lengths: Tensor | None, page_size: int) -> Sequences:
    if table.dim() != 2 or lengths is None or lengths.shape != table.shape[:1]:
        raise ValueError("block_table must be (batch, pages), with seqlens_k of shape (batch,)")
    count, width = table.shape
    step = max(width, 1)
    starts = torch.arange(0, count * step, step, dtype=torch.int32, device=table.device)
    return Sequences(count, width * page_size, starts, lengths, table)


def csr(
    indptr: Tensor | None,
    indices: Tensor | None,
    last_page_len: Tensor | None,
    lengths: Tensor | None,
    page_size: int,
) -> Sequences:
    if indptr is None or indices is None:
        raise ValueError("kv_indptr and kv_indices go together")
    ends = last_page_len if lengths is None else lengths
    if ends is None or ends.shape != (len(indptr) - 1,):
        raise ValueError("kv_indptr needs kv_last_page_len or seqlens_k, of shape (batch,)")
    if lengths is None:
        lengths = ((indptr.diff() - 1) * page_size + ends).clamp_min(0)
    bound = min(len(indices) * page_size, MAX_LENGTH - 1)
    return Sequences(len(lengths), bound, indptr[:-1], lengths, indices)


def exactly_bounded(paged: Sequences, longest: int | None) -> Sequences:
    """Tighten the loose bound that pages give. Without `longest`, this waits for the device."""
    assert paged.lengths is not None
    return dataclasses.replace(paged, longest=min(paged.longest, _longest(paged.lengths, longest)))


def _longest(lengths: Tensor, given: int | None) -> int:
    return max(lengths.tolist(), default=0) if given is None else int(given)
