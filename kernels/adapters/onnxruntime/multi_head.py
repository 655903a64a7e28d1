"""ONNX Runtime's MultiHeadAttention on a CPU, which has it in float32 only."""

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.onnxruntime.node import (
    ORT_VERSIONS,
    by_query_and_key,
    joined_heads,
    run_node,
)

_MASKS = {
    "mask": ["none", "random", "document", "block"],
    "mask_dims": ["bqk", "qk", "bk", "bq", "k", "q"],
}


def _is_self_attention_if_causal(case: attncheck.Case) -> bool:
    """The schema gives `unidirectional` a meaning only where the queries are the last keys."""
    return not case.causal or (case.max_k >= case.max_q and case.varlen == "none")


def _has_a_like_past(case: attncheck.Case) -> bool:
    """A causal call's earlier keys are its past, whose V the schema gives K's dim."""
    return not (case.causal and case.unequal_lengths and case.unequal_dims)


def _has_one_mask(case: attncheck.Case) -> bool:
    """`key_padding_mask` holds either the lengths or a mask."""
    return case.mask == "none" or case.varlen == "none"


@attncheck.kernel(
    dtypes=["fp32"],
    head_dims=range(1, 1025),
    value_dims=range(1, 1025),
    gqa=False,
    out_layout="bshd",
    strides="contiguous",
    accepts=[
        {**_MASKS, "varlen": ["none", "padded"]},
        _is_self_attention_if_causal,
        _has_a_like_past,
        _has_one_mask,
    ],
    gradients=[],
    empty_rows=False,
    exempt=["padding"],  # which is masked keys to it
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
    mask: Tensor | None,
    bias: Tensor | None,
    seqlens_k: Tensor | None,
) -> Tensor:
    (batch, heads, rows, _), keys = q.shape, k.shape[2]
    past = keys - rows if causal else 0
    out = q.new_empty(batch, rows, heads, v.shape[3])
    inputs = {
        "query": joined_heads(q),
        "key": joined_heads(k[:, :, past:]),
        "value": joined_heads(v[:, :, past:]),
        "key_padding_mask": seqlens_k if mask is None else _padding_mask(mask, batch, keys),
        "attention_bias": by_query_and_key(bias, q, keys),
    }
    outputs = {"output": out.flatten(2)}
    if past:
        inputs |= {"past_key": k[:, :, :past], "past_value": v[:, :, :past]}
        outputs |= {"present_key": k.new_empty(k.shape), "present_value": v.new_empty(v.shape)}
    run_node(
        "MultiHeadAttention",
        inputs,
        outputs,
        num_heads=heads,
        scale=float(scale),
        unidirectional=int(causal),
        mask_filter_value=-torch.inf,  # the default, -10,000, only lowers a hidden key's score
    )
    return out


def _padding_mask(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Return it as (batch, keys) if it serves every query, and else as (batch, queries, keys)."""
    return mask[:, 0].expand(batch, -1, keys).squeeze(1).int()
