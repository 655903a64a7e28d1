"""Online-softmax attention in plain torch, with every feature of the contract.

It runs on any device, holds one tile of scores at a time in both passes, and rounds where
FlashAttention does. It shares no mask or softmax code with the reference.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import kernel
from attncheck.kernels.keywords import CLAIMABLE
from attncheck.kernels.tiled import codes, storage
from attncheck.kernels.tiled.operands import Operand, Rotary
from attncheck.kernels.tiled.passes import OnlineSoftmax
from attncheck.kernels.tiled.scores import Options
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.fields import MAX_HEAD_DIM, PAGINGS, VARLENS
from attncheck.reference.formats import DTYPES, FP8_FORMATS
from attncheck.reference.tensors import DIFFERENTIABLE


@kernel(
    name="tiled",
    dtypes=DTYPES,
    head_dims=range(1, MAX_HEAD_DIM + 1),
    value_dims=range(1, MAX_HEAD_DIM + 1),
    strides="any",
    gradients=DIFFERENTIABLE,
    lse_gradient=True,
    empty_lse=-torch.inf,
    deterministic="forward",
    arithmetic=Arithmetic(
        fast_exp=False,
        fast_tanh=False,
        fp8_accumulator_bits=23,
        normalised_weights=False,
        drifting_sums=False,
    ),
    accepts={
        "varlen": VARLENS,
        "paging": PAGINGS,
        "fp8": ("none", *FP8_FORMATS),
        "fp8_operands": ("kv", "qkv", "k", "v", "q", "qk", "qv"),
        "shared_kv": (False, True),
        "bias_dtype": ("input", *DTYPES),
        "rotary_dtype": ("fp32", "input"),
    },
    claims=[*CLAIMABLE],
    padded_slots=True,
)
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
    seed: int = 0,
    num_splits: int = 1,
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
    quantised: Mapping[str, codes.Record] | None = None,
    q_scales: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    q_zero_points: Tensor | None = None,
    k_zero_points: Tensor | None = None,
    v_zero_points: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_descale: Tensor | None = None,
    return_max_logit: bool = False,
    dout: Tensor | None = None,
    dout_descale: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_interleave: int = 1,
    cp_seqlens_k: Tensor | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Return `(out, lse)`. The arguments are those of `docs/features.md` and `docs/serving.md`.

    It finds the longest sequence itself, so it has no use for `max_seqlen_q` and `max_seqlen_k`.
    `mask_mod` and `score_mod` get indices that broadcast to a tile of scores. With
    `batch_invariant` it adds in one fixed order, and slowly.
    """
    if v.shape[:-1] < k.shape[:-1]:
        raise ValueError(f"v is {(*v.shape,)}, and has fewer rows than k, which is {(*k.shape,)}")
    records = quantised or {}
    queries = storage.locate(q, cu_seqlens_q, seq_starts_q, seqlens_q)
    if block_table is None and kv_indptr is None:
        keys = storage.locate(k, cu_seqlens_k, seq_starts_k, seqlens_k)
    else:
        page_size = k.shape[1 + (page_layout == "hnd")]
        if kv_indptr is not None:
            assert kv_indices is not None
            assert kv_last_page_len is not None
            csr = kv_indptr, kv_indices, kv_last_page_len
            block_table, seqlens_k = storage.from_csr(*csr, page_size)
        assert block_table is not None
        assert seqlens_k is not None
        keys = storage.locate_pages(block_table, seqlens_k, page_size, page_layout)
    of_q = Operand(q, queries, q_descale, None, records.get("q"), q_scales, q_zero_points)
    of_k = Operand(k, keys, k_descale, k_page_descale, records.get("k"), k_scales, k_zero_points)
    of_v = Operand(v, keys, v_descale, v_page_descale, records.get("v"), v_scales, v_zero_points)

    dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    out_dtype = out_dtype or (dtype if out is None else out.dtype)
    whole_lengths = (
        cp_seqlens_k.long() if cp_seqlens_k is not None and cp_world_size > 1 else keys.lengths
    )
    prefix, ranks = whole_lengths - queries.lengths, (cp_world_size, cp_rank, cp_interleave)
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, dtype)
    if k_new is not None and v_new is not None:
        new_k, new_v = (queries.gather(each).float() for each in (k_new, v_new))
        slots = storage.new_slots(queries, prefix, new_k.shape[2], ranks)
        of_k.append(rotary.turn(new_k, prefix), *slots)
        if not of_k.holds(of_v):
            of_v.append(new_v, *slots)
    real_q, real_k = rotary.turn(of_q.load(), prefix * (align == "bottom_right")), of_k.load()
    real_v = real_k[..., : of_v.channels] if of_v.record and of_k.holds(of_v) else of_v.load()

    options = Options(
        weights_dtype=dtype if "q" in records else q.dtype,
        out_dtype=torch.float32 if out_dtype.itemsize == 1 else out_dtype,
        lengths_q=queries.lengths,
        lengths_k=keys.lengths,
        scale=real_q.shape[-1] ** -0.5 if scale is None else scale,
        bottom_right=align == "bottom_right",
        left=window[0],
        right=0 if causal else window[1],
        sink_tokens=sink_tokens,
        softcap=softcap,
        mask=mask,
        topk_indices=topk_indices,
        alibi_slopes=alibi_slopes,
        dropout_p=dropout_p,
        seed=seed,
        num_splits=1 if batch_invariant else num_splits,
        chunk=attention_chunk,
        ranges=bidirectional_ranges,
        tree_mask=tree_mask,
        block_mask=block_mask,
        block_shape=block_shape,
        mask_mod=mask_mod,
        score_mod=score_mod,
        whole_lengths_k=whole_lengths,
        ranks=ranks,
        batch_invariant=batch_invariant,
    )
    real = [real_q, real_k, real_v]
    real = real if dout is None else [each.detach().requires_grad_() for each in real]
    with torch.set_grad_enabled(torch.is_grad_enabled() or dout is not None):
        dense, lse, largest = OnlineSoftmax.apply(  # type: ignore[no-untyped-call]
            *real, bias, sink_logits, options
        )
        result = queries.store(dense, len(q))
    results = {"out": result, "lse": queries.store_lse(lse, len(q))}
    if out_dtype.itemsize == 1:
        results["out"] = codes.to_fp8(
            result if out_descale is None else result / out_descale, out_dtype
        )
    if out is not None:
        results["out"] = out.copy_(results["out"])
    if return_max_logit:
        results["max_logit"] = queries.store_lse(largest, len(q))
    if dout is None:
        return (*results.values(),)
    real_dout = dout.float() * (1 if dout_descale is None else dout_descale)
    dq, dk, dv = torch.autograd.grad(result, real, real_dout.to(result.dtype))
    if of_k.holds(of_v):
        dk[..., : dv.shape[3]] += dv
    for name, operand, gradient in (("dq", of_q, dq), ("dk", of_k, dk), ("dv", of_v, dv)):
        results[name] = operand.tokens.like(operand.stored, gradient.to(dtype))
    return {name: each.detach() for name, each in results.items()}
