"""Kernels written the ways that people write them, with gradients from autograd."""

import math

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


def _merged(outs: Tensor, lses: Tensor) -> Results:
    lse = lses.logsumexp(0)
    return (outs * (lses - lse).exp()[..., None]).sum(0), lse


@sound(dtypes=EVERY_DTYPE, gradients=[])
def splits_unasked(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Results:
    """The keys are always split, and the parts are merged by their float32 LSEs."""
    scores = _scores(q.float(), k.float(), scale, False, (None, None), None, None)
    size = max(96, k.shape[2] // 16)
    parts = zip(scores.split(size, 3), _values(q, v.float()).split(size, 2), strict=True)
    outs, lses = zip(*((x.softmax(-1) @ y, x.logsumexp(-1)) for x, y in parts), strict=True)
    out, lse = _merged(torch.stack(outs), torch.stack(lses))
    return out.to(q.dtype), lse


@sound(sink_dtype="input", empty_rows=False)
def narrow_sinks(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, sink_logits: Tensor | None
) -> Results:
    """Sink logits come in the dtype of Q, as serving kernels take them."""
    scores = _scores(q.float(), k.float(), scale, causal, (None, None), None, None)
    if sink_logits is not None:
        sinks = sink_logits.to(q.dtype).float()[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], 3)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return (weights @ _values(q, v.float())).to(q.dtype), scores.logsumexp(-1)


@sound(empty_rows=False, arithmetic=Arithmetic(rounded_bias=True))
def bias_in_base_2(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, bias: Tensor | None
) -> Tensor:
    """The bias is multiplied by log2(e) in its own dtype, as in AOTriton."""
    if bias is not None:
        in_base_2 = (bias * math.log2(math.e)).clamp_min(torch.finfo(bias.dtype).min)
        bias = torch.where(bias.isinf(), bias, in_base_2.float() * math.log(2))
    scores = _scores(q.float(), k.float(), scale, causal, (None, None), None, bias)
    return (scores.softmax(-1) @ _values(q, v.float())).to(q.dtype)


@sound(gradients=[], arithmetic=Arithmetic(accumulator="input", normalised_weights=False))
def narrow_accumulator(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
    """The running mean of the values is rounded to the input dtype after each tile of keys."""
    scores = _scores(q.float(), k.float(), scale, False, (None, None), None, None)
    size, top = max(32, k.shape[2] // 256), torch.full_like(scores[..., :1], -torch.inf)
    out, total = q.new_zeros((*q.shape[:3], v.shape[3])), torch.zeros_like(top)
    for tile, values in zip(scores.split(size, 3), _values(q, v).split(size, 2), strict=True):
        new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
        weights, earlier = (tile - new_top).exp(), total * (top - new_top).exp()
        top, total = new_top, earlier + weights.sum(-1, keepdim=True)
        out = ((out.float() * earlier + weights @ values.float()) / total).to(q.dtype)
    return out
