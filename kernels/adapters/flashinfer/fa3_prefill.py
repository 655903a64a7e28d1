"""FlashInfer's batch prefill on its `fa3` backend: ragged, paged, in FP8, and after an append."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.flashinfer.hopper import FA3, fa3_workspace, hopper_needs

Window = tuple[int | None, int | None]
Pages = tuple[Tensor, Tensor, Tensor]

NEEDS = hopper_needs("ragged", "ragged_fp8", "paged", "paged_fp8", "append")

_LEFT_ONLY = {"window_right": "none"}
_BUFFERS = ["none", "contiguous", "transposed", "sliced", "offset", "fused"]
_FP8 = {**_LEFT_ONLY, "fp8": ["e4m3fn", "e5m2"]}


def _has_its_dims(case: attncheck.Case) -> bool:
    """The pairs of `is_fa3_prefill_head_dim_supported`, in utils.py."""
    return case.value_dim == (128 if case.head_dim == 192 else case.head_dim)


def _has_like_pools(case: attncheck.Case) -> bool:
    """csrc/batch_prefill_sm90.cu and csrc/page.cu require equal strides in K and V."""
    return case.layout_k == case.layout_v


def _has_one_descale_a_head(case: attncheck.Case) -> bool:
    """Descales have no axis for the sequences."""
    return case.fp8_scale == "tensor" or case.batch == 1


@attncheck.kernel(
    **FA3 | {"head_dims": [64, 128, 192, 256]},
    value_dims=[64, 128, 256],
    accepts=[{**_LEFT_ONLY, "out_buffer": _BUFFERS}, _has_its_dims],
    compiles_with=["window_left", "softcap"],
)
def ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    options = _options(q, scale, causal, window, softcap)
    return _over_ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options, out=out)


@attncheck.kernel(**FA3, accepts=[_FP8, _has_one_descale_a_head], compiles_with=["window_left"])
def ragged_fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
) -> tuple[Tensor, Tensor]:
    options = _options(q, scale, causal, window, None)
    descales = _by_head(q, q_descale, k_descale, v_descale)
    return _over_ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options, *descales)


@attncheck.kernel(
    **FA3,
    accepts=[{**_LEFT_ONLY, "out_buffer": _BUFFERS}, _has_like_pools],
    compiles_with=["window_left", "softcap"],
)
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    options = _options(q, scale, causal, window, softcap)
    pages = _pages(kv_indptr, kv_indices, kv_last_page_len)
    return _over_pages(q, k, v, cu_seqlens_q, pages, page_layout, options, out=out)


@attncheck.kernel(
    **FA3,
    accepts=[_FP8, _has_one_descale_a_head, _has_like_pools],
    compiles_with=["window_left"],
)
def paged_fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
) -> tuple[Tensor, Tensor]:
    options = _options(q, scale, causal, window, None)
    pages = _pages(kv_indptr, kv_indices, kv_last_page_len)
    descales = _by_head(q, q_descale, k_descale, v_descale)
    return _over_pages(q, k, v, cu_seqlens_q, pages, page_layout, options, *descales)


@attncheck.kernel(
    **FA3, accepts=[_LEFT_ONLY, _has_like_pools], compiles_with=["window_left", "softcap"]
)
def append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
    k_new: Tensor,
    v_new: Tensor,
) -> tuple[Tensor, Tensor]:
    """Write the new tokens into their pages, and attend to the cache."""
    _require_equal_strides(k, v)
    pages = ends, indices, last = _pages(kv_indptr, kv_indices, kv_last_page_len)
    lengths = flashinfer.get_seq_lens(ends, last, k.shape[1 if page_layout == "nhd" else 2])
    tokens = int(cu_seqlens_q[-1])  # a spare token would get sequence -1, and be written
    places = flashinfer.get_batch_indices_positions(cu_seqlens_q, lengths, tokens)
    new, table = (k_new[:tokens], v_new[:tokens]), (indices, ends, last)
    flashinfer.append_paged_kv_cache(*new, *places, (k, v), *table, page_layout.upper())
    options = _options(q, scale, causal, window, softcap)
    return _over_pages(q, k, v, cu_seqlens_q, pages, page_layout, options)


def _pages(kv_indptr: Tensor, kv_indices: Tensor, kv_last_page_len: Tensor) -> Pages:
    """This backend goes by `get_seq_lens`, where a sequence without pages has `last` keys."""
    return kv_indptr, kv_indices, kv_last_page_len * (kv_indptr.diff() > 0)


def _options(
    q: Tensor, scale: float, causal: bool, window: Window, softcap: float | None
) -> dict[str, Any]:
    return {
        "causal": causal,
        "sm_scale": scale,
        "window_left": -1 if window[0] is None else window[0],
        "logits_soft_cap": softcap,
        "q_data_type": q.dtype,
        "kv_data_type": q.dtype,
        "o_data_type": torch.bfloat16 if q.element_size() == 1 else q.dtype,
    }


def _by_head(q: Tensor, q_descale: Tensor, k_descale: Tensor, v_descale: Tensor) -> list[Tensor]:
    for_queries = q_descale[0].repeat_interleave(q.shape[1] // q_descale.shape[1])
    return [for_queries, k_descale[0].contiguous(), v_descale[0].contiguous()]


def _require_equal_strides(k: Tensor, v: Tensor) -> None:
    """In FP8 the library takes this on trust, and would read beyond V."""
    if k.stride() != v.stride():
        raise attncheck.Unsupported("the K and V pools must have the same strides")


def _over_ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    options: dict[str, Any],
    *descales: Tensor,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    with fa3_workspace(q) as workspace:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3")
        sizes = q.shape[1], k.shape[1], q.shape[2], v.shape[2]
        wrapper.plan(cu_seqlens_q, cu_seqlens_k, *sizes, **options)
        result, lse = wrapper.run(q, k, v, *descales, out=out, return_lse=True)
    return result, lse.T


def _over_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    pages: Pages,
    page_layout: str,
    options: dict[str, Any],
    *descales: Tensor,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _require_equal_strides(k, v)
    page_size, heads_kv = k.shape[1:3] if page_layout == "nhd" else (k.shape[2], k.shape[1])
    with fa3_workspace(q) as workspace:
        kind = flashinfer.BatchPrefillWithPagedKVCacheWrapper
        wrapper = kind(workspace, page_layout.upper(), backend="fa3")
        wrapper.plan(cu_seqlens_q, *pages, q.shape[1], heads_kv, q.shape[2], page_size, **options)
        result, lse = wrapper.run(q, (k, v), *descales, out=out, return_lse=True)
    return result, lse.T
