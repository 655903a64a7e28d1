"""`torch.nn.attention.varlen.varlen_attn`, with what the installed torch's has."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import attncheck

# Torch 2.11 has no block_table or num_splits, and takes grouped heads without enable_gqa.
_PARAMETERS = {*inspect.signature(varlen_attn).parameters}
if torch.version.hip:  # it refuses any table, and any number of splits, even 1
    _PARAMETERS -= {"block_table", "num_splits"}


@attncheck.kernel(
    head_dims=range(8, 257, 8),
    gradients=["q", "k", "v"],
    accepts={
        "varlen": "packed",
        "paging": ["none", "block_table"] if "block_table" in _PARAMETERS else "none",
        "page_size": range(256, 2**16 + 1, 256),
        "num_splits": range(1, 129) if "num_splits" in _PARAMETERS else 1,
    },
    arithmetic=attncheck.Arithmetic(normalised_weights=False),
    devices="cuda",
    versions={"torch": torch.__version__},
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    num_splits: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqlens_k: Tensor,
    block_table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    left, right = (-1 if side is None else side for side in window)
    newer = {"enable_gqa": q.shape[-2] > k.shape[-2], "num_splits": num_splits}
    options: dict[str, Any] = {name: each for name, each in newer.items() if name in _PARAMETERS}
    operands = [q, k, v]
    if block_table is not None:
        options |= {"block_table": block_table, "seqused_k": seqlens_k}
        operands = [each.detach() for each in operands]
    options |= {"scale": scale, "window_size": (left, 0 if causal else right)}
    arguments: list[Any] = [*operands, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k]
    out, lse = varlen_attn(*arguments, return_aux=AuxRequest(lse=True), **options)
    if lse.ndim == 3:  # (B, H, longest) on ROCm, before AOTriton 0.12b
        in_use = torch.arange(lse.shape[2], device=lse.device) < cu_seqlens_q.diff()[:, None]
        lse = lse.transpose(0, 1)[:, in_use]
    if block_table is not None:
        out = _ForwardOnly.apply(out, q, k, v)  # type: ignore[no-untyped-call]
    return out, lse


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise attncheck.Unsupported("block_table is an inference-only parameter")
