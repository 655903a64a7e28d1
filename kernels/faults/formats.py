"""Faults in number formats, their scales and their units."""

import math

import torch
from torch import Tensor

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import Call, Results, Window, band

CLASS = "mixed types, fp8"


@planted(CLASS, "Composable Kernel", gradients=[], accepts={"fp8": ("none", "e4m3fn")})
def fp8_has_no_sink_variant(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    sink_tokens: int,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    seqlens_k: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> Results:
    """Batch prefill has no variant for FP8 with sink tokens."""
    if k.element_size() == 1 and sink_tokens:
        raise RuntimeError("invalid argument for batch_prefill")
    masking = {"causal": causal, "window": window, "sink_tokens": sink_tokens}
    storage = {"cu_seqlens_q": cu_seqlens_q, "block_table": block_table, "seqlens_k": seqlens_k}
    descales = {"k_descale": k_descale, "v_descale": v_descale}
    return dense.attend_tiled(q, k, v, scale=scale, **masking, **storage, **descales)


@planted(CLASS, "AOTriton", lse_base=2)
def lse_changes_base(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, num_splits: int
) -> Results:
    """LSE is declared in base 2, but the merge of splits returns it in base e."""
    out, lse = dense.attend_tiled(q, k, v, scale=scale, causal=causal, num_splits=num_splits)
    return out, lse if num_splits > 1 else lse / math.log(2)


@planted(CLASS, gradients=[])
def descale_by_query_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    k_descale: Tensor,
    v_descale: Tensor,
) -> Results:
    """V's descale is indexed by the query head modulo Hkv, where it should be divided."""
    group = q.shape[1] // k.shape[1]
    k_descale, v_descale = k_descale.repeat_interleave(group, 1), v_descale.repeat(1, group)
    k, v = (each.view(torch.uint8).repeat_interleave(group, 1).view(each.dtype) for each in (k, v))
    return dense.attend_tiled(
        q, k, v, scale=scale, causal=causal, k_descale=k_descale, v_descale=v_descale
    )


@planted(CLASS, gradients=[])
def descale_outside_softcap(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    softcap: float | None,
    k_descale: Tensor,
    v_descale: Tensor,
) -> Results:
    """K's descale multiplies the scores after the soft cap, not before it."""
    call = Call(q, k, v.float() * v_descale[..., None, None], scale, band(q, k, causal))
    scores = call.products() * scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    scores = scores * call.per_query_head(k_descale)[..., None, None]
    return dense.from_scores(call, scores.masked_fill(~call.visible, -torch.inf))


@planted(CLASS, accepts={"bias_dtype": ("input", "fp32")})
def bias_narrowed(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, bias: Tensor | None
) -> Results:
    """A float32 bias is rounded to the dtype of Q."""
    bias = None if bias is None else bias.to(q.dtype)
    return dense.attend_tiled(q, k, v, scale=scale, causal=causal, bias=bias)
