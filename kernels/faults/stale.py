"""Faults in what one call leaves behind for the next. A first call is always right."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from attncheck.kernels.faults import dense, memory
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import Call, Gradients, Results, Saved, Window, attend, band

CLASS = "stale plans, graphs"

Plan = TypeVar("Plan")


class _Latest(Generic[Plan]):
    """A cache of one plan, which is made again whenever its key changes."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}

    def get(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        if key not in self._plans:
            self._plans = {key: make()}
        return self._plans[key]


def _shapes(*tensors: Tensor) -> Hashable:
    return tuple((each.shape, each.dtype, each.device) for each in tensors)


_scales = _Latest[float]()
_bands = _Latest[Tensor]()
_lengths = _Latest[Tensor]()
_strides = _Latest[tuple[int, ...]]()
_packed_keys = _Latest[tuple[Tensor, Tensor]]()
_outputs = _Latest[Tensor]()
_workspaces = _Latest[Tensor]()


@planted(CLASS)
def plan_misses_scale(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """The plan holds the scale, and its key does not."""
    planned = _scales.get((_shapes(q, k, v), causal, window), lambda: scale)
    return attend(Call(q, k, v, planned, band(q, k, causal, window)))


@planted(CLASS)
def plan_misses_window(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """The plan's key says whether there is a window, but not how wide it is."""
    key = (_shapes(q, k, v), scale, causal, tuple(side is None for side in window))
    return attend(Call(q, k, v, scale, _bands.get(key, lambda: band(q, k, causal, window))))


@planted(CLASS)
def plan_misses_lengths(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, seqlens_k: Tensor
) -> Results:
    """The plan holds the lengths of the keys, and its key only the padded shapes."""
    seqlens_k = _lengths.get((_shapes(q, k, v), scale, causal), seqlens_k.clone)
    k, v = memory.up_to(k, seqlens_k), memory.up_to(v, seqlens_k)
    return attend(Call(q, k, v, scale, band(q, k, causal, lengths_k=seqlens_k)))


@planted(CLASS)
def plan_misses_strides(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """The plan holds the strides of K, and its key only the shapes."""
    strides = _strides.get((_shapes(q, k, v), scale, causal), lambda: k.stride())
    if strides != k.stride():
        k = memory.misread(k, memory.offsets(k, strides=strides))
    return attend(Call(q, k, v, scale, band(q, k, causal)))


@planted(CLASS, gradients=[])
def keys_cached_by_address(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """A packed copy of K is kept by K's address, so new values in the same buffer are missed."""
    key = (_shapes(k), k.data_ptr(), k.stride())
    # Like a graph, the cache holds on to the buffer, so that no other tensor gets its address.
    _, packed = _packed_keys.get(key, lambda: (k.detach(), k.detach().clone()))
    return dense.forward(Call(q, packed, v, scale, band(q, k, causal, window)))


@planted(CLASS)
def lse_kept_in_workspace(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """Backward takes LSE from a global workspace, which any forward of that shape overwrites."""
    workspace = _workspaces.get(_shapes(q), lambda: q.new_empty(q.shape[:3], dtype=torch.float32))

    def backward(call: Call, saved: Saved) -> Gradients:
        return dense.backward(call, dataclasses.replace(saved, lse=workspace))

    out, lse = attend(Call(q, k, v, scale, band(q, k, causal, window)), backward=backward)
    workspace.data.copy_(lse)
    return out, lse


@planted(CLASS)
def output_buffer_reused(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """Without gradients, calls of one shape all return the same buffer."""
    out, lse = attend(Call(q, k, v, scale, band(q, k, causal, window)))
    if not out.requires_grad:
        out = _outputs.get(_shapes(out), out.clone).data.copy_(out)
    return out, lse
