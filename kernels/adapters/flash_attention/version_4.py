"""FlashAttention 4, through `flash_attn_func` and `flash_attn_varlen_func` of `flash_attn.cute`."""

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import attncheck

os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # read on import

from flash_attn import cute

# The library's checks for combinations that it does not have. Any other error is a failure.
_REFUSALS = (
    r"Paged KV backward is not supported",
    r"Paged KV does not support irregular head dim",
    r"Non-TMA paged KV requires head dimensions divisible by 16",
    r"SM90 GQA backward requires head_dim == head_dim_v",
    r"SM90 \w+ WGMMA \(swapAB=\w+\) cannot tile",
    r"SM90 backward tiles .* bytes of shared memory",
    r"\(head_dim, head_dim_v\)=\(\d+, \d+\) is not supported on SM100",
    r"Learnable sink backward is supported on SM90 and SM100",
    r"Unsupported compute capability\. Supported: 9\.x",
)
_IS_SM100 = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (10, 11)
_DIMS = (*range(8, 129, 8), 192, 256) if _IS_SM100 else range(8, 257, 8)


def _version() -> str:
    """Return the installed version. `cute.__version__` looks up a name that the wheel lacks."""
    try:
        return importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return str(cute.__version__)


@attncheck.kernel(
    layout="bshd",
    head_dims=_DIMS,
    value_dims=[each for each in _DIMS if each != 192] if _IS_SM100 else _DIMS,
    strides="any",  # it copies what its kernels cannot read
    gradients=["q", "k", "v", "sink_logits"],
    accepts={
        "varlen": ["none", "packed", "padded", "strided"],
        "paging": ["none", "block_table"],
        "num_splits": range(1, 257) if _IS_SM100 else 1,
        "shared_kv": [False, True],
    },
    exempt=["padding"],  # its callers must keep the unused rows of a last page finite
    cuda_graphs=True,
    arithmetic=attncheck.Arithmetic(normalised_weights=False),
    devices="cuda",
    # The cap is a constant in the compiled code, and so is a stride of 0.
    compiles_for=[
        *("dtype", "head_dim", "value_dim", "group", "causal", "softcap", "sink_logits"),
        *("varlen", "paging", "layout_q", "layout_k", "layout_v", "layout_do"),
    ],
    compiles_with=["window_left", "window_right", "num_splits"],
    versions={"flash-attn-4": _version()},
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
    sink_logits: Tensor | None,
    num_splits: int,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seq_starts_q: Tensor | None,
    seq_starts_k: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": window,
        "softcap": softcap or 0.0,
        "num_splits": num_splits,
        "return_lse": True,
    }
    function = cute.flash_attn_func
    if seqlens_k is not None:
        function = cute.flash_attn_varlen_func
        if block_table is not None:
            cu_seqlens_k = None
        options |= {
            "cu_seqlens_q": cu_seqlens_q if seq_starts_q is None else _ended(seq_starts_q, q),
            "cu_seqlens_k": cu_seqlens_k if seq_starts_k is None else _ended(seq_starts_k, k),
            "seqused_q": seqlens_q if cu_seqlens_q is None else None,
            "seqused_k": seqlens_k if cu_seqlens_k is None else None,
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_k": max_seqlen_k,
            "page_table": block_table,
        }

    def call(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None = None) -> Any:
        return function(q, k, v, learnable_sink=sink, **options)

    sinks = [] if sink_logits is None else [sink_logits]
    out, lse = _Declining.apply(call, q, k, v, *sinks)  # type: ignore[no-untyped-call]
    return out, lse


def _ended(starts: Tensor, tokens: Tensor) -> Tensor:
    return torch.nn.functional.pad(starts, (0, 1), value=len(tokens))


@contextlib.contextmanager
def _declining() -> Iterator[None]:
    try:
        yield
    except (AssertionError, NotImplementedError, ValueError) as error:
        if any(re.match(refusal, str(error)) for refusal in _REFUSALS):
            raise attncheck.Unsupported(str(error)) from None
        raise


class _Declining(torch.autograd.Function):
    """The library's own two passes, wrapped so that a refusal in either can be caught."""

    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        wanted = any(ctx.needs_input_grad)
        ctx.inputs = [each.detach().requires_grad_(wanted) for each in inputs]
        with torch.enable_grad(), _declining():
            ctx.out, lse = call(*ctx.inputs)
        lse = lse.detach()
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return ctx.out.detach(), lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with _declining():
            return None, *torch.autograd.grad(ctx.out, ctx.inputs, gradients[0], retain_graph=True)
