"""AITER's unified attention and paged decode in Triton.

Without an AMD GPU these are its algorithms on another compiler back end, and no AMD result.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.aiter.triton_files import load, versions_of
from attncheck.kernels.adapters.checkout import INTERPRETED, TRITON_DEVICES, TRITON_DTYPES
from attncheck.kernels.adapters.rocm_triton import ON_NVIDIA, compiling, indexing_scalars

_UNIFIED, _DECODE = load("unified_attention"), load("pa_decode")
_FP8 = str(_UNIFIED.e4m3_dtype).removeprefix("torch.float8_")
_LEAST = 16 if ON_NVIDIA else 1  # the shortest sum that the back end has in a matrix product
_SHARED: dict[str, Any] = {
    "layout": "bshd",
    "dtypes": TRITON_DTYPES,
    "head_dims": range(_LEAST, 513),
    "gradients": [],
    "empty_rows": False,  # they divide by a sum of 0, and promise nothing else
    "deterministic": True,
    "devices": TRITON_DEVICES,
}
_COMPILED_IN = ["dtype", "head_dim", "group", "page_size", "fp8", "alibi"]


def _has_one_tree(case: Any) -> bool:
    """All sequences share `qq_bias`. Its mask needs an `and` that the interpreter gets wrong."""
    return bool(case.tree_mask == "none" or (case.batch == 1 and not INTERPRETED))


@attncheck.kernel(
    **_SHARED,
    **compiling(
        [
            *_COMPILED_IN,
            "heads_q",
            "window_left",
            "scale",
            "fp8_operands",
            "out_dtype",
            "sink_logits",
        ],
        ["softcap", "tree_mask"],
        cases=100,
    ),
    accepts=[
        {
            "causal": True,  # it asserts that
            "window_right": "none",
            # `select_3d_config` asserts that a tile holds whole pages, or lies in one.
            "page_size": [*(x for x in (1, 2, 4, 8, 16, 32) if x >= _LEAST), *range(64, 1025)],
            "fp8": ["none", _FP8],
            "fp8_operands": ["kv"] if INTERPRETED else ["kv", "qkv"],
            "fp8_scale": "tensor",
        },
        _has_one_tree,
    ],
    out_dtype=["input"] if INTERPRETED else ["input", _FP8],
    arithmetic=attncheck.Arithmetic(normalised_weights=False, fp8_weight_scale=1),
    versions=versions_of("attention/unified_attention.py"),
)
def unified(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sink_logits: Tensor | None,
    tree_mask: Tensor | None,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out_descale: Tensor | None,
    out: Tensor,
) -> None:
    tree = None
    if tree_mask is not None:  # it reads a row for each query of a tile, which has up to 128
        tree = torch.nn.functional.pad(torch.where(tree_mask[0], 0.0, -torch.inf), (0, 0, 0, 128))
    _UNIFIED.unified_attention(
        *(q, k, v, out, cu_seqlens_q, max_seqlen_q, seqlens_k, max_seqlen_k, scale, causal),
        (-1 if window[0] is None else window[0], 0),
        *(block_table, softcap or 0.0, q_descale, k_descale, v_descale),
        alibi_slopes=alibi_slopes,
        output_scale=out_descale,
        qq_bias=tree,
        sinks=sink_logits,
    )


def _has_one_layout(case: Any) -> bool:
    """Its kernels have parameters for K's strides only."""
    return bool(case.layout_k == case.layout_v)


@attncheck.kernel(
    **_SHARED,
    **compiling([*_COMPILED_IN, "quantised"], [], cases=100),
    accepts=[
        {
            "seq_q": 1,
            "page_layout": "hnd",
            "page_size": [2**n for n in range(10) if 2**n >= _LEAST],  # a page is a Triton tile
            "fp8": ["none", _FP8],
            "fp8_scale": "tensor",
        },
        _has_one_layout,
    ],
    # It also takes a cache of int8, but applies no scale to that.
    quantised=[None, dict.fromkeys("kv", attncheck.Quantised(_FP8, tokens=1))],
    arithmetic=attncheck.Arithmetic(
        prescaled=True,
        dequantised=True,
        rounded_sum=True,
        partials="input",
        normalised_weights=False,
    ),
    versions=versions_of("attention/pa_decode.py"),
)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    alibi_slopes: Tensor | None,
    seqlens_k: Tensor,
    max_seqlen_k: int,
    block_table: Tensor,
    page_layout: str,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    out: Tensor,
) -> None:
    if k.stride() != v.stride():
        raise attncheck.Unsupported("it reads V with K's strides")
    scales = [
        by_token[..., 0] if by_token is not None else torch.ones(1) if one is None else one[0, 0]
        for by_token, one in ((k_scales, k_descale), (v_scales, v_descale))
    ]
    compute_type = tl.float16 if q.dtype == torch.float16 else tl.bfloat16
    tensors = out[:, 0], q[:, 0], k, v, seqlens_k, block_table
    with indexing_scalars():
        _DECODE.paged_attention_decode(
            *tensors, scale, max_seqlen_k, compute_type, *scales, alibi_slopes=alibi_slopes
        )
