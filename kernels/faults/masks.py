"""Faults in which keys a query sees."""

import torch
from torch import Tensor

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import TILE, Call, Results, Window, attend, band

CLASS = "mask geometry"


@planted(CLASS, "Composable Kernel")
def future_sink_tokens(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window, sink_tokens: int
) -> Tensor:
    """Under a left window, early queries see sink tokens in their future."""
    left, right = window[0], 0 if causal else window[1]
    position, j = dense.positions(q, k)
    visible = (j >= 0) if right is None else j <= position + right
    if left is not None:
        started = True if right is None else position + right > 0  # the fault: j is not tested
        visible = (visible & (j >= position - left)) | ((j < sink_tokens) & started)
    return dense.attend_tiled(q, k, v, scale=scale, mask=visible)[0]


@planted(CLASS, "AOTriton")
def right_window_from_left(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """A window with two bounds takes its right one from its left one."""
    if None not in window:
        window = (window[0], window[0])
    return attend(Call(q, k, v, scale, band(q, k, causal, window)))


@planted(CLASS)
def wide_window_dropped(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """A bound of at least Sk is taken for no bound, though it still cuts when Sq exceeds Sk."""
    left, right = (None if side is None or side >= k.shape[2] else side for side in window)
    return attend(Call(q, k, v, scale, band(q, k, causal, (left, right))))


@planted(CLASS)
def one_query_skips_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    align: str,
) -> Results:
    """A lone query is taken to see every key to its right, which holds only bottom-right."""
    if q.shape[2] == 1:
        causal, window = False, (window[0], None)
    return dense.attend_tiled(
        q, k, v, scale=scale, causal=causal, window=window, softcap=softcap, align=align
    )


@planted(CLASS)
def window_ends_early_in_dk(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """The pass for dK and dV skips a tile of queries whose first row alone reaches its keys."""

    def skipping(call: Call) -> Call:
        if window[0] is None:
            return call
        position, j = dense.positions(q, k)
        first_of_tile = position[torch.arange(q.shape[2], device=q.device) // TILE * TILE]
        last_key = j // TILE * TILE + TILE - 1
        reached = first_of_tile < last_key + window[0]  # the fault: the bound is inclusive
        return call.replace(visible=call.visible & reached)

    call = Call(q, k, v, scale, band(q, k, causal, window))
    return attend(call, backward=dense.with_dk_and_dv_from(skipping))
