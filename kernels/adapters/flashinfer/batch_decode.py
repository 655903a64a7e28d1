"""FlashInfer's batch decode over a paged cache, on CUDA cores and on tensor cores."""

import inspect
from typing import Any

import flashinfer
import torch
from torch import Tensor

import attncheck

_WORKSPACE_BYTES = 128 * 2**20  # as the library recommends
# The library's checks for what it does not take. Any other error is a failure.
_REFUSALS = {
    "k_strides[i] == v_strides[i]": "the K and V pools must have the same strides",
    "k/v strides": "the K and V pools must have the same strides",
    "in AlignedAllocator": "the plan needs more than the recommended workspace",
}

_SHARED: dict[str, Any] = {
    "layout": "bshd",
    "head_dims": [64, 128, 256],
    "gradients": [],
    "lse_base": 2,
    "devices": "cuda",
    "compiles_for": ["dtype", "head_dim", "fp8"],
    "compiles_with": ["window_left", "softcap"],
    "cases_per_configuration": 600,
    "versions": {"flashinfer": flashinfer.__version__},
}
_ONE_QUERY = {"seq_q": 1, "window_right": "none"}
_GROUPS = [1, 2, 3, 4, 8]  # those that the kernel for CUDA cores is built for
_FP8 = ["e4m3fnuz"] if torch.version.hip else ["e4m3fn", "e5m2"]
# The library splits long keys of its own accord, and stores each part's output in the input dtype.
_CUDA_CORES = attncheck.Arithmetic(weights="fp32", partials="input")


@attncheck.kernel(**_SHARED, accepts={**_ONE_QUERY, "group": _GROUPS}, arithmetic=_CUDA_CORES)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: tuple[int | None, int | None],
    softcap: float | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
) -> tuple[Tensor, Tensor]:
    pages = kv_indptr, kv_indices, kv_last_page_len
    return _decode(q, k, v, pages, page_layout, scale, window[0], softcap)


@attncheck.kernel(
    **_SHARED,
    accepts=_ONE_QUERY,
    arithmetic=attncheck.Arithmetic(rounded_sum=True, partials="input", normalised_weights=False),
)
def tensor_cores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: tuple[int | None, int | None],
    softcap: float | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
) -> tuple[Tensor, Tensor]:
    pages = kv_indptr, kv_indices, kv_last_page_len
    return _decode(q, k, v, pages, page_layout, scale, window[0], softcap, use_tensor_cores=True)


@attncheck.kernel(
    **_SHARED,
    accepts={**_ONE_QUERY, "group": _GROUPS, "fp8": _FP8, "fp8_scale": "tensor"},
    arithmetic=_CUDA_CORES,
)
def fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: tuple[int | None, int | None],
    softcap: float | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    page_layout: str,
    k_descale: Tensor,
    v_descale: Tensor,
) -> tuple[Tensor, Tensor]:
    pages = kv_indptr, kv_indices, kv_last_page_len
    descales = {"k_scale": float(k_descale[0, 0]), "v_scale": float(v_descale[0, 0])}
    return _decode(q, k, v, pages, page_layout, scale, window[0], softcap, descales=descales)


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: tuple[Tensor, Tensor, Tensor],
    page_layout: str,
    scale: float,
    left: int | None,
    softcap: float | None,
    *,
    use_tensor_cores: bool = False,
    descales: dict[str, float] | None = None,
) -> tuple[Tensor, Tensor]:
    """Plan and run one decode in a new wrapper, so that its result depends on no earlier case."""
    kind = flashinfer.BatchDecodeWithPagedKVCacheWrapper
    # Releases with only one backend for decoding have no such parameter.
    backend = {"backend": "fa2"} if "backend" in inspect.signature(kind).parameters else {}
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    wrapper = kind(workspace, page_layout.upper(), use_tensor_cores=use_tensor_cores, **backend)
    page_size, heads_kv = k.shape[1:3] if page_layout == "nhd" else (k.shape[2], k.shape[1])
    try:
        wrapper.plan(
            *pages,
            q.shape[2],
            heads_kv,
            q.shape[3],
            page_size,
            window_left=-1 if left is None else left,
            logits_soft_cap=softcap,
            q_data_type=q.dtype,
            kv_data_type=k.dtype,
            sm_scale=scale,
        )
        out, lse = wrapper.run(q[:, 0], (k, v), return_lse=True, **descales or {})
    except RuntimeError as error:
        for text, reason in _REFUSALS.items():
            if text in str(error):
                raise attncheck.Unsupported(reason) from None
        raise
    finally:
        if q.is_cuda:  # the plan is copied from pinned memory, which goes with the wrapper
            torch.cuda.synchronize(q.device)
    return out[:, None], lse[..., None]
