"""Kernels that append to their cache, turn Q and the new keys, and write into a buffer."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import Window, diagonals
from attncheck.kernels.sound.serving import dense
from attncheck.reference.arithmetic import Arithmetic

PAGED: dict[str, Any] = {"rotary": "interleaved", "padded_slots": True}


def turned(x: Tensor, at: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    """Turn neighbouring channels as complex numbers. `at` is (batch, 1, rows, 1)."""
    if cos is None or sin is None:
        return x
    at, width = at[..., 0].clamp(0, len(cos) - 1), 2 * cos.shape[1]
    pairs = torch.complex(x[..., 0:width:2].float(), x[..., 1:width:2].float())
    pairs = pairs * torch.complex(cos[at].float(), sin[at].float())
    return torch.cat([torch.view_as_real(pairs).flatten(3).to(x.dtype), x[..., width:]], 3)


def slots_of(at: Tensor, block_table: Tensor, page: int) -> Tensor:
    """Return each new token's slot in the pool, as (batch, rows), or -1 for padding."""
    at = at[:, 0, :, 0]
    slots = block_table.long().gather(1, at.clamp_min(0) // page) * page + at % page
    return slots.where(at >= 0, -1)


def write(pool: Tensor, new: Tensor, slots: Tensor, *, skips_padding: bool = True) -> None:
    chosen = (slots >= 0) | (not skips_padding)
    slots, page = slots[chosen], pool.shape[1]
    pool[slots // page, slots % page] = new.transpose(1, 2)[chosen]


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, table: Tensor, lengths: Tensor
) -> Results:
    keys, values = (dense.gathered(pool, table, lengths) for pool in (k, v))
    visible = dense.within(q, keys.shape[2], lengths, causal)
    return dense.attend(dense.scores_of(q, keys, scale), visible, values, q.dtype)


@sound(**PAGED)
def paged_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    out: Tensor,
) -> Results:
    """It writes the new tokens by their slots, skips padded ones, and then reads the pool."""
    at = dense.positions(q, 0, seqlens_k)[0]
    slots = slots_of(at, block_table, k.shape[1])
    write(k, turned(k_new, at, rotary_cos, rotary_sin), slots)
    write(v, v_new, slots)
    q = turned(q, at, rotary_cos, rotary_sin)
    result, lse = paged_attention(q, k, v, scale, causal, block_table, seqlens_k)
    return out.copy_(result), lse


@sound(arithmetic=Arithmetic(rotation="input"))
def narrow_rotation(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    k_new: Tensor,
    v_new: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
) -> Results:
    """It turns halves with tables and products of 16 bits, as models' own code does."""
    old = k.shape[2] - q.shape[2]

    def rotated(x: Tensor) -> Tensor:
        if rotary_cos is None or rotary_sin is None:
            return x
        cos, sin = (each[old : k.shape[2]].to(x.dtype) for each in (rotary_cos, rotary_sin))
        a, b, rest = x.tensor_split((cos.shape[1], 2 * cos.shape[1]), 3)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 3)

    k[:, :, old:], v[:, :, old:] = rotated(k_new), v_new
    scores = dense.scores_of(rotated(q), k, scale)
    return dense.attend(scores, diagonals(q, k, causal, window), v, q.dtype)
