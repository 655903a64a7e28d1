"""vLLM's Triton attention on an INT4 cache.

Its public entry turns Q and the output by a Hadamard matrix, as its writer turns K and V, which no
case can state. So this calls the launcher between those turns, and has no append.
"""

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.vllm.launch import (
    LAUNCH,
    LAUNCH_FIELDS,
    is_expressible,
    qq_bias_of,
    split_arguments,
)
from attncheck.kernels.adapters.vllm.package import vllm_module, vllm_versions

_FILES = [
    f"v1.attention.ops.{name}"
    for name in ("int4_per_token_head", "triton_attention_helpers", "triton_unified_attention")
]
_int4 = vllm_module(_FILES[0])
# The zero point takes the place of the scale's last four bits, so the scales must do without them.
_RECORD = attncheck.Quantised("int4", tokens=1, scale="bf16", zero_point=True)


def _splits_one_query(case: attncheck.Case) -> bool:
    return case.num_splits == 1 or case.max_q == 1


@attncheck.kernel(
    **LAUNCH | {"head_dims": range(32, 513, 2)},
    quantised={"k": _RECORD, "v": _RECORD},
    accepts=[LAUNCH_FIELDS | {"causal": True}, is_expressible, _splits_one_query],
    arithmetic=attncheck.Arithmetic(late_zero_points=True, normalised_weights=False),
    versions=vllm_versions(*_FILES),
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    max_seqlen_q: int,
    block_table: Tensor,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    sink_logits: Tensor | None,
    alibi_slopes: Tensor | None,
    bidirectional_ranges: Tensor | None,
    tree_mask: Tensor | None,
    num_splits: int,
    k_scales: Tensor,
    v_scales: Tensor,
    k_zero_points: Tensor,
    v_zero_points: Tensor,
) -> None:
    _int4._launch_packed_attn(
        q=q,
        k_cache=k,
        v_cache=v,
        out=out,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=seqlens_k,
        block_table=block_table,
        softmax_scale=scale,
        window_size=(-1, -1) if window[0] is None else (window[0], 0),
        softcap=softcap or 0,
        sinks=sink_logits,
        alibi_slopes=alibi_slopes,
        use_alibi_sqrt=False,
        mm_prefix_range=bidirectional_ranges,
        qq_bias=qq_bias_of(tree_mask),
        output_scale=None,
        k_scale_cache=_with_zero_points(k_scales, k_zero_points),
        v_scale_cache=_with_zero_points(v_scales, v_zero_points),
        packing_factor=2,
        **split_arguments(q, num_splits),
    )


def _with_zero_points(scales: Tensor, zero_points: Tensor) -> Tensor:
    return (scales.view(torch.int32) | zero_points.int() & 15).view(torch.float32)[..., 0]
