"""TileGym's plain, attention-sink and Gemma kernels, on its `cutile` backend.

cuTile compiles a kernel for each value of its constant arguments, which in TileGym are often sizes,
and again as sizes and strides are multiples of 16 or not. It keeps the results on disk.
"""

import os
from collections.abc import Callable
from typing import Any

import tilegym
import torch
from tilegym import ops
from tilegym.ops.cutile.attention import fmha_forward_with_lse, tile_fmha_with_backward
from torch import Tensor

import attncheck

os.environ.setdefault("TILEGYM_DISABLE_AUTOTUNE", "1")  # read on each call

Window = tuple[int | None, int | None]

_COMMON: dict[str, Any] = {
    "strides": "any",
    "arithmetic": attncheck.Arithmetic(normalised_weights=False),
    "devices": "cuda",
    "versions": {"tilegym": tilegym.__version__},
}
_TILE_DIMS = (16, 32, 64, 128, 256)  # where the head dim is a side of a tile
_PADDED_DIMS = range(1, 257)  # where the library rounds it up to one
_HEADS = ("dtype", "head_dim", "heads_q", "group")
# The kernel that merges the splits is compiled for each shape.
_DECODE: dict[str, Any] = {
    **_COMMON,
    "gradients": [],
    "arithmetic": attncheck.Arithmetic(partials="input", normalised_weights=False),
    "cases_per_shape": 6,
}


@attncheck.kernel(
    **_COMMON,
    head_dims=_TILE_DIMS,
    gradients=[],
    empty_rows=False,
    compiles_for=[*_HEADS, "causal"],
    cases_per_configuration=600,
)
def fmha(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    return _call(ops.fmha, q, k, v, scaling=scale, is_causal=causal)


@attncheck.kernel(
    **_COMMON,
    head_dims=_TILE_DIMS,
    align="top_left",
    gradients=["q", "k", "v"],
    lse_base=2,
    empty_rows=False,
    compiles_for=[*_HEADS, "causal", "batch", "seq_q"],
    cases_per_configuration=120,
)
def fmha_backward(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Call the differentiable function, then its forward pass again for the LSE that it hides."""
    out = tile_fmha_with_backward(q, k, v, scaling=scale, is_causal=causal)
    _, lse = fmha_forward_with_lse(q.detach(), k.detach(), v.detach(), scale, causal)
    return out, lse


@attncheck.kernel(**_DECODE, head_dims=_PADDED_DIMS, accepts={"seq_q": 1})
def decode(q: Tensor, k: Tensor, v: Tensor, *, scale: float, num_splits: int) -> Tensor:
    length = _split_length(k.shape[2], num_splits)
    return _call(ops.fmha_decode, q, k, v, sm_scale=scale, kv_len_per_split=length)


@attncheck.kernel(
    **_COMMON,
    layout="bshd",
    head_dims=_TILE_DIMS,
    exclusive_window="left",
    gradients=[],
    accepts={"causal": True, "window_right": None, "sink_logits": True},
    compiles_for=[*_HEADS, "seq_k", "window_left"],
    cases_per_configuration=60,
)
def sink(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window,
    sink_logits: Tensor,
) -> Tensor:
    grouped = q.unflatten(2, (k.shape[2], -1))
    start = k.shape[1] - q.shape[1] if align == "bottom_right" else 0
    options = {"sm_scale": scale, "sliding_window": window[0], "start_q": start}
    return _call(ops.attention_sink, grouped, k, v, sink_logits, **options).view(q.shape)


@attncheck.kernel(
    **_DECODE,
    layout="bshd",
    head_dims=_TILE_DIMS,
    exclusive_window="left",
    accepts={"seq_q": 1, "window_right": None},
)
def sink_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: Window,
    sink_logits: Tensor | None,
    num_splits: int,
) -> Tensor:
    grouped = q.unflatten(2, (k.shape[2], -1))
    start = torch.full((1,), k.shape[1] - 1, dtype=torch.int32, device=q.device)
    options = {"sm_scale": scale, "sliding_window": window[0], "start_q": start}
    length = _split_length(k.shape[1], num_splits, least=128)  # as it documents
    out = _call(
        ops.attention_sink_decode, grouped, k, v, sink_logits, **options, kv_len_per_split=length
    )
    return out.view(q.shape)


@attncheck.kernel(
    **_COMMON,
    head_dims=_PADDED_DIMS,
    align="top_left",
    gradients=[],
    empty_rows=False,
    compiles_for=[
        *(*_HEADS, "batch", "seq_q", "seq_k"),
        *("causal", "window_left", "window_right", "softcap"),
    ],
    cases_per_configuration=30,
)
def gemma(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
) -> Tensor:
    left, right = window
    causal = causal or right == 0
    if causal and q.shape[2] == 1 < k.shape[2]:
        raise attncheck.Unsupported("TileGym takes a lone query for a decode step, with no mask")
    width = left if causal else _both_ways(window, (q.shape[2] - 1, k.shape[2] - 1))
    options = {"scaling": scale, "window_size": _window_size(width), "soft_cap": softcap}
    return _call(ops.gemma_attention, q, k, v, **options, is_causal=causal)


@attncheck.kernel(**_DECODE, head_dims=_PADDED_DIMS, accepts={"seq_q": 1, "window_right": None})
def gemma_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: Window,
    softcap: float | None,
    num_splits: int,
) -> Tensor:
    options = {"scaling": scale, "window_size": _window_size(window[0]), "soft_cap": softcap}
    length = _split_length(k.shape[2], num_splits)
    return _call(ops.gemma_attention_decode, q, k, v, **options, kv_len_per_split=length)


def _both_ways(window: Window, farthest: tuple[int, int]) -> int | None:
    """Return one width that hides the same keys. No key is beyond `farthest` from a query."""

    def reach(sides: Window) -> list[int]:
        return [far if x is None else min(x, far) for x, far in zip(sides, farthest, strict=True)]

    for width in window:
        if reach((width, width)) == reach(window):
            return width
    raise attncheck.Unsupported("without a causal mask, TileGym's window is the same on both sides")


def _window_size(width: int | None) -> int:
    if width == 0:
        raise attncheck.Unsupported("TileGym takes a window of 0 for no window")
    return width or 0


def _split_length(keys: int, splits: int, least: int = 1) -> int | None:
    """Return the power of two that gives at most so many splits. For 1, let the library choose."""
    return None if splits == 1 else max(least, 1 << ((keys - 1) // splits).bit_length())


def _call(operation: Callable[..., Tensor], *tensors: Tensor | None, **options: Any) -> Tensor:
    try:
        return operation(*tensors, **options, backend="cutile")
    except (OverflowError, TypeError, ValueError) as error:
        if str(error).endswith("stride is too big"):
            raise attncheck.Unsupported("cuTile's strides have 32 bits") from None
        raise
