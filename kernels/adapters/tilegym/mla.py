"""TileGym's MLA kernels, on its `cutile` backend.

They take q and k in two parts, each a power of two wide. The first is as wide as V, and the rest of
the head dim is the positional part.
"""

import os
from collections.abc import Callable
from typing import Any

import tilegym
import torch
from tilegym import ops
from torch import Tensor

import attncheck

os.environ.setdefault("TILEGYM_DISABLE_AUTOTUNE", "1")  # read on each call

_COMMON: dict[str, Any] = {
    "strides": "any",
    "gradients": [],
    "arithmetic": attncheck.Arithmetic(normalised_weights=False),
    "devices": "cuda",
    "versions": {"tilegym": tilegym.__version__},
}
_PREFILL: dict[str, Any] = {
    **_COMMON,
    "head_dims": (128, 144, 160, 192, 256),
    "value_dims": [128],
    "align": "top_left",
}
_DECODE: dict[str, Any] = {
    **_COMMON,
    "head_dims": (528, 544, 576),
    "value_dims": [512],
    "accepts": {"seq_q": 1, "heads_kv": 1, "shared_kv": True},
}


@attncheck.kernel(
    **_PREFILL,
    unequal_lengths=False,
    accepts={"causal": True, "shared_kv": [False, True]},
    compiles_for=["dtype", "head_dim", "group", "layout_q", "layout_k", "layout_v"],
    cases_per_configuration=120,
)
def prefill(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    content, positional = _parts(q, k, v)
    out = _call(ops.mla, *content, *positional, is_causal=causal, scaling=scale)
    return _unfolded(out, q)


@attncheck.kernel(
    **_PREFILL,
    accepts={
        "causal": True,
        "shared_kv": [False, True],
        "mask": "topk",
        "topk": range(16, 2**24, 16),  # whole tiles of indices
        "seq_k": range(16, 2**24),
    },
    compiles_for=["dtype", "head_dim", "heads_q", "group"],
    cases_per_configuration=120,
)
def sparse(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, topk_indices: Tensor
) -> Tensor:
    content, positional = _parts(q, k, v)
    indices = (_folded(topk_indices, k) if _must_fold(k, v) else topk_indices).transpose(1, 2)
    out = _call(ops.sparse_mla, *content, indices, *positional, is_causal=causal, scaling=scale)
    # A query whose keys all lie ahead of it is undefined in TileGym. Nearly every case has one, so
    # those rows get the contract's 0, where `empty_rows=False` would leave little to test.
    queries = torch.arange(q.shape[2], device=q.device)[:, None]
    empty = (topk_indices > queries).all(-1, keepdim=True)
    return _unfolded(out, q).masked_fill(empty.repeat_interleave(q.shape[1] // k.shape[1], 1), 0)


# The number of keys is a constant in this kernel, and in the one that merges the next one's splits.
@attncheck.kernel(**_DECODE, lse_base=2, cases_per_shape=6)
def decode(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = _call(ops.mla_decoding, *_absorbed(q, k, v), sm_scale=scale)
    return out[:, :, None], lse[:, :, None]


@attncheck.kernel(
    **_DECODE | {"arithmetic": attncheck.Arithmetic(partials="input", normalised_weights=False)},
    cases_per_shape=6,
)
def decode_split(q: Tensor, k: Tensor, v: Tensor, *, scale: float, num_splits: int) -> Tensor:
    length = max(128, 1 << ((k.shape[2] - 1) // num_splits).bit_length())  # as it checks
    options = {"sm_scale": scale, "kv_len_per_split": None if num_splits == 1 else length}
    out: Tensor = _call(ops.mla_decoding_split_kv, *_absorbed(q, k, v), **options)
    return out[:, :, None]


def _absorbed(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Return q, qpe, kv and kpe, for one query and one KV head."""
    width = v.shape[-1]
    return q[:, :, 0, :width], q[:, :, 0, width:], v[:, 0], k[:, 0, :, width:]


def _parts(q: Tensor, k: Tensor, v: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return (q, k, v) and (qpe, kpe). Where V is as wide as K, the positional part is zeros."""
    width = v.shape[-1]
    if k.shape[-1] == width:
        return (q, k, v), (q.new_zeros(*q.shape[:3], 64), k.new_zeros(len(k), 1, k.shape[2], 64))
    if _must_fold(k, v):
        q, k, v = (_folded(each, k) for each in (q, k, v))
    return (q[..., :width], k[..., :width], v), (q[..., width:], k[..., width:])


def _must_fold(k: Tensor, v: Tensor) -> bool:
    """Return whether KV heads must become sequences, since a sequence's heads share one kpe."""
    return k.shape[1] > 1 and k.shape[-1] > v.shape[-1]


def _folded(tensor: Tensor, k: Tensor) -> Tensor:
    return torch.unflatten(tensor, 1, (k.shape[1], -1)).flatten(0, 1)


def _unfolded(out: Tensor, q: Tensor) -> Tensor:
    return out.reshape(*q.shape[:3], -1)


def _call(operation: Callable[..., Any], *tensors: Tensor, **options: Any) -> Any:
    try:
        return operation(*tensors, **options, backend="cutile")
    except (AssertionError, OverflowError, TypeError, ValueError) as error:
        if "must not exceed S_kv" in str(error):
            raise attncheck.Unsupported(str(error)) from None
        if str(error).endswith("stride is too big"):
            raise attncheck.Unsupported("cuTile's strides have 32 bits") from None
        raise
