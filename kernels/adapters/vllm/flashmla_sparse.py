"""FlashMLA's top-k attention, as vLLM builds it: decode on FP8 records, and prefill in bf16."""

import math
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.vllm.flashmla import FLASH_MLA, declining_strides, flash_mla
from attncheck.kernels.adapters.vllm.package import hopper_needs
from attncheck.kernels.adapters.vllm.slots import packed_rows, slots_of

NEEDS = hopper_needs("decode", "prefill")

_SPARSE: dict[str, Any] = {
    "shared_kv": True,
    "heads_kv": 1,
    "mask": "topk",
    "out_buffer": ["none", "contiguous", "offset"],
}
# The heads and the whole tiles of indices are those that the kernels check for.
_DECODE = {"heads_q": [64, 128], "topk": range(64, 2049, 64), "layout_k": ["contiguous", "offset"]}
_PREFILL = {"heads_q": [8, 16, 32, 64, 128], "topk": range(128, 2049, 128)}


@attncheck.kernel(
    **FLASH_MLA
    | {
        "head_dims": [576],
        "arithmetic": attncheck.Arithmetic(dequantised=True, normalised_weights=False),
    },
    # The second has powers of two for scales, which vLLM writes since pull request 49435.
    quantised=["kv:mla656", "kv:e4m3fn:1x128:e8m0:tail64"],
    accepts=_SPARSE | _DECODE,
)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_table: Tensor,
    seqlens_k: Tensor,
    topk_indices: Tensor,
    scale: float,
    sink_logits: Tensor | None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    sequence = torch.arange(len(q), device=q.device)[:, None, None]
    slots = slots_of(block_table, sequence, topk_indices[:, 0].long(), k.shape[1])
    schedule, _ = flash_mla.get_mla_metadata()
    options = {"indices": slots.int().contiguous(), "attn_sink": sink_logits, "out": out}
    with declining_strides():
        result, lse = flash_mla.flash_mla_with_kvcache(
            q, k, None, None, 512, schedule, softmax_scale=scale, is_fp8_kvcache=True, **options
        )
    return result, _with_sinks(lse, sink_logits)


@attncheck.kernel(**FLASH_MLA, max_logit=True, accepts=_SPARSE | _PREFILL)
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    topk_indices: Tensor,
    scale: float,
    sink_logits: Tensor | None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    sequence, index = packed_rows(cu_seqlens_q, len(q))
    keys = topk_indices[sequence, :, index]
    rows = (keys + cu_seqlens_k[sequence, None, None]).where(keys >= 0, -1).contiguous()
    with declining_strides():
        result, max_logit, lse = flash_mla.flash_mla_sparse_fwd(
            q, k, rows, scale, attn_sink=sink_logits, out=out
        )
    return result, _with_sinks(lse.T, sink_logits), max_logit.T


def _with_sinks(lse: Tensor, sink_logits: Tensor | None) -> Tensor:
    """Add the sinks, which the library documents that it keeps out of its LSE."""
    if sink_logits is None:
        return lse
    return lse.masked_fill(lse == math.inf, -math.inf).logaddexp(sink_logits[:, None])
