"""Online-softmax attention in plain torch, with every feature of the contract.

It runs on any device, holds one tile of scores at a time in both passes, and rounds where
FlashAttention does. It shares no mask or softmax code with the reference.
"""

import torch
from torch import Tensor

from attncheck.kernels.contract import kernel
from attncheck.kernels.tiled import storage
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
    },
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
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)`. The arguments are those of `docs/kernels.md`.

    It finds the longest sequence itself, so it has no use for `max_seqlen_q` and `max_seqlen_k`.
    """
    queries = storage.locate(q, cu_seqlens_q, seq_starts_q, seqlens_q)
    if block_table is None and kv_indptr is None:
        keys = storage.locate(k, cu_seqlens_k, seq_starts_k, seqlens_k)
    else:
        if page_layout == "hnd":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        if kv_indptr is not None:
            assert kv_indices is not None
            assert kv_last_page_len is not None
            block_table, seqlens_k = storage.from_csr(kv_indptr, kv_indices, kv_last_page_len, k)
        assert block_table is not None
        assert seqlens_k is not None
        keys = storage.locate_pages(block_table, seqlens_k, page_size=k.shape[1])

    options = Options(
        weights_dtype=q.dtype,
        out_dtype=torch.bfloat16 if q.element_size() == 1 else q.dtype,
        lengths_q=queries.lengths,
        lengths_k=keys.lengths,
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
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
        num_splits=num_splits,
    )
    out, lse = OnlineSoftmax.apply(  # type: ignore[no-untyped-call]
        queries.load(q, q_descale),
        keys.load(k, k_descale, k_page_descale),
        keys.load(v, v_descale, v_page_descale),
        bias,
        sink_logits,
        options,
    )
    return queries.store(out, len(q)), queries.store_lse(lse, len(q))
