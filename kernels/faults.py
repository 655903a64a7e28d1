"""Kernels with one planted fault each, modelled on faults that libraries have shipped."""

import torch
from torch import Tensor

from attncheck.kernels import tiled
from attncheck.kernels.contract import kernel


@kernel
def future_sink_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    sink_tokens: int,
) -> Tensor:
    """Composable Kernel: under a left window, early queries saw sink tokens in their future."""
    left, right = window[0], 0 if causal else window[1]
    j = torch.arange(k.shape[2], device=q.device)
    position = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)[:, None]
    visible = (j >= 0) if right is None else j <= position + right
    if left is not None:
        started = True if right is None else position + right > 0  # the fault: j is not tested
        visible = (visible & (j >= position - left)) | ((j < sink_tokens) & started)
    out: Tensor = tiled.attention(q, k, v, scale=scale, mask=visible)[0]
    return out


@kernel
def gqa_bias_gradient(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, bias: Tensor | None
) -> Tensor:
    """AOTriton: in the pass for dK and dV, the bias pointer did not move with the query head."""

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        out: Tensor = tiled.attention(q, k, v, scale=scale, causal=causal, bias=bias)[0]
        return out

    if bias is None or bias.shape[1] == 1:
        return attend(q, k, v, bias)
    group = q.shape[1] // k.shape[1]
    stuck = bias.detach()[:, ::group].repeat_interleave(group, 1)
    for_keys = attend(q.detach(), k, v, stuck)
    return attend(q, k.detach(), v.detach(), bias) + (for_keys - for_keys.detach())
