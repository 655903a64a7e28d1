"""Kernels written the ways that people write them, with gradients from autograd."""

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import EVERY_DTYPE, sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import Window, diagonals
from attncheck.reference.arithmetic import Arithmetic


def _scores(
    q: Tensor,
    k: Tensor,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Tensor | None,
) -> Tensor:
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    return scores.masked_fill(~diagonals(q, k, causal, window), -torch.inf)


def _values(q: Tensor, v: Tensor) -> Tensor:
    return v.repeat_interleave(q.shape[1] // v.shape[1], 1)


@sound(dtypes=EVERY_DTYPE, empty_rows=False)
def fp32_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Tensor | None,
) -> Results:
    """Scores and softmax are in float32, and the product with V is in the input dtype."""
    scores = _scores(q.float(), k.float(), scale, causal, window, softcap, bias)
    return scores.softmax(-1).to(q.dtype) @ _values(q, v), scores.logsumexp(-1)


@sound(dtypes=EVERY_DTYPE, empty_rows=False, arithmetic=Arithmetic(scores="input"))
def eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Tensor | None,
) -> Tensor:
    """Every step is in the input dtype."""
    return _scores(q, k, scale, causal, window, softcap, bias).softmax(-1) @ _values(q, v)


@sound(dtypes=EVERY_DTYPE, empty_rows=False, arithmetic=Arithmetic(prescaled=True))
def prescaled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Tensor | None,
) -> Tensor:
    """Q is scaled in the input dtype."""
    scores = _scores((q * scale).float(), k.float(), 1.0, causal, window, softcap, bias)
    return (scores.softmax(-1) @ _values(q, v.float())).to(q.dtype)


@sound(dtypes=EVERY_DTYPE, empty_rows=False)
def online(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Tensor | None,
) -> Results:
    """The textbook loop over tiles of keys is differentiated through its running maximum."""
    scores = _scores(q.float(), k.float(), scale, causal, window, softcap, bias)
    values = _values(q, v.float())
    top = torch.full_like(scores[..., :1], torch.finfo(torch.float32).min)
    total = out = torch.zeros_like(top)
    for start in range(0, k.shape[2], 64):
        tile = scores[..., start : start + 64]
        new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
        weights, decay = (tile - new_top).exp(), (top - new_top).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        out = out * decay + weights.to(q.dtype).float() @ values[:, :, start : start + 64]
        top = new_top
    return (out / total).to(q.dtype), (top + total.log())[..., 0]
