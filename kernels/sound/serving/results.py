"""Kernels with outputs in other formats, the largest logit, and a backward pass in FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import Window, diagonals
from attncheck.kernels.sound.serving import dense
from attncheck.reference.arithmetic import Arithmetic

WIDE: dict[str, Any] = {
    "out_dtype": "fp32",
    "max_logit": True,
    "arithmetic": Arithmetic(weights="fp32"),
}
FP8 = torch.float8_e4m3fn


@sound(out_layout="bshd")
def fp8_output(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, out_descale: Tensor
) -> Results:
    """Its output is rounded to 16 bits and then to FP8, and has the tokens before the heads."""
    visible = diagonals(q, k, causal, (None, None))
    out, lse = dense.attend(dense.scores_of(q, k, scale), visible, v, q.dtype)
    return (out.float() / out_descale).to(FP8).transpose(1, 2), lse


@sound(**WIDE)
def wide_output(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> tuple[Tensor, Tensor, Tensor]:
    """It stays in float32 to the end, and gives each row's largest logit too."""
    scores, visible = dense.scores_of(q, k, scale), diagonals(q, k, causal, window)
    largest = scores.detach().masked_fill(~visible, -torch.inf).amax(3)
    return *dense.attend(scores, visible, v, torch.float32), largest


def in_fp8(matrix: Tensor, largest: Tensor | float) -> Tensor:
    step = largest / torch.finfo(FP8).max
    return (matrix / step).to(FP8).float() * step


def by_its_largest(matrix: Tensor) -> Tensor:
    return in_fp8(matrix, matrix.abs().amax().clamp_min(1e-30))


def both_passes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Tensor | None,
    scale: float,
    causal: bool,
    rounded: Callable[[Tensor], Tensor] = by_its_largest,
) -> dict[str, Tensor]:
    """Return the results by name, from real values. dS is `rounded` before its products."""
    weights, total, lse = dense.softmax(
        dense.scores_of(q, k, scale), diagonals(q, k, causal, (None, None))
    )
    out = (in_fp8(weights, 1.75) @ dense.each_head(q, v) / total).bfloat16()
    if dout is None:
        return {"out": out, "lse": lse}
    p, delta = weights / total, (dout * out).sum(3, keepdim=True)
    ds = rounded(p * (dout @ dense.each_head(q, v).mT - delta)) * scale
    dk, dv = (
        x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (ds.mT @ q, in_fp8(p, 1.75).mT @ dout)
    )
    gradients = {"dq": ds @ dense.each_head(q, k), "dk": dk, "dv": dv}
    return {"out": out, "lse": lse} | {name: each.bfloat16() for name, each in gradients.items()}


def real(stored: Tensor, descale: Tensor) -> Tensor:
    return stored.float() * dense.each_head(stored, descale)[..., None, None]


@sound()
def fp8_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    dout: Tensor | None,
    dout_descale: Tensor,
) -> dict[str, Tensor]:
    """All four inputs are FP8, and P and dS are rounded to it, as in cuDNN."""
    dout = None if dout is None else dout.float() * dout_descale
    operands = real(q, q_descale), real(k, k_descale), real(v, v_descale)
    return both_passes(*operands, dout, scale, causal)
