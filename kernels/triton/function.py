"""The public function: it checks its arguments, and turns them into a plan."""

import contextlib

import torch
from torch import Tensor

from attncheck.kernels.triton import hardware, serving, storage, writing
from attncheck.kernels.triton.arguments import Call, Sizes, operand, vectorised
from attncheck.kernels.triton.checks import Optionals, check_operands, require
from attncheck.kernels.triton.launch import Attention, Plan
from attncheck.kernels.triton.numbers import INTERPRETED
from attncheck.kernels.triton.variants import MAX_LENGTH, Needs

# A smaller scale, times the descales of FP8, could become 0, which only the general form takes.
_LEAST_PLAIN_SCALE = 2.0**-20


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] = (None, None),
    sink_tokens: int = 0,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    topk_indices: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    num_splits: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    seq_starts_q: Tensor | None = None,
    seq_starts_k: Tensor | None = None,
    block_table: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    kv_last_page_len: Tensor | None = None,
    page_layout: str = "nhd",
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    k_page_descale: Tensor | None = None,
    v_page_descale: Tensor | None = None,
    attention_chunk: int | None = None,
    bidirectional_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_shape: tuple[int, int] | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)`. The arguments are those of `docs/kernels.md` and `docs/serving.md`.

    Without `seed`, dropout draws one from torch's generator. Without `num_splits`, the keys are
    split as far as it takes to fill the GPU. Lengths, page numbers and indices are trusted.
    `k_new` and `v_new` are written into `k` and `v` in place.
    """
    require(align in ("bottom_right", "top_left"), "align must be bottom_right or top_left")
    require(page_layout in ("nhd", "hnd"), "page_layout must be nhd or hnd")
    require(0 <= dropout_p < 1, "dropout_p must be at least 0 and under 1")
    require(softcap is None or 0 < softcap < torch.inf, "softcap must be finite and above 0")
    require(num_splits is None or num_splits > 0, "num_splits must be at least 1, or None")
    require(
        min(sink_tokens, *(n or 0 for n in window)) >= 0,
        "window and sink_tokens cannot be negative; None is unbounded",
    )
    require(q.is_cuda or bool(INTERPRETED), "q must be on a GPU, unless TRITON_INTERPRET=1 is set")
    require(q.device == k.device == v.device, "q, k and v must be on one device")

    queries = storage.stored("q", q, cu_seqlens_q, seq_starts_q, seqlens_q, max_seqlen_q)
    page_size = 0
    if block_table is None and kv_indptr is None and kv_indices is None:
        keys = storage.stored("k", k, cu_seqlens_k, seq_starts_k, seqlens_k, max_seqlen_k)
    else:
        require(k.dim() == v.dim() == 4, "with paging, k and v must be 4-D pools")
        if page_layout == "nhd":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        page_size = k.shape[2]
        if block_table is not None:
            keys = storage.block_table(block_table, seqlens_k, page_size)
        else:
            keys = storage.csr(kv_indptr, kv_indices, kv_last_page_len, seqlens_k, page_size)
        if any(each is not None for each in (max_seqlen_k, mask, bias, block_mask)):
            keys = storage.exactly_bounded(keys, max_seqlen_k)
    device = hardware.of(q.device)
    by_token = k_scales is not None or v_scales is not None
    check_operands(q, k, v, device, has_scales=by_token)
    require(queries.count == keys.count, "q and k must have the same number of sequences")
    batch, heads_q, heads_kv = queries.count, q.shape[1], k.shape[1]

    scores = (batch, heads_q, queries.longest, keys.longest)
    optional = Optionals(q.device)
    if mask is not None:
        require(mask.dtype == torch.bool, "mask must be bool; pass an additive one as bias")
        mask = optional.fitted("mask", mask, scores).view(torch.uint8)
    if bias is not None:
        require(bias.is_floating_point(), "bias is added to the scores; pass a bool one as mask")
        bias = optional.fitted("bias", bias, scores).float()
    if topk_indices is not None:
        shape = (batch, heads_kv, queries.longest, None)
        topk_indices = optional.fitted("topk_indices", topk_indices, shape).int()
        require(topk_indices.shape[3] > 0, "topk_indices must have at least one column")
    if sink_logits is not None:
        sink_logits = optional.vector("sink_logits", sink_logits, torch.float32, heads_q)
    if dropout_p and seed is None:
        seed = int(torch.randint(2**62, ()))

    shared_kv, eight_bits = _starts_with(k, v), k.element_size() == 1
    fp8 = eight_bits and not by_token
    by_page = k_page_descale is not None or v_page_descale is not None
    has_descales = by_page or k_descale is not None or v_descale is not None
    require(not (by_token and has_descales), "give descales, or k_scales and v_scales, not both")
    require(bool(page_size) or not by_page, "page descales need paging")
    require(q_descale is None or q.element_size() == 1, "q_descale is for an FP8 q")
    descales = optional.descales(fp8, (batch, heads_kv), q=q_descale, k=k_descale, v=v_descale)
    scales = optional.descales(
        fp8 and by_page, (len(k), heads_kv), k_page=k_page_descale, v_page=v_page_descale
    )
    k_by, v_by = scales.get("k_page"), scales.get("v_page")
    if by_token:
        is_nhd = bool(page_size) and page_layout == "nhd"
        k_by, v_by = serving.token_scales(optional, k, k_scales, v_scales, is_nhd, shared_kv)
    masks = serving.masks(
        optional, scores, attention_chunk, bidirectional_ranges, tree_mask, block_mask, block_shape
    )
    new = serving.new_tokens(optional, q, k, v, k_new, v_new)
    rotary = serving.rotary(optional, q, rotary_cos, rotary_sin, rotary_interleaved)
    if rotary and keys.lengths is None and queries.lengths is None:
        ends_with_keys = new is not None or align == "bottom_right"
        reach = max(keys.longest * ends_with_keys, queries.longest * (align == "top_left"))
        require(len(rotary.cos) >= reach, f"rotary_cos and rotary_sin need {reach} positions")

    scale = float(q.shape[-1] ** -0.5 if scale is None else scale)
    extras = (mask, bias, topk_indices, alibi_slopes, softcap, by_page or None, dropout_p or None)
    needs = Needs(
        architecture=device.architecture,
        head_dim=q.shape[-1],
        value_dim=v.shape[-1],
        rows=queries.longest * heads_q // heads_kv,
        fp32=q.dtype == torch.float32,
        eight_bits=eight_bits,
        token_scales=by_token,
        general=scale < _LEAST_PLAIN_SCALE or any(each is not None for each in extras),
        structured=bool(masks.sizes),
        paged=bool(page_size),
        shared_kv=shared_kv,
    )
    left, right = window[0], 0 if causal else window[1]
    sizes = Sizes(
        heads_kv=heads_kv,
        group=heads_q // heads_kv,
        rows_per_token=heads_q // heads_kv,
        max_q=queries.longest,
        max_k=keys.longest,
        left=MAX_LENGTH if left is None else min(left, MAX_LENGTH),
        right=MAX_LENGTH if right is None else min(right, MAX_LENGTH),
        sink_tokens=min(sink_tokens, MAX_LENGTH),
        bottom_right=align == "bottom_right",
        splits=num_splits or 0,
        page_size=page_size,
        topk=0 if topk_indices is None else topk_indices.shape[3],
        drop_below=round(dropout_p * 2**24),
        seed_low=(seed or 0) % 2**31,
        seed_high=((seed or 0) >> 31) % 2**31,
        has_starts_q=queries.starts is not None,
        has_starts_k=keys.starts is not None,
        has_lengths_q=queries.lengths is not None,
        has_lengths_k=keys.lengths is not None,
        has_sink_logits=sink_logits is not None,
        has_mask=mask is not None,
        has_bias=bias is not None,
        has_alibi=alibi_slopes is not None,
        has_page_descales=by_page,
        **masks.sizes,
    )
    places = writing.Places(
        starts_q=optional.vector("the starts of q", queries.starts, torch.int32),
        starts_k=optional.vector("the starts of k", keys.starts, torch.int32),
        lengths_q=optional.vector("the lengths of q", queries.lengths, torch.int32),
        lengths_k=optional.vector("the lengths of k", keys.lengths, torch.int32),
        pages=optional.vector("the page table", keys.pages, torch.int32),
    )
    slopes = optional.vector("alibi_slopes", alibi_slopes, torch.float32, heads_q)

    given_q = q
    if new or rotary:  # this comes after the checks, and before any copy of the cache
        writer = writing.Writer(places, sizes, batch, optional)
        with _on(q.device):
            if rotary:
                q = writer.turned(q, rotary)
            if new:
                writer.append(new[0], k, descales.get("k"), k_by, rotary)
            if new and not shared_kv:
                writer.append(new[1], v, descales.get("v"), v_by, None)
    q, k, v = map(vectorised, (q, k, v))
    call = Call(
        operand(q),
        operand(k),
        operand(v),
        *places,
        topk_indices=optional.matrix(topk_indices, torch.int32),
        mask=optional.matrix(mask, torch.uint8),
        ranges=optional.matrix(masks.ranges, torch.int32),
        tree_mask=optional.matrix(masks.tree, torch.uint8),
        block_mask=optional.matrix(masks.blocks, torch.uint8),
        bias=optional.matrix(bias, torch.float32),
        alibi_slopes=slopes,
        sink_logits=optional.vector("sink_logits", sink_logits, torch.float32),
        qk_descale=optional.matrix(descales["q"] * descales["k"] if fp8 else None, torch.float32),
        v_descale=optional.matrix(descales.get("v"), torch.float32),
        k_scales=optional.matrix(k_by, torch.float32),
        v_scales=optional.matrix(v_by, torch.float32),
        scale=scale,
        softcap=float(softcap or 0),
        dropout_scale=1 / (1 - float(dropout_p)),
    )
    has_gaps = queries.lengths is not None or (keys.lengths is not None and not page_size)
    plan = Plan(call, sizes, needs, batch, device.processors, has_gaps, bool(new or rotary))
    q = given_q if rotary else q  # so that a backward pass is refused, and not cut off unnoticed
    with _on(q.device):
        out, lse = Attention.apply(q, k, v, bias, sink_logits, plan)  # type: ignore[no-untyped-call]
    return out, lse


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _starts_with(k: Tensor, v: Tensor) -> bool:
    """Return whether V is a view of K's first columns."""
    return (v.data_ptr(), v.stride()) == (k.data_ptr(), k.stride()) and v.shape[-1] <= k.shape[-1]
