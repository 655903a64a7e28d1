"""Kernels with quantised caches, and one that quantises its own operands."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import diagonals
from attncheck.kernels.sound.serving import dense
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.quantisation.record import Quantised

_ROWS, _ZEROED = Quantised("int8", tokens=1), Quantised("int4", tokens=1, zero_point=True)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
BY_TOKEN: dict[str, Any] = {"quantised": {"k": _ROWS, "v": _ROWS}}
MICROSCALED: dict[str, Any] = {
    "quantised": [f"kv:{each}" for each in ("mxfp4", "mxfp8", "nvfp4", "int4:1x32")],
    "arithmetic": Arithmetic(dequantised=True),
}
LATENT: dict[str, Any] = {
    "quantised": {"k": Quantised("mla656")},
    "head_dims": [576],
    "value_dims": [512],
    "dtypes": ["bf16"],
    "accepts": {"shared_kv": True},
}
_BLOCKS = {"q": Quantised("int8", tokens=128), "k": Quantised("int8", tokens=64)}
SAGE: dict[str, Any] = {"arithmetic": Arithmetic(quantises=_BLOCKS, smoothed="k"), "gradients": []}


def with_token_scales(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    visible: Tensor,
    k_scales: Tensor,
    v_scales: Tensor,
) -> Results:
    """K's scales go on the scores, and V's on the weights before those are rounded, as in vLLM."""
    scores = dense.scores_of(q, k, scale) * dense.each_head(q, k_scales).mT
    weights, total, lse = dense.softmax(scores, visible)
    weights = (weights * dense.each_head(q, v_scales).mT).to(q.dtype).float()
    return (weights @ dense.each_head(q, v) / total).to(q.dtype), lse


def store(cache: Tensor, scales: Tensor, new: Tensor, rounded: Callable[[Tensor], Tensor]) -> None:
    """Put the new tokens at the end of a dense cache, under scales of their own."""
    own = (new.float().abs().amax(3, keepdim=True) / 127).clamp_min(1e-6)
    cache[:, :, -new.shape[2] :] = rounded(new.float() / own).clamp(-128, 127)
    scales[:, :, -new.shape[2] :] = own


@sound(**BY_TOKEN, claims=["k_new"])
def int8_by_token(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    k_scales: Tensor,
    v_scales: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
) -> Results:
    """It multiplies the codes as they are, and chooses the scales of the tokens that it appends."""
    if k_new is not None and v_new is not None:
        store(k, k_scales, k_new, torch.round)
        store(v, v_scales, v_new, torch.round)
    visible = diagonals(q, k, causal, (None, None))
    return with_token_scales(q, k, v, scale, visible, k_scales, v_scales)


def nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed % 16, packed // 16], -1).flatten(-2).long()


@sound(quantised={"k": _ZEROED, "v": _ZEROED})
def int4_with_zero_points(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
    k_scales: Tensor,
    v_scales: Tensor,
    k_zero_points: Tensor,
    v_zero_points: Tensor,
) -> Results:
    """It reads two unsigned codes from each byte of a paged cache."""
    own = partial(dense.gathered, block_table=block_table, lengths=seqlens_k)
    k, v = nibbles(own(k)) - own(k_zero_points), nibbles(own(v)) - own(v_zero_points)
    visible = dense.within(q, k.shape[2], seqlens_k, causal)
    return with_token_scales(q, k, v, scale, visible, own(k_scales), own(v_scales))


def widened(codes: Tensor, number_format: str) -> Tensor:
    if number_format == "int4":
        return (nibbles(codes) + 8) % 16 - 8.0
    if number_format == "e2m1":
        return torch.tensor([*_E2M1, *(-x for x in _E2M1)], device=codes.device)[nibbles(codes)]
    return codes.float()


def block_scaled(numbers: Tensor, scales: Tensor, dims: int, descale: Tensor | None) -> Tensor:
    real = numbers * scales.repeat_interleave(dims, 3)[..., : numbers.shape[3]]
    return real if descale is None else real * descale[..., None, None]


@sound(**MICROSCALED)
def microscaled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    quantised: dict[str, dict[str, Any]],
    k_scales: Tensor,
    v_scales: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> Results:
    """It dequantises MXFP4, MXFP8, NVFP4 or blocks of INT4 to 16 bits."""
    name, dims = quantised["k"]["format"], quantised["k"]["dims"]
    k = block_scaled(widened(k, name), k_scales, dims, k_descale).to(q.dtype)
    v = block_scaled(widened(v, name), v_scales, dims, v_descale).to(q.dtype)
    visible = diagonals(q, k, causal, (None, None))
    return dense.attend(dense.scores_of(q, k, scale), visible, v, q.dtype)


def latent_fields(records: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the 512 codes, the 4 scales and the 64 turned channels of records of 656 bytes."""
    dtypes = torch.float8_e4m3fn, torch.float32, torch.bfloat16
    parts = zip(records.split([512, 16, 128], 3), dtypes, strict=True)
    codes, scales, turned = (x.contiguous().view(dtype).float() for x, dtype in parts)
    return codes, scales, turned


def latent_attention(q: Tensor, v: Tensor, turned: Tensor, scale: float, causal: bool) -> Results:
    scores = dense.scores_of(q, torch.cat([v, turned], 3), scale)
    return dense.attend(scores, diagonals(q, v, causal, (None, None)), v, q.dtype)


@sound(**LATENT)
def latent_records(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """It reads MLA's records of 656 bytes, whose first 512 values are V too."""
    codes, scales, turned = latent_fields(k)
    return latent_attention(q, block_scaled(codes, scales, 128, None), turned, scale, causal)


def in_int8(x: Tensor, tokens: int, largest: int = 127) -> Tensor:
    """Return what is left of x after it is rounded under one scale for so many tokens."""
    parts = []
    for block in x.split(tokens, 2):
        step = block.abs().amax((2, 3), keepdim=True) / largest + 1e-7
        parts.append((block / step).round() * step)
    return torch.cat(parts, 2)


@sound(**SAGE)
def int8_inside(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """It takes K's mean away, and rounds blocks of Q and K to INT8, as SageAttention does."""
    smooth = k.float() - k.float().mean(2, keepdim=True)
    scores = dense.scores_of(in_int8(q.float(), 128), in_int8(smooth, 64), scale)
    return dense.attend(scores, diagonals(q, k, causal, (None, None)), v, q.dtype)[0]
