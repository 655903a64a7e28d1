"""SGLang's Triton kernels for extending a cached prefix by new tokens."""

from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.sglang.cache import (
    COMPILED_IN,
    SHARED,
    WHOLE_ROWS,
    by_token,
    factor,
    fits_the_tiles,
    fp8_cache,
    running_total,
    widened,
)
from attncheck.kernels.adapters.sglang.source import kernel_file, versions_of

extend_attention = kernel_file("extend_attention")

_EXTEND: dict[str, Any] = SHARED | {
    "compiles_for": [*COMPILED_IN, "gqa", "causal", "window_left", "window_right"],
    "versions": versions_of(extend_attention),
}
_FIELDS = {
    "layout_q": WHOLE_ROWS,
    "out_buffer": WHOLE_ROWS,
    "shared_kv": [False, True],
    "mask": ["none", "random", "document", "block"],
    "mask_dims": ["bqk", "qk", "bk", "bq", "k", "q"],
}
_ONLINE: dict[str, Any] = {
    "normalised_weights": False,
    "merged_splits": False,
    "fp8_weight_scale": 1,
    "fast_tanh": False,
}


def _is_an_extension(case: Any) -> bool:
    """The queries are the last keys, and one width bounds both sides unless the call is causal."""
    return not case.has_short_keys and (case.causal or case.window_left == case.window_right)


def _has_its_ranges_alone(case: Any) -> bool:
    """By the docstring, a custom mask or `is_causal=False` turns `block_boundaries` off.

    The server refuses them beside a window (`forward_extend` in triton_backend.py).
    """
    is_alone = case.mask == case.tree_mask == "none" and case.window_left is None
    return bool(case.bidirectional_ranges == "none" or (case.causal and is_alone))


@attncheck.kernel(
    **_EXTEND,
    accepts=[
        {**_FIELDS, **fp8_cache("kv", "qkv"), "bidirectional_ranges": ["none", "prefix"]},
        *(fits_the_tiles, _is_an_extension, _has_its_ranges_alone),
    ],
    compiles_with=["mask", "tree_mask", "bidirectional_ranges"],
    empty_lse=-torch.inf,
    # The new keys and values come apart from the cache, in 16 bits.
    arithmetic=attncheck.Arithmetic(**_ONLINE, dequantised=True),
)
def two_stages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    sink_logits: Tensor | None,
    mask: Tensor | None,
    tree_mask: Tensor | None,
    bidirectional_ranges: Tensor | None,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    block_table: Tensor,
    seqlens_k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    cache, lengths_q = by_token(k, v, block_table), cu_seqlens_q.diff()
    prefixes = seqlens_k - lengths_q
    new = cache.between(prefixes, seqlens_k)
    custom_mask, mask_indptr = _custom_mask(mask, tree_mask, causal, lengths_q, seqlens_k)
    boundaries = None
    if bidirectional_ranges is not None:  # from key 0, up to and without the second number
        boundaries = bidirectional_ranges[:, 0] + bidirectional_ranges.new_tensor([0, 1])
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    extend_attention.extend_attention_fwd(
        widened(q, q_descale),
        (cache.k[new].float() * factor(k_descale)).to(out.dtype),
        (cache.v[new].float() * factor(v_descale)).to(out.dtype),
        out,
        cache.k,
        cache.v,
        cu_seqlens_q.long(),
        *cache.first(prefixes),
        custom_mask,
        causal,
        mask_indptr,
        max_seqlen_q,
        factor(k_descale),
        factor(v_descale),
        sm_scale=scale * factor(q_descale),
        logit_cap=softcap or 0.0,
        skip_prefix_custom_mask=mask is None,
        sliding_window_size=-1 if window[0] is None else window[0],
        sinks=sink_logits,
        window_kv_offsets=torch.zeros_like(prefixes, dtype=torch.int64),
        lse_extend=lse,
        page_size=cache.page_size,
        bf16_dot=q_descale is None and k_descale is not None,
        block_boundaries=boundaries,
    )
    return out, lse.T


@attncheck.kernel(
    **_EXTEND,
    accepts=[{**_FIELDS, **fp8_cache("qkv")}, fits_the_tiles, _is_an_extension],
    compiles_with=["mask", "tree_mask"],
    empty_rows=False,  # unlike the kernel of two stages, it makes no promise for them
    batch_invariant="tokens",
    arithmetic=attncheck.Arithmetic(**_ONLINE),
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
    sink_logits: Tensor | None,
    mask: Tensor | None,
    tree_mask: Tensor | None,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    block_table: Tensor,
    seqlens_k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    cache, lengths_q = by_token(k, v, block_table), cu_seqlens_q.diff()
    custom_mask, mask_indptr = _custom_mask(mask, tree_mask, causal, lengths_q, seqlens_k)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    extend_attention.extend_attention_fwd_unified(
        widened(q, q_descale),
        out,
        cache.k,
        cache.v,
        factor(k_descale),
        factor(v_descale),
        cu_seqlens_q.long(),
        *cache.first(seqlens_k),
        seqlens_k - lengths_q,
        max_seqlen_q,
        custom_mask=custom_mask,
        mask_indptr=mask_indptr,
        sm_scale=scale * factor(q_descale),
        logit_cap=softcap or 0.0,
        is_causal=causal,
        sliding_window_size=-1 if window[0] is None else window[0],
        sinks=sink_logits,
        page_size=cache.page_size,
        lse=lse,
    )
    return out, lse.T


def _custom_mask(
    mask: Tensor | None, tree: Tensor | None, causal: bool, lengths_q: Tensor, lengths_k: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Return each sequence's mask rows, end to end, and their starts. They replace `causal`."""
    if mask is None and tree is None:
        return None, None
    starts = running_total(lengths_q.long() * lengths_k)
    rows = torch.arange(int(lengths_q.max()), device=starts.device)[:, None]
    keys = torch.arange(int(lengths_k.max()), device=starts.device)
    lengths_q, lengths_k = lengths_q.view(-1, 1, 1), lengths_k.view(-1, 1, 1)
    drafts = keys - (lengths_k - lengths_q)
    visible = in_use = (rows < lengths_q) & (keys < lengths_k)
    if causal:
        visible = visible & (drafts <= rows)
    if mask is not None:
        visible = visible & mask[:, 0]
    if tree is not None:
        visible = visible & ((drafts < 0) | tree.take_along_dim(drafts.clamp(0, len(rows) - 1), 2))
    return visible[in_use], starts
