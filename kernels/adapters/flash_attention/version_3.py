"""FlashAttention 3, through its dense, varlen and KV-cache functions."""

import contextlib
import importlib.metadata
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import flash_attn_interface
import torch
from torch import Tensor

import attncheck

# The library's checks for combinations that it does not have. Any other error is a failure.
_REFUSALS = (
    "head_size should be a multiple of 16",  # in FP8
    "This flash attention build does not support",
)


def _version() -> str:
    try:
        return importlib.metadata.version("flash-attn-3")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


@attncheck.kernel(
    layout="bshd",
    head_dims=range(8, 257, 8),
    gradients=["q", "k", "v"],
    accepts={
        "varlen": ["none", "packed", "padded"],
        "paging": ["none", "block_table"],
        "num_splits": range(1, 129),
        "fp8": ["none", "e4m3fn"],
    },
    arithmetic=attncheck.Arithmetic(fp8_weight_scale=256, normalised_weights=False),
    deterministic="forward",
    devices="cuda",
    versions={"flash-attn-3": _version()},
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    num_splits: int,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    options: dict[str, Any] = {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": tuple(-1 if side is None else side for side in window),
        "softcap": softcap or 0.0,
        "num_splits": num_splits,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }
    is_packed = cu_seqlens_q is not None
    if block_table is not None:
        if not is_packed and seqlens_q is not None and bool((seqlens_q != q.shape[1]).any()):
            raise attncheck.Unsupported("flash_attn_with_kvcache has no padded queries")
        with _declining():
            out, lse, *_ = flash_attn_interface.flash_attn_with_kvcache(
                *(each.detach() for each in (q, k, v)),
                cache_seqlens=seqlens_k,
                page_table=block_table,
                cu_seqlens_q=cu_seqlens_q,
                max_seqlen_q=max_seqlen_q if is_packed else None,
                return_softmax_lse=True,
                **options,
            )
        return _ForwardOnly.apply(out, q, k, v), lse  # type: ignore[no-untyped-call]

    function = flash_attn_interface.flash_attn_func
    if seqlens_k is not None:
        function = flash_attn_interface.flash_attn_varlen_func
        options |= {
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_k": cu_seqlens_k,
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_k": max_seqlen_k,
            "seqused_q": None if is_packed else seqlens_q,
            "seqused_k": None if is_packed else seqlens_k,
        }
    if "return_attn_probs" in inspect.signature(function).parameters:  # not in every release
        options["return_attn_probs"] = True
    with _declining():
        results = function(q, k, v, **options)
    return (results, None) if isinstance(results, Tensor) else (results[0], results[1])


@contextlib.contextmanager
def _declining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(refusal in str(error) for refusal in _REFUSALS):
            raise attncheck.Unsupported(str(error).partition("\n")[0]) from None
        raise


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise attncheck.Unsupported("FlashAttention 3 has no backward pass over a paged cache")
