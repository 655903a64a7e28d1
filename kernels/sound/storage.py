"""Kernels for varlen, paged and FP8 storage. They never read padding or the tail of a page."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.kernels.sound import flash
from attncheck.kernels.sound.catalogue import EVERY_DTYPE, sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import Window, diagonals, ragged
from attncheck.reference.arithmetic import Arithmetic


def _used(lengths: Tensor, width: int | None = None) -> Tensor:
    """Return `(B, S)` flags, True for the slots that hold a token."""
    width = width or max(int(lengths.max()), 1)
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def _spread(tokens: Tensor, used: Tensor) -> Tensor:
    """Spread `(T, H, D)` into `(B, H, S, D)`, with zeros for unused slots and no spare token."""
    slots = tokens.new_zeros((*used.shape, *tokens.shape[1:]))
    return slots.index_put((used,), tokens[: int(used.sum())]).transpose(1, 2)


def _tokens(slots: Tensor, used: Tensor) -> Tensor:
    return slots.transpose(1, 2)[used]


@sound(dtypes=EVERY_DTYPE, empty_lse=-torch.inf)
def packed_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
) -> Results:
    """Packed sequences are spread into a batch, and their results are packed again."""
    used_q, used_k = _used(cu_seqlens_q.diff()), _used(cu_seqlens_k.diff())
    q, k, v = _spread(q, used_q), _spread(k, used_k), _spread(v, used_k)
    visible = ragged(used_q, used_k, causal, window)
    out, lse = flash.attention(q, k, v, scale, visible, softcap=softcap)
    return _tokens(out, used_q), _tokens(lse, used_q).T


@sound(dtypes=EVERY_DTYPE)
def padded_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    seqlens_q: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """Padding is replaced by zeros: in the inputs, in the output, and so in dO."""
    used_q, used_k = _used(seqlens_q, q.shape[2]), _used(seqlens_k, k.shape[2])
    rows, keys = used_q[:, None, :, None], used_k[:, None, :, None]
    visible = ragged(used_q, used_k, causal, window)
    out, lse = flash.attention(q.where(rows, 0), k.where(keys, 0), v.where(keys, 0), scale, visible)
    return out.where(rows, 0), lse


@sound(gradients=[], deterministic=True)
def paged_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """Each key is gathered from its page, one token at a time."""
    used_k, page = _used(seqlens_k), k.shape[1]
    sequence, position = used_k.nonzero().T
    place = block_table[sequence, position // page].long(), position % page
    k, v = _spread(k[place], used_k), _spread(v[place], used_k)
    visible = ragged(used_k.new_ones(len(q), q.shape[2]), used_k, causal, window)
    return flash.attention(q, k, v, scale, visible, softcap=softcap)


@sound(
    dtypes=("bf16", "fp16", "e4m3fn", "e4m3fnuz", "e5m2"),
    gradients=[],
    arithmetic=Arithmetic(dequantised=True),
)
def fp8_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    k_descale: Tensor,
    v_descale: Tensor,
) -> Results:
    """FP8 keys and values are descaled and rounded to Q's dtype before use."""
    k = (k.float() * k_descale[..., None, None]).to(q.dtype)
    v = (v.float() * v_descale[..., None, None]).to(q.dtype)
    return flash.attention(q, k, v, scale, diagonals(q, k, causal, window), softcap=softcap)


@sound(dtypes=EVERY_DTYPE)
def bounded_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> Results:
    """Its work is sized by `max_seqlen`. Rows of the results that belong to no sequence are NaN."""
    used_q = _used(cu_seqlens_q.diff(), max_seqlen_q)
    used_k = _used(cu_seqlens_k.diff(), max_seqlen_k)
    operands = _spread(q, used_q), _spread(k, used_k), _spread(v, used_k)
    results = flash.attention(*operands, scale, ragged(used_q, used_k, causal, window))
    out, lse = (_tokens(each, used_q) for each in results)
    spare = len(q) - len(out)
    return pad(out, (0, 0, 0, 0, 0, spare), value=torch.nan), pad(
        lse.T, (0, spare), value=torch.nan
    )
