"""vLLM's build of FlashAttention 3, after its CUDA cache writer where a case appends.

The limits are those that `mha_fwd` checks, in hopper/flash_api.cpp of vLLM's fork.
"""

import math
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.vllm.package import hopper_needs, vllm_module, vllm_versions
from attncheck.kernels.adapters.vllm.slots import require_writable, slot_mapping

_INTERFACE = "vllm_flash_attn.flash_attn_interface"
_flash_attn_varlen_func = vllm_module(_INTERFACE).flash_attn_varlen_func
NEEDS = hopper_needs("attention", "fp8", "mla")

_SHARED: dict[str, Any] = {
    "sink_dtype": "input",
    "claims": ["out"],
    "gradients": [],
    "empty_lse": -math.inf,
    "arithmetic": attncheck.Arithmetic(fp8_weight_scale=256, normalised_weights=False),
    "deterministic": True,
    "cuda_graphs": True,
    "devices": "cuda",
    "versions": vllm_versions(_INTERFACE, "vllm_flash_attn._vllm_fa3_C"),
}
_FIELDS: dict[str, Any] = {
    "varlen": "packed",
    "paging": ["none", "block_table"],
    "num_splits": range(1, 257),
    "fp8": "none",
}


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    sink_logits: Tensor | None,
    num_splits: int,
    cp_world_size: int,
    cp_rank: int,
    cp_seqlens_k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if k_new is not None and v_new is not None and block_table is not None:
        require_writable(k_new, v_new, k, v)
        slots = slot_mapping(k_new, k, cu_seqlens_q, seqlens_k, block_table)
        _write(k_new, v_new, k, v, slots, k_descale, v_descale)

    q_v = None
    if q.shape[-1] > 256:  # MLA: V is the latent part of K, and `q_v` is what meets it
        width = v.shape[-1]
        q_v, q, k = q[..., :width], q[..., width:], k[..., width:]
    results: tuple[Tensor, Tensor] = _flash_attn_varlen_func(
        q,
        k,
        v,
        q_v=q_v,
        out=out,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k if block_table is None else None,
        seqused_k=None if block_table is None else seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        block_table=block_table,
        softmax_scale=scale,
        causal=causal,
        window_size=[-1 if side is None else side for side in window],
        softcap=softcap or 0.0,
        s_aux=sink_logits,
        num_splits=num_splits,
        cp_world_size=cp_world_size,
        cp_rank=cp_rank,
        cp_tot_seqused_k=cp_seqlens_k if cp_world_size > 1 else None,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        return_softmax_lse=True,
        fa_version=3,
    )
    return results


def _write(
    k_new: Tensor, v_new: Tensor, k: Tensor, v: Tensor, slots: Tensor, *descales: Tensor | None
) -> None:
    vllm_module("_C_stable_libtorch")  # loading it registers the operator
    one = torch.ones(1, device=k.device)
    scales = (one if each is None else each[0, :1] for each in descales)
    kind = "fp8" if k.element_size() == 1 else "auto"
    torch.ops._C_cache_ops.reshape_and_cache_flash(k_new, v_new, k, v, slots, kind, *scales)


def _has_such_dims(case: attncheck.Case) -> bool:
    dim, value_dim = case.head_dim, case.value_dim
    if case.shared_kv:
        return True
    is_wide = dim <= 64 and value_dim <= (512 if case.fp8 == "none" else 256)
    return dim == value_dim or is_wide or (128 < dim <= 192 and 96 < value_dim <= 128)


def _goes_together(case: attncheck.Case) -> bool:
    if case.sink_logits and (case.dtype != "bf16" or case.heads_q > 64 or case.unequal_dims):
        return False
    if case.num_splits > 1 and case.heads_q >= 2**16:  # by an assertion in tile_scheduler.hpp
        return False
    has_window = case.window_left is not None or case.window_right is not None
    if case.cp_world_size > 1 and (has_window or case.append):
        return False
    # The writer fills two pools of one form, and has one scale for all sequences.
    are_alike = case.paging != "none" and case.layout_k == case.layout_v and not case.unequal_dims
    return not case.append or (are_alike and case.fp8_scale == "tensor")


def _declared(name: str, fields: dict[str, Any], **declarations: Any) -> Any:
    accepts = [_FIELDS | fields, _has_such_dims, _goes_together]
    return attncheck.kernel(_attention, name=name, accepts=accepts, **_SHARED | declarations)


attention = _declared(
    "attention", {}, head_dims=range(8, 257, 8), value_dims=range(8, 513, 8), padded_slots=True
)
fp8 = _declared(
    "fp8",
    {"fp8": "e4m3fn"},
    dtypes=["bf16"],
    head_dims=range(16, 257, 16),
    value_dims=range(16, 257, 16),
    padded_slots=True,
)
mla = _declared("mla", {"shared_kv": True, "sink_logits": False}, head_dims=[576], value_dims=[512])
