"""Faults that are right until a server pads the call."""

import torch
from torch import Tensor

from attncheck.kernels.faults import dense, memory
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import Call, Results, attend_tiled, band

CLASS = "spare room in buffers"


def _to_the_end(cumulative: Tensor, buffer: Tensor) -> Tensor:
    return torch.cat([cumulative[:-1], cumulative.new_full((1,), len(buffer))])


@planted(CLASS, gradients=["k", "v"])
def spare_queries_reach_dk(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> Results:
    """The last sequence takes all the queries that are left, whose NaN then reaches dK and dV."""
    ends = _to_the_end(cu_seqlens_q, q)
    return attend_tiled(q, k, v, scale=scale, cu_seqlens_q=ends, cu_seqlens_k=cu_seqlens_k)


@planted(CLASS)
def one_sequence_fills_the_buffer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
) -> Results:
    """A short cut for a batch of one takes its number of keys from the shape of K."""
    ends = _to_the_end(cu_seqlens_k, k) if len(cu_seqlens_k) == 2 else cu_seqlens_k
    storage = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": ends}
    return attend_tiled(q, k, v, scale=scale, causal=causal, **storage)


@planted(CLASS, gradients=[])
def lengths_taken_from_max_seqlen(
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
    """Where all sequences are equally long, their length is taken to be `max_seqlen_k`."""
    if (seqlens_k == seqlens_k[0]).all():
        seqlens_k = torch.full_like(seqlens_k, max_seqlen_k)
    k, v = (memory.up_to(memory.from_pages(pool[block_table]), seqlens_k) for pool in (k, v))
    return dense.forward(Call(q, k, v, scale, band(q, k, causal, lengths_k=seqlens_k)))


@planted(CLASS, gradients=[])
def last_pages_run_to_the_end(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
) -> Results:
    """The last sequence's pages end where `kv_indices` ends, and not where `kv_indptr` says."""
    pages = {"kv_indptr": _to_the_end(kv_indptr, kv_indices), "kv_indices": kv_indices}
    return attend_tiled(
        q, k, v, scale=scale, causal=causal, kv_last_page_len=kv_last_page_len, **pages
    )
