"""AITER's MHA in Triton, dense and packed, with its own kernels and with those for FlashAttention.

Without an AMD GPU these are its algorithms on another compiler back end, and no AMD result.
"""

from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.aiter.triton_files import load, versions_of
from attncheck.kernels.adapters.checkout import INTERPRETED, TRITON_DEVICES, TRITON_DTYPES
from attncheck.kernels.adapters.rocm_triton import DEFAULT_MATMUL, compiling, has_faulty_assembler

_MHA = load("mha")
_POWERS = (16, 32, 64, 128, 256)
_SHARED: dict[str, Any] = {
    "layout": "bshd",
    "dtypes": [*TRITON_DTYPES, "fp32"],
    "head_dims": range(8, 257),
    "deterministic": "forward",
    "arithmetic": attncheck.Arithmetic(matmul=DEFAULT_MATMUL, normalised_weights=False),
    "devices": TRITON_DEVICES,
}
_COMPILED_IN = [
    "dtype",
    "head_dim",
    "value_dim",
    "heads_q",
    "heads_kv",
    "causal",
    "varlen",
    "alibi",
]
NEEDS = {"flash": "a GPU, since it asserts that its tensors are on one"} if INTERPRETED else {}


def _has_whole_parts(case: Any) -> bool:
    """`_flash_attn_forward` asserts that V's dim and the rest of Q's are powers of two."""
    rest = case.head_dim - case.value_dim
    if rest and case.grad and has_faulty_assembler():
        return False
    return not rest or (rest in _POWERS and case.value_dim in _POWERS)


@attncheck.kernel(
    **_SHARED,
    **compiling([*_COMPILED_IN, "window_left", "sink_logits"], [], cases=150),
    value_dims=range(8, 257),
    gradients=["q", "k", "v", "sink_logits"],
    # `_flash_attn_forward` refuses a right bound.
    accepts=[{"varlen": ["none", "packed"], "window_right": "none"}, _has_whole_parts],
    versions=versions_of("attention/mha.py", "attention/mha_onekernel_bwd.py"),
)
def mha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    alibi_slopes: Tensor | None,
    sink_logits: Tensor | None,
    dropout_p: float,
    seed: int,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> tuple[Tensor, Tensor]:
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = {"softmax_scale": scale, "causal": causal, "sink": sink_logits}
    with torch.random.fork_rng(devices=[]):  # it draws its seed on the CPU
        torch.default_generator.manual_seed(seed)
        out, lse = _call(
            "default", (q, k, v), lengths, (window[0], None), alibi_slopes, dropout_p, options
        )
    return out, lse if cu_seqlens_q is None else lse.T


@attncheck.kernel(
    **_SHARED,
    **compiling([*_COMPILED_IN, "window_left", "window_right", "scale"], [], cases=48),
    cases_per_shape=6,  # its forward kernel is compiled for each shape
    gradients=["q", "k", "v"],
    accepts={"varlen": ["none", "packed"]},
    versions=versions_of("attention/mha.py", "flash_attn_triton_amd/*.py"),
)
def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> tuple[Tensor, Tensor]:
    """It claims no dropout, since its seed is a constant."""
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = {"softmax_scale": scale, "causal": causal}
    return _call("dao_ai", (q, k, v), lengths, window, alibi_slopes, 0.0, options)


def _call(
    implementation: str,
    operands: tuple[Tensor, Tensor, Tensor],
    lengths: tuple[Tensor | None, Tensor | None, int, int],
    window: tuple[int | None, int | None],
    slopes: Tensor | None,
    dropout_p: float,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    _MHA.mha_set_impl(implementation)  # it stays, since the backward pass reads it again
    batch = len(operands[0]) if lengths[0] is None else len(lengths[0]) - 1
    options = options | {
        "window_size": tuple(-1 if side is None else side for side in window),
        "alibi_slopes": None if slopes is None else slopes.expand(batch, -1),
        "dropout_p": dropout_p,
        "return_lse": True,
    }
    if lengths[0] is None:
        out, lse = _MHA.flash_attn_func(*operands, **options)
    else:
        out, lse = _MHA.flash_attn_varlen_func(*operands, *lengths, **options)
    return out, lse
