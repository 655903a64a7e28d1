"""vLLM's `unified_attention`, after the Triton cache writers where a case appends."""

from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.checkout import INTERPRETED, TRITON_DTYPES
from attncheck.kernels.adapters.vllm.launch import (
    LAUNCH,
    LAUNCH_FIELDS,
    is_expressible,
    qq_bias_of,
    split_arguments,
)
from attncheck.kernels.adapters.vllm.package import vllm_module, vllm_versions
from attncheck.kernels.adapters.vllm.slots import require_writable, slot_mapping

_FILES = [
    f"v1.attention.ops.triton_{name}"
    for name in ("unified_attention", "reshape_and_cache_flash", "attention_helpers")
]
_unified, _writers, _ = map(vllm_module, _FILES)
_MODES = _unified.KVQuantMode
_FP8 = str(_unified.current_platform.fp8_dtype()).removeprefix("torch.float8_")
_NO_FP8 = {"fp8": "none", "fp8_operands": "kv"}


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    sink_tokens: int,
    softcap: float | None,
    sink_logits: Tensor | None,
    alibi_slopes: Tensor | None,
    attention_chunk: int | None,
    bidirectional_ranges: Tensor | None,
    tree_mask: Tensor | None,
    num_splits: int,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out_descale: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
) -> None:
    mode, scales = _MODES.NONE if k_descale is None else _MODES.FP8_PER_TENSOR, {}
    if k_scales is not None and v_scales is not None:
        mode = _MODES.INT8_PER_TOKEN_HEAD if k.dtype == torch.int8 else _MODES.FP8_PER_TOKEN_HEAD
        scales = {"k_scale_cache": k_scales[..., 0], "v_scale_cache": v_scales[..., 0]}

    if k_new is not None and v_new is not None:
        slots = slot_mapping(k_new, k, cu_seqlens_q, seqlens_k, block_table)
        if scales:
            write = _writers.triton_reshape_and_cache_flash_per_token_head_quant
            write(k_new, v_new, k, v, **scales, slot_mapping=slots, kv_quant_mode=mode)
        else:
            require_writable(k_new, v_new, k, v)
            kind = "auto" if k_descale is None else "fp8"
            write = _writers.triton_reshape_and_cache_flash
            write(k_new, v_new, k, v, slots, kind, k_descale, v_descale)

    _unified.unified_attention(
        q,
        k,
        v,
        out,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=seqlens_k,
        max_seqlen_k=max_seqlen_k,
        block_table=block_table,
        softmax_scale=scale,
        causal=causal,
        softcap=softcap or 0,
        sinks=sink_logits,
        alibi_slopes=alibi_slopes,
        mm_prefix_range=bidirectional_ranges,
        qq_bias=qq_bias_of(tree_mask),
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        output_scale=out_descale,
        kv_quant_mode=mode,
        **scales,
        **_band(causal, window[0], attention_chunk, sink_tokens, seqlens_k),
        **split_arguments(q, num_splits),
    )


def _band(
    causal: bool, left: int | None, chunk: int | None, sink_tokens: int, seqlens_k: Tensor
) -> dict[str, Any]:
    """Return the arguments of a chunk, of a window, or of a window that keeps a prefix."""
    if chunk:
        return {"window_size": (chunk - 1, 0), "chunk_lookback": 0}
    if left is None:
        return {"window_size": (-1, -1)}
    if sink_tokens:
        prefixes = torch.full_like(seqlens_k, sink_tokens)
        return {"window_size": (-1, -1), "rswa_prefix_lens": prefixes, "rswa_window": left + 1}
    return {"window_size": (left, 0 if causal else left)}


def _is_writable(case: attncheck.Case) -> bool:
    """Return whether its writer has strides for the pools, and would round as on a GPU."""
    if not case.append:
        return True
    if INTERPRETED and (case.fp8 != "none" or _FP8 in case.quantised):
        return False
    return case.quantised != "none" or case.layout_k == case.layout_v


def _declared(name: str, fields: dict[str, Any], **declarations: Any) -> Any:
    shared = {
        "quantised": [None],
        "padded_slots": True,
        "out_dtype": ["input"] if INTERPRETED else ["input", _FP8],
        "batch_invariant": _unified.is_batch_invariant and "tokens",
        "accepts": [LAUNCH_FIELDS | _NO_FP8 | fields, is_expressible, _is_writable],
        "versions": vllm_versions(*_FILES),
    }
    return attncheck.kernel(_attention, name=name, **LAUNCH | shared | declarations)


plain = _declared(
    "plain",
    {},
    dtypes=(*TRITON_DTYPES, "fp32"),
    arithmetic=attncheck.Arithmetic(matmul="tf32", normalised_weights=False),
)
fp8 = _declared(
    "fp8",
    {"fp8": _FP8, "fp8_scale": "tensor", "fp8_operands": "kv" if INTERPRETED else ["kv", "qkv"]},
    arithmetic=attncheck.Arithmetic(
        dequantised=True,
        fp8_weight_scale=256 if _FP8 == "e4m3fn" else 128,
        normalised_weights=False,
    ),
)
per_token = _declared(
    "per_token",
    {},
    quantised=[f"kv:{each}:1xall" for each in ("int8", _FP8)],
    arithmetic=attncheck.Arithmetic(normalised_weights=False),
)
