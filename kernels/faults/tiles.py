"""Faults at the edge of a tile, a split, a page or a padded head dim."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import TILE, Call, Results, Window, attend, band

CLASS = "partial tiles, pages, padded head dims"

LONG_SPAN = 4096  # the keys that one block takes, in a kernel that divides long sequences


@planted(CLASS, "TileGym")
def keys_past_the_end(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """The last tile goes unmasked if Sk is a multiple of 16, so its zeros enter the softmax."""
    bounded = causal or window != (None, None)
    if not bounded and k.shape[2] % 16 == 0:
        k, v = (pad(each, (0, 0, 0, -each.shape[2] % TILE)) for each in (k, v))
    return attend(Call(q, k, v, scale, band(q, k, causal, window)))


@planted(CLASS, "AOTriton on gfx1100", head_dims=dense.EVERY_EIGHTH_DIM)
def nan_at_dims_8_mod_16(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """At head dims of 8 modulo 16, the pass for dQ multiplies lanes that it never loaded."""

    def half_loaded(call: Call) -> Call:
        lanes = (0, -q.shape[3] % 16)
        return call.replace(q=pad(call.q, lanes), k=pad(call.k, lanes, value=torch.nan))

    def backward(call: Call, saved: dense.Saved) -> dense.Gradients:
        dq, dk, dv = dense.with_dq_from(half_loaded)(call, saved)
        return dq[..., : q.shape[3]], dk, dv

    return attend(Call(q, k, v, scale, band(q, k, causal)), backward=backward)


@planted(CLASS, "FlashInfer on ROCm", head_dims=(32, 64, 128, 256), gradients=[])
def wide_heads_misdispatched(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """Decode with GQA has no variant for head dims over 64, and scores only the first 64."""
    if q.shape[2] <= 16 and q.shape[1] > k.shape[1]:
        q, k = q[..., :64], k[..., :64]
    return dense.forward(Call(q, k, v, scale, band(q, k, causal, window)))


@planted(CLASS, "FlashInfer on ROCm", gradients=[])
def split_prefill_loses_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    num_splits: int,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """Splits are sized by whole pages, so the keys just past the last split are in none."""
    page = k.shape[1]
    pages_per_split = (-(-(seqlens_k // page) // num_splits)).clamp_min(1)
    covered = pages_per_split * num_splits * page if num_splits > 1 else seqlens_k
    mask = torch.arange(int(seqlens_k.max()), device=q.device) < covered.view(-1, 1, 1, 1)
    storage = {"cu_seqlens_q": cu_seqlens_q, "block_table": block_table, "seqlens_k": seqlens_k}
    return dense.attend_tiled(
        q, k, v, scale=scale, causal=causal, mask=mask, num_splits=num_splits, **storage
    )


@planted(CLASS, gradients=[])
def full_last_page_dropped(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
) -> Results:
    """Under a window, the last page's length is taken modulo the page, so a full one is empty."""
    if window[0] is not None:
        kv_last_page_len = kv_last_page_len - (kv_last_page_len == k.shape[1]) * k.shape[1]
    pages = {"kv_indptr": kv_indptr, "kv_indices": kv_indices, "kv_last_page_len": kv_last_page_len}
    return dense.attend_tiled(q, k, v, scale=scale, causal=causal, window=window, **pages)


def _without_one_key(call: Call) -> Call:
    """Return the call with the first key of the second span hidden, as if that span began late."""
    j = torch.arange(call.k.shape[2], device=call.k.device)
    return call.replace(visible=call.visible & (j != LONG_SPAN))


@planted(CLASS, head_dims=dense.SMALL_DIMS)
def one_key_of_thousands(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """The forward pass loses key 4,096, where it divides a long sequence."""
    call = Call(q, k, v, scale, band(q, k, causal))
    return attend(call, forward=lambda call: dense.forward(_without_one_key(call)))[0]


@planted(CLASS, head_dims=dense.SMALL_DIMS)
def one_key_of_thousands_in_dq(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """The pass for dQ loses key 4,096, where it divides a long sequence."""
    call = Call(q, k, v, scale, band(q, k, causal))
    return attend(call, backward=dense.with_dq_from(_without_one_key))
