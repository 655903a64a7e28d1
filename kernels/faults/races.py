"""Faults of timing. Counters of calls stand in for the scheduler, so that a run repeats."""

import itertools
import time

import torch
from torch import Tensor

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import TILE, Call, Results, Window, attend, band

CLASS = "hangs, races"

HANG_SECONDS = 600

_forward_calls = itertools.count(1)
_backward_calls = itertools.count(1)
_merges = itertools.count()
_atomic_passes = itertools.count()


@planted(CLASS)
def stale_tile_race(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """In one call of 29 with three tiles of keys, one head reads V's third before it is loaded."""

    def forward(call: Call) -> Results:
        if k.shape[2] >= 3 * TILE and next(_forward_calls) % 29 == 0:
            stale = v.clone(memory_format=torch.contiguous_format)
            stale[-1, -1, 2 * TILE : 3 * TILE] = v[-1, -1, :TILE]  # from the same buffer of two
            call = call.replace(v=stale)
        return dense.forward(call)

    return attend(Call(q, k, v, scale, band(q, k, causal, window)), forward=forward)


@planted(CLASS)
def lost_update_in_dq(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """dQ is added up without atomics: in one call of 13, one row loses a tile's share."""

    def racing(call: Call) -> Call:
        if k.shape[2] <= TILE or next(_backward_calls) % 13:
            return call
        visible = call.visible.expand(*q.shape[:3], -1).clone()
        visible[0, 0, -1, TILE : 2 * TILE] = False
        return call.replace(visible=visible)

    call = Call(q, k, v, scale, band(q, k, causal, window))
    return attend(call, backward=dense.with_dq_from(racing))


def _rotated(call: Call, tiles: int) -> Call:
    """Return the same problem, with its sums over keys starting at another tile."""
    shift = tiles % -(-call.k.shape[2] // TILE) * TILE
    keys, values = call.k.roll(shift, 2), call.v.roll(shift, 2)
    return call.replace(k=keys, v=values, visible=call.visible.roll(shift, -1))


@planted(CLASS, deterministic=True)
def splits_merge_in_any_order(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, num_splits: int
) -> Results:
    """It is declared deterministic, but splits are added in the order in which they finish."""

    def forward(call: Call) -> Results:
        return dense.forward(_rotated(call, next(_merges)) if num_splits > 1 else call)

    return attend(Call(q, k, v, scale, band(q, k, causal)), forward=forward)


@planted(CLASS, deterministic=True)
def dq_added_with_atomics(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """It is declared deterministic, but tiles of keys add to dQ in a changing order."""
    backward = dense.with_dq_from(lambda call: _rotated(call, next(_atomic_passes)))
    return attend(Call(q, k, v, scale, band(q, k, causal, window)), backward=backward)


@planted(CLASS)
def hangs_on_skipped_tile(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """With GQA and a left window, a first tile of queries that sees no key misses a barrier.

    The tiles after it wait there, for ten minutes.
    """
    visible = band(q, k, causal, window)
    skipped = q.shape[2] > TILE and not visible[:TILE].any()
    if skipped and window[0] is not None and q.shape[1] > k.shape[1]:
        time.sleep(HANG_SECONDS)
    return attend(Call(q, k, v, scale, visible))
