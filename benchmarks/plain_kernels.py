"""Sound kernels written the ways that people write them, with gradients from autograd.

None shares code with `tiled` or the reference, so they show whether the budget fits more than
the kernels that it was derived from.
"""

import torch

import attncheck
from attncheck import Arithmetic

EVERY_DTYPE = ("bf16", "fp16", "fp32")
DIMS = (8, 16, 40, 64, 128)


def _scores(q, k, scale, causal, window, softcap, bias):
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    shift = k.shape[2] - q.shape[2]
    visible = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
    if causal or window[1] is not None:
        visible = visible.tril(shift + (0 if causal else window[1]))
    if window[0] is not None:
        visible = visible.triu(shift - window[0])
    return scores.masked_fill(~visible, -torch.inf)


def _values(q, v):
    return v.repeat_interleave(q.shape[1] // v.shape[1], 1)


@attncheck.kernel(dtypes=EVERY_DTYPE, head_dims=DIMS, empty_rows=False)
def fp32_softmax(q, k, v, *, scale, causal, window, softcap, bias):
    """float32 scores and softmax, then a product in the input dtype."""
    scores = _scores(q.float(), k.float(), scale, causal, window, softcap, bias)
    return scores.softmax(-1).to(q.dtype) @ _values(q, v), scores.logsumexp(-1)


@attncheck.kernel(
    dtypes=EVERY_DTYPE, head_dims=DIMS, empty_rows=False, arithmetic=Arithmetic(scores="input")
)
def eager(q, k, v, *, scale, causal, window, softcap, bias):
    """Every step in the input dtype."""
    return _scores(q, k, scale, causal, window, softcap, bias).softmax(-1) @ _values(q, v)


@attncheck.kernel(
    dtypes=EVERY_DTYPE, head_dims=DIMS, empty_rows=False, arithmetic=Arithmetic(prescaled=True)
)
def prescaled(q, k, v, *, scale, causal, window, softcap, bias):
    """Q is scaled in the input dtype."""
    scores = _scores((q * scale).float(), k.float(), 1.0, causal, window, softcap, bias)
    return (scores.softmax(-1) @ _values(q, v.float())).to(q.dtype)


@attncheck.kernel(dtypes=EVERY_DTYPE, head_dims=DIMS, empty_rows=False)
def online(q, k, v, *, scale, causal, window, softcap, bias):
    """The textbook loop over tiles of keys, differentiated through its running maximum."""
    scores = _scores(q.float(), k.float(), scale, causal, window, softcap, bias)
    values = _values(q, v.float())
    top = torch.full_like(scores[..., :1], torch.finfo(torch.float32).min)
    total = out = 0
    for start in range(0, k.shape[2], 64):
        tile = scores[..., start : start + 64]
        new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
        weights, decay = (tile - new_top).exp(), (top - new_top).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        out = out * decay + weights.to(q.dtype).float() @ values[:, :, start : start + 64]
        top = new_top
    return (out / total).to(q.dtype), (top + total.log())[..., 0]
