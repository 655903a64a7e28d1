"""ONNX Runtime's GroupQueryAttention on a CPU, appending in place to a shared cache.

The limits are those of the operator's schema, and of the checks in group_query_attention_helper.h.
"""

from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.onnxruntime.node import (
    ORT_VERSIONS,
    by_query_and_key,
    joined_heads,
    operator_takes,
    run_node,
)

_GQA = "GroupQueryAttention"
_TAKES_CHUNKS = operator_takes(_GQA, "query_seqlens")
NEEDS = {} if operator_takes(_GQA, "causal") else {"attention": "onnxruntime 1.30 or later"}

# Its 4-bit codes are biased by 8. A scale serves a head, or one channel of a head.
_CACHES = ["kv:int8", "kv:int8:allx1", "kv:int4:zero8", "kv:int4:allx1:zero8"]


def _needs_chunks(rows: int, lengths_q: list[int], lengths_k: list[int]) -> bool:
    """Without `query_seqlens` no row is padding, and several rows on a past need a batch of 1."""
    is_plain = rows == 1 or len(lengths_k) == 1 or max(lengths_k) == rows
    return not is_plain or min(lengths_q) < rows


def _has_room(rows: int, keys: int, lengths_q: list[int], lengths_k: list[int]) -> bool:
    """The cache must have room for each sequence's padded chunk."""
    return all(k - q + rows <= keys for q, k in zip(lengths_q, lengths_k, strict=True))


def _has_its_lengths(case: attncheck.Case) -> bool:
    lengths = [*case.lengths_q], [*case.lengths_k]
    takes_chunks = _TAKES_CHUNKS and case.causal and _has_room(case.max_q, case.max_k, *lengths)
    return takes_chunks or not _needs_chunks(case.max_q, *lengths)


def _is_causal_if_windowed(case: attncheck.Case) -> bool:
    return case.causal or case.window_left is None


def _turns_whole_sixteens(case: attncheck.Case) -> bool:
    return case.rotary == "none" or case.head_dim % 16 == case.turned_dim % 16 == 0


def _has_its_scales(case: attncheck.Case) -> bool:
    """Scales have no axis for the sequences."""
    return case.quantised == "none" or case.batch == 1


@attncheck.kernel(
    dtypes=["fp32", "fp16"],
    head_dims=range(8, 1025, 8),
    out_layout="bshd",
    strides="contiguous",
    exclusive_window="left",
    sink_dtype="input",
    rotary_dtype="input",
    quantised=[None, *_CACHES],
    accepts=[
        {"window_right": "none", "seq_k": range(1, 2**24 + 1)},
        _has_its_lengths,
        _is_causal_if_windowed,
        _turns_whole_sixteens,
        _has_its_scales,
    ],
    gradients=[],
    empty_rows=False,
    arithmetic=attncheck.Arithmetic(weights="fp32"),
    devices="cpu",
    versions=ORT_VERSIONS,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    sink_logits: Tensor | None,
    bias: Tensor | None,
    seqlens_q: Tensor,
    seqlens_k: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
) -> Tensor:
    (batch, heads, rows, dim), total = q.shape, int(seqlens_k.max())
    is_chunked = _needs_chunks(rows, seqlens_q.tolist(), seqlens_k.tolist())
    if is_chunked and not _TAKES_CHUNKS:
        raise attncheck.Unsupported("this release of ONNX Runtime has no query_seqlens")
    inputs = {
        "query": joined_heads(q),
        "key": joined_heads(k_new),
        "value": joined_heads(v_new),
        "past_key": k,
        "past_value": v,
        "seqlens_k": seqlens_k - 1,
        "total_sequence_length": torch.tensor(k.shape[2] if is_chunked else total).int(),
        "query_seqlens": seqlens_q if is_chunked else None,
        "cos_cache": rotary_cos,
        "sin_cache": rotary_sin,
        "attention_bias": by_query_and_key(bias, q, k.shape[2]),
        "head_sink": sink_logits,
        "k_scale": _scale(k_scales, dim),
        "v_scale": _scale(v_scales, dim),
    }
    out = q.new_empty(batch, rows, heads, dim)
    run_node(
        _GQA,
        inputs,
        {"output": out.flatten(2), "present_key": k, "present_value": v},
        num_heads=heads,
        kv_num_heads=k.shape[1],
        scale=float(scale),
        causal=int(causal),
        local_window_size=window[0] or -1,
        softcap=float(softcap or 0),
        do_rotary=int(rotary_cos is not None),
        rotary_interleaved=int(rotary_interleaved),
        **_quantisation(k, k_scales),
    )
    return out


def _scale(scales: Tensor | None, dim: int) -> Tensor | None:
    if scales is None:
        return None
    return scales.flatten() if scales.numel() == 1 else scales.expand(-1, -1, -1, dim)


def _quantisation(cache: Tensor, scales: Tensor | None) -> dict[str, Any]:
    if scales is None:
        return {}
    kind = "PER_TENSOR" if scales.numel() == 1 else "PER_CHANNEL"
    bits = 8 if cache.dtype == torch.int8 else 4
    return {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
