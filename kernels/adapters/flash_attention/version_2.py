"""FlashAttention 2, through its dense, varlen and KV-cache functions."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import flash_attn
import torch
from torch import Tensor

import attncheck

# The library's checks for combinations that it does not have. Any other error is a failure.
_REFUSALS = ("Softcapping does not support dropout", "This flash attention build does not support")

# On ROCm the kernels may be Triton's: the library's own, or later AITER's.
_INTERFACE = sys.modules.get("flash_attn.flash_attn_interface")
_IS_TRITON = bool(getattr(_INTERFACE, "USE_TRITON_ROCM", False))
_IS_OWN_TRITON = _IS_TRITON and "aiter" not in vars(_INTERFACE)["flash_attn_gpu"].__name__


def _accepts() -> dict[str, Any]:
    accepts = {
        "varlen": ["none", "packed", "padded"],
        "paging": ["none", "block_table"],
        "page_size": range(256, 2**16 + 1, 256),
        "num_splits": range(1, 129),
    }
    narrower: dict[str, Any] = {}
    if _IS_TRITON:  # AITER's kernels refuse these, and the library's own ignore them
        narrower |= {"softcap": "none", "paging": "none", "num_splits": 1}
    if _IS_OWN_TRITON:  # they ignore the window too, and dropout's seed
        narrower |= {"window_left": "none", "window_right": "none", "dropout_p": 0}
    return accepts | narrower


@attncheck.kernel(
    layout="bshd",
    head_dims=range(1, 257),
    gradients=["q", "k", "v"],
    accepts=_accepts(),
    deterministic="forward",
    arithmetic=attncheck.Arithmetic(normalised_weights=False),
    devices="cuda",
    versions={
        "flash-attn": flash_attn.__version__,
        **({"flash-attn-backend": "triton"} if _IS_TRITON else {}),
    },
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
    alibi_slopes: Tensor | None,
    dropout_p: float,
    seed: int,
    num_splits: int,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    left, right = (-1 if side is None else side for side in window)
    options: dict[str, Any] = {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": (left, right),
        "softcap": softcap or 0.0,
        "alibi_slopes": alibi_slopes,
    }
    # Under dropout, asking for the LSE selects a debugging kernel that stores every weight.
    training = {"dropout_p": dropout_p, "return_attn_probs": not dropout_p}
    is_cache = cu_seqlens_q is None and (seqlens_k is not None or num_splits > 1)
    with _declining(), _seeded(q.device, seed if dropout_p else None):
        if is_cache:
            if dropout_p:
                raise attncheck.Unsupported("flash_attn_with_kvcache has no dropout")
            if seqlens_q is not None and bool((seqlens_q != q.shape[1]).any()):
                raise attncheck.Unsupported("flash_attn_with_kvcache has no padded queries")
            results = flash_attn.flash_attn_with_kvcache(
                *(each.detach() for each in (q, k, v)),
                cache_seqlens=seqlens_k,
                block_table=block_table,
                num_splits=num_splits,
                return_softmax_lse=True,
                **options,
            )
        elif cu_seqlens_q is not None:
            if num_splits > 1:
                raise attncheck.Unsupported("flash_attn_varlen_func has no num_splits")
            lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
            results = flash_attn.flash_attn_varlen_func(
                q, k, v, *lengths, block_table=block_table, **training, **options
            )
        else:
            results = flash_attn.flash_attn_func(q, k, v, **training, **options)
    out, lse = (results, None) if dropout_p else results[:2]
    if _IS_OWN_TRITON and cu_seqlens_q is not None and lse is not None:
        lse = lse.T
    if is_cache or block_table is not None:
        out = _ForwardOnly.apply(out.detach(), q, k, v)  # type: ignore[no-untyped-call]
    if alibi_slopes is not None and (causal or right == 0) and not 0 <= left < max_seqlen_k:
        # The causal kernel adds slope * j, which shifts each row's LSE. Taking the shift off
        # again would leave the rounding error of the larger number.
        lse = None
    return out, lse


@contextlib.contextmanager
def _declining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith(_REFUSALS):
            raise attncheck.Unsupported(str(error).partition("\n")[0]) from None
        raise


def _seeded(device: torch.device, seed: int | None) -> contextlib.ExitStack:
    """Seed the device's own generator, and return a context that puts it back on exit."""
    restore = contextlib.ExitStack()
    if seed is not None:
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return restore


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise attncheck.Unsupported("FlashAttention 2 has no backward pass over a KV cache")
