"""FlashInfer's batch prefill: over ragged or paged keys, with FP8 keys and values, and with sinks.

Each call has a wrapper of its own, so that a result depends on no earlier case.
"""

from typing import Any

import flashinfer
import torch
from torch import Tensor

import attncheck

Window = tuple[int | None, int | None]

_WORKSPACE_BYTES = 128 * 2**20  # as the library recommends
# The library's checks for what it does not take. Any other error is a failure.
_REFUSALS = {
    "k/v strides": "the K and V pools must have the same strides",
    "in AlignedAllocator": "the plan needs more than the recommended workspace",
}

_SHARED: dict[str, Any] = {
    "head_dims": [64, 128, 256],
    "gradients": [],
    "lse_base": 2,
    # It splits long keys of its own accord, and stores each part's output in the input dtype.
    "arithmetic": attncheck.Arithmetic(
        rounded_sum=True, partials="input", normalised_weights=False
    ),
    "devices": "cuda",
    "compiles_for": ["dtype", "head_dim", "fp8"],
    "compiles_with": ["window_left", "softcap"],
    "cases_per_configuration": 600,
    "versions": {"flashinfer": flashinfer.__version__},
}
_MASKS = {
    "mask": ["none", "random", "document", "block"],
    "mask_dims": ["bqk", "qk", "bk", "bq", "k", "q"],
}
_FP8 = {"fp8": ["e4m3fn", "e5m2"], "fp8_scale": "tensor"}


@attncheck.kernel(**_SHARED, accepts={"window_right": "none", **_MASKS})
def ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    mask: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
) -> tuple[Tensor, Tensor]:
    options = _options(q, k, scale, causal, window, softcap)
    if mask is not None:
        options["custom_mask"] = _flat_mask(mask, causal, cu_seqlens_q.diff(), cu_seqlens_k.diff())
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(q), backend="fa2")
    sizes = cu_seqlens_q, cu_seqlens_k, q.shape[1], k.shape[1], q.shape[2]
    return _run(wrapper, sizes, options, q, k, v)


@attncheck.kernel(**_SHARED, accepts={"window_right": "none", **_FP8})
def ragged_fp8(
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
    k_descale: Tensor,
    v_descale: Tensor,
) -> tuple[Tensor, Tensor]:
    options = _options(q, k, scale, causal, window, softcap)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(q), backend="fa2")
    sizes = cu_seqlens_q, cu_seqlens_k, q.shape[1], k.shape[1], q.shape[2]
    return _run(wrapper, sizes, options, q, k, v, **_descales(k_descale, v_descale))


@attncheck.kernel(**_SHARED, accepts={"window_right": "none", **_MASKS})
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    mask: Tensor | None,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
) -> tuple[Tensor, Tensor]:
    options = _options(q, k, scale, causal, window, softcap)
    sizes = cu_seqlens_q, kv_indptr, kv_indices, kv_last_page_len, *_sizes(q, k, page_layout)
    if mask is not None:
        lengths_k = (kv_indptr.diff() - 1) * sizes[-1] + kv_last_page_len
        options["custom_mask"] = _flat_mask(mask, causal, cu_seqlens_q.diff(), lengths_k)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        _workspace(q), page_layout.upper(), backend="fa2"
    )
    return _run(wrapper, sizes, options, q, (k, v))


@attncheck.kernel(**_SHARED, accepts={"window_right": "none", **_FP8})
def paged_fp8(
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
    k_descale: Tensor,
    v_descale: Tensor,
) -> tuple[Tensor, Tensor]:
    options = _options(q, k, scale, causal, window, softcap)
    sizes = cu_seqlens_q, kv_indptr, kv_indices, kv_last_page_len, *_sizes(q, k, page_layout)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        _workspace(q), page_layout.upper(), backend="fa2"
    )
    return _run(wrapper, sizes, options, q, (k, v), **_descales(k_descale, v_descale))


# The library names this module without its head dim. With a second dim in its cache, a process can
# load the other one's kernel, and write out of bounds.
@attncheck.kernel(
    **_SHARED | {"head_dims": [64]}, accepts={"window_right": "none", "sink_logits": True}
)
def sinks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    sink_logits: Tensor,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
) -> tuple[Tensor, Tensor]:
    if not hasattr(flashinfer, "BatchAttentionWithAttentionSinkWrapper"):
        raise attncheck.Unsupported("this build of FlashInfer has no attention sinks")
    options = _options(q, k, scale, causal, window, None)
    sizes = cu_seqlens_q, kv_indptr, kv_indices, kv_last_page_len, *_sizes(q, k, page_layout)
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
        _workspace(q),
        page_layout.upper(),
        backend="fa2",
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
        head_dim_qk=q.shape[2],
        head_dim_vo=v.shape[3],
        window_left=options["window_left"],
    )
    return _run(wrapper, sizes, options, q, (k, v), sink_logits, scale)


def _workspace(q: Tensor) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)


def _sizes(q: Tensor, pool: Tensor, page_layout: str) -> tuple[int, int, int, int]:
    """Return the numbers of query heads and KV heads, the head dim and the page size."""
    heads, tokens = (2, 1) if page_layout == "nhd" else (1, 2)
    return q.shape[1], pool.shape[heads], q.shape[2], pool.shape[tokens]


def _options(
    q: Tensor, k: Tensor, scale: float, causal: bool, window: Window, softcap: float | None
) -> dict[str, Any]:
    return {
        "causal": causal,
        "sm_scale": scale,
        "window_left": -1 if window[0] is None else window[0],
        "logits_soft_cap": softcap,
        "q_data_type": q.dtype,
        "kv_data_type": k.dtype,
    }


def _descales(k_descale: Tensor, v_descale: Tensor) -> dict[str, float]:
    if torch.version.hip:
        raise attncheck.Unsupported("the ROCm port takes FP8 only when it decodes")
    return {"k_scale": float(k_descale[0, 0]), "v_scale": float(v_descale[0, 0])}


def _flat_mask(mask: Tensor, causal: bool, lengths_q: Tensor, lengths_k: Tensor) -> Tensor:
    """Return each sequence's mask rows, end to end. They serve every head and replace `causal`."""
    rows = torch.arange(int(lengths_q.max()), device=mask.device)[:, None]
    keys = torch.arange(int(lengths_k.max()), device=mask.device)
    lengths_q, lengths_k = lengths_q.view(-1, 1, 1, 1), lengths_k.view(-1, 1, 1, 1)
    if causal:
        mask = mask & (keys <= rows + lengths_k - lengths_q)
    in_use = (rows < lengths_q) & (keys < lengths_k)
    return mask.expand_as(in_use)[in_use]


def _run(
    wrapper: Any,
    sizes: tuple[Tensor | int, ...],
    options: dict[str, Any],
    q: Tensor,
    *operands: Any,
    **descales: float,
) -> tuple[Tensor, Tensor]:
    try:
        wrapper.plan(*sizes, **options)
        out, lse = wrapper.run(q, *operands, return_lse=True, **descales)
    except RuntimeError as error:
        for text, reason in _REFUSALS.items():
            if text in str(error):
                raise attncheck.Unsupported(reason) from None
        raise
    finally:
        if q.is_cuda:  # the plan is copied from pinned memory, which goes with the wrapper
            torch.cuda.synchronize(q.device)
    return out, lse.T
