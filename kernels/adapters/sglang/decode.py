"""SGLang's Triton kernels for decoding, which split the keys and merge the parts."""

import importlib
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.checkout import INTERPRETED
from attncheck.kernels.adapters.sglang.cache import (
    COMPILED_IN,
    SHARED,
    WHOLE_ROWS,
    by_token,
    factor,
    fits_the_tiles,
    fp8_cache,
    widened,
)
from attncheck.kernels.adapters.sglang.source import kernel_file, versions_of

decode_attention = kernel_file("decode_attention")
current_arch = importlib.import_module("sglang.kernels.arch").current_arch

_USUAL_SPLITS = 8  # the server's default for the most that a sequence may have
_MANY_SPLITS = 64  # a step of larger limits, under which one program may take several splits

_DECODE: dict[str, Any] = SHARED | {
    "empty_rows": False,  # the server pads a batch with sequences of one key
    "versions": versions_of(decode_attention),
}
_ONE_QUERY = {"seq_q": 1, "num_splits": range(1, 257), "out_buffer": WHOLE_ROWS}
_GROUPED: dict[str, Any] = _DECODE | {
    "compiles_for": [*COMPILED_IN, "heads_q", "heads_kv"],
    "arithmetic": attncheck.Arithmetic(
        normalised_weights=False, fp8_weight_scale=1, fast_tanh=False
    ),
}


@attncheck.kernel(
    **_GROUPED, accepts=[{**_ONE_QUERY, **fp8_cache("qkv"), "gqa": True}, fits_the_tiles]
)
def grouped(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    softcap: float | None,
    sink_logits: Tensor | None,
    num_splits: int,
    block_table: Tensor,
    seqlens_k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    scales = scale * factor(q_descale), factor(k_descale), factor(v_descale)
    operands = widened(q, q_descale), k, v, out, block_table, seqlens_k
    return _decode(*operands, num_splits, scales, softcap, sink_logits)


@attncheck.kernel(
    **_DECODE,
    gqa=False,
    accepts=[{**_ONE_QUERY, **fp8_cache("kv")}, fits_the_tiles],
    compiles_for=COMPILED_IN,
    # It uses no matrix unit. Each product of Q and K is rounded to 16 bits, which errs as a
    # prescaled operand does.
    arithmetic=attncheck.Arithmetic(weights="fp32", prescaled=True, fast_tanh=False),
)
def ungrouped(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    softcap: float | None,
    sink_logits: Tensor | None,
    num_splits: int,
    block_table: Tensor,
    seqlens_k: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    scales = scale, factor(k_descale), factor(v_descale)
    return _decode(q, k, v, out, block_table, seqlens_k, num_splits, scales, softcap, sink_logits)


@attncheck.kernel(
    **_GROUPED | {"head_dims": [288, 576], "value_dims": [256, 512]},
    accepts=[
        {**_ONE_QUERY, **fp8_cache("qkv"), "gqa": True, "heads_kv": 1, "shared_kv": True},
        lambda case: (case.head_dim, case.value_dim) in ((288, 256), (576, 512)),
    ],
)
def latent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    softcap: float | None,
    sink_logits: Tensor | None,
    num_splits: int,
    block_table: Tensor,
    seqlens_k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    scales = scale * factor(q_descale), factor(k_descale), factor(v_descale)
    operands = widened(q, q_descale), k, v, out, block_table, seqlens_k
    return _decode(*operands, num_splits, scales, softcap, sink_logits, has_mla=True)


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    block_table: Tensor,
    seqlens_k: Tensor,
    splits: int,
    scales: tuple[float, float, float],
    softcap: float | None,
    sinks: Tensor | None,
    *,
    has_mla: bool = False,
) -> tuple[Tensor, Tensor]:
    cache, rows = by_token(k, v, block_table), (q.shape[0], q.shape[2])
    most = _USUAL_SPLITS if splits <= _USUAL_SPLITS else -(-splits // _MANY_SPLITS) * _MANY_SPLITS
    lse = q.new_empty(rows, dtype=torch.float32)
    decode_attention.decode_attention_fwd(
        q[:, 0],
        cache.k,
        cache.v,
        out[:, 0],
        *cache.first(seqlens_k),
        lse.new_empty(*rows, most, v.shape[3]),
        lse.new_empty(*rows, most),
        seqlens_k.new_full(rows[:1], splits),
        most,
        *scales,
        logit_cap=softcap or 0.0,
        sinks=sinks,
        has_mla=has_mla,
        use_pdl=current_arch().supports_pdl and not INTERPRETED,
        page_size=cache.page_size,
        lse_out=lse,
    )
    # Its LSE is that of the keys alone.
    return out, (lse if sinks is None else lse.logaddexp(sinks))[..., None]
