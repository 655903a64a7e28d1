"""Faults that need scores far from 0, or an unusual scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import TILE, Call, Results, Window, attend, band

CLASS = "extreme values"


@planted(CLASS)
def finite_mask_value(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """Hidden keys get a score of -50,000, which real scores can fall below."""

    def forward(call: Call) -> Results:
        hidden = ~call.visible & call.visible.any(1, keepdim=True)
        return dense.from_scores(call, call.scores().masked_fill(hidden, -5e4))

    return attend(Call(q, k, v, scale, band(q, k, causal, window)), forward=forward)


@planted(CLASS)
def maximum_before_scale(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """The row's maximum is taken before scaling, so under a negative scale it is the minimum."""

    def forward(call: Call) -> Results:
        top = dense.row_maximum(call.products().masked_fill(~call.visible, -torch.inf))
        return dense.from_scores(call, call.scores(), top * scale)

    return attend(Call(q, k, v, scale, band(q, k, causal, window)), forward=forward)


@planted(CLASS, gradients=[])
def softcap_overflows(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, softcap: float | None
) -> Results:
    """tanh is a quotient of exponentials, which is inf over inf far past the cap."""
    call = Call(q, k, v, scale, band(q, k, causal))
    scores = call.products() * scale
    if softcap is not None:
        grown = (2 * scores / softcap).expm1()
        scores = softcap * (grown / (grown + 2))
    return dense.from_scores(call, scores.masked_fill(~call.visible, -torch.inf))


@planted(CLASS)
def low_scores_give_nan_dq(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """The pass for dQ leaves the zeros that pad K unmasked, and exp(0 - LSE) can overflow."""

    def unmasked(call: Call) -> Call:
        spare = 0 if causal else -k.shape[2] % TILE
        keys, values = (pad(each, (0, 0, 0, spare)) for each in (k, v))
        return call.replace(k=keys, v=values, visible=pad(call.visible, (0, spare), value=True))

    return attend(Call(q, k, v, scale, band(q, k, causal)), backward=dense.with_dq_from(unmasked))
