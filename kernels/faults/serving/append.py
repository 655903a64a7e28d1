"""Faults in appending to a cache, in RoPE, and in writing into a buffer."""

import torch
from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import diagonals
from attncheck.kernels.sound.serving import append as twin
from attncheck.kernels.sound.serving import dense

CLASS = "append, rope, output buffers"


@planted(CLASS)
def append_stays_in_its_page(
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
) -> Results:
    """Past a page's end, new tokens of V go on in the next page of the pool, not the sequence's."""
    slots = twin.slots_of(dense.positions(q, 0, seqlens_k)[0], block_table, k.shape[1])
    twin.write(k, k_new, slots)
    onward = slots[:, :1] + torch.arange(q.shape[2], device=q.device)
    twin.write(v, v_new, slots if seqlens_k.max() <= 64 else onward % (len(v) * v.shape[1]))
    return twin.paged_attention(q, k, v, scale, causal, block_table, seqlens_k)


@planted(CLASS, padded_slots=True)
def padded_slot_is_written(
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
) -> Results:
    """A slot of -1 is taken for the last one of the pool."""
    slots = twin.slots_of(dense.positions(q, 0, seqlens_k)[0], block_table, k.shape[1])
    for pool, new in ((k, k_new), (v, v_new)):
        twin.write(pool, new, slots, skips_padding=False)
    return twin.paged_attention(q, k, v, scale, causal, block_table, seqlens_k)


@planted(CLASS, **twin.PAGED)
def cache_keeps_the_unturned_key(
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
) -> Results:
    """The output is right, but the cache is left with the new keys as they were given."""
    at = dense.positions(q, 0, seqlens_k)[0]
    slots = twin.slots_of(at, block_table, k.shape[1])
    twin.write(k, twin.turned(k_new, at, rotary_cos, rotary_sin), slots)
    twin.write(v, v_new, slots)
    q = twin.turned(q, at, rotary_cos, rotary_sin)
    results = twin.paged_attention(q, k, v, scale, causal, block_table, seqlens_k)
    twin.write(k, k_new, slots)
    return results


@planted(CLASS, **twin.PAGED)
def position_has_16_bits(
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
) -> Results:
    """Positions pass through float16, which rounds them from 2,048 on."""
    at = dense.positions(q, 0, seqlens_k)[0]
    slots, at = twin.slots_of(at, block_table, k.shape[1]), at.clamp_max(65504).half().long()
    twin.write(k, twin.turned(k_new, at, rotary_cos, rotary_sin), slots)
    twin.write(v, v_new, slots)
    q = twin.turned(q, at, rotary_cos, rotary_sin)
    return twin.paged_attention(q, k, v, scale, causal, block_table, seqlens_k)


@planted(CLASS)
def partial_rope_pairs_across_the_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
) -> Results:
    """A channel's partner lies half a head away, though only part of the head is turned."""
    if rotary_cos is not None and rotary_sin is not None:
        rows, pairs, half = (
            slice(k.shape[2] - q.shape[2], k.shape[2]),
            rotary_cos.shape[1],
            q.shape[3] // 2,
        )
        cos, sin, x, y = (
            rotary_cos[rows],
            rotary_sin[rows],
            q[..., :pairs],
            q[..., half : half + pairs],
        )
        q = q.clone()
        q[..., :pairs], q[..., half : half + pairs] = x * cos - y * sin, y * cos + x * sin
    scores = dense.scores_of(q, k, scale)
    return dense.attend(scores, diagonals(q, k, causal, (None, None)), v, q.dtype)


@planted(CLASS)
def out_is_taken_for_contiguous(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, out: Tensor
) -> None:
    """The output is written without regard to its buffer's strides."""
    scores = dense.scores_of(q, k, scale)
    result = dense.attend(scores, diagonals(q, k, causal, (None, None)), v, q.dtype)[0]
    out.as_strided(result.shape, result.contiguous().stride()).copy_(result)
