"""Faults in quantised caches, and in kernels that quantise inside."""

import torch
from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import diagonals
from attncheck.kernels.sound.serving import dense
from attncheck.kernels.sound.serving import quantised as twin
from attncheck.reference.arithmetic import Arithmetic

CLASS = "quantisation"


def _causal(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    return diagonals(q, k, causal, (None, None))


@planted(CLASS, **twin.BY_TOKEN)
def scales_of_the_first_tile(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    k_scales: Tensor,
    v_scales: Tensor,
) -> Results:
    """The pointer to V's scales does not move on from one tile of 128 keys to the next."""
    v_scales = v_scales[:, :, torch.arange(v.shape[2], device=v.device) % 128]
    return twin.with_token_scales(q, k, v, scale, _causal(q, k, causal), k_scales, v_scales)


@planted(CLASS, **twin.BY_TOKEN, claims=["k_new"])
def append_truncates_codes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    k_scales: Tensor,
    v_scales: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
) -> Results:
    """New tokens are cast to INT8 without being rounded first."""
    if k_new is not None and v_new is not None:
        twin.store(k, k_scales, k_new, torch.trunc)
        twin.store(v, v_scales, v_new, torch.trunc)
    return twin.with_token_scales(q, k, v, scale, _causal(q, k, causal), k_scales, v_scales)


@planted(
    CLASS, quantised="kv:int4:1x32", arithmetic=Arithmetic(dequantised=True), head_dims=(40, 64, 80)
)
def last_block_has_the_scale_before(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    k_scales: Tensor,
    v_scales: Tensor,
) -> Results:
    """A row's number of blocks is rounded down, so a partial one takes its neighbour's scale."""
    own = torch.arange(k_scales.shape[3], device=q.device).clamp_max(q.shape[3] // 32 - 1)
    k = twin.block_scaled(twin.widened(k, "int4"), k_scales[..., own], 32, None).to(q.dtype)
    v = twin.block_scaled(twin.widened(v, "int4"), v_scales[..., own], 32, None).to(q.dtype)
    return dense.attend(dense.scores_of(q, k, scale), _causal(q, k, causal), v, q.dtype)


@planted(CLASS, **twin.LATENT)
def latent_scales_are_powers_of_2(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """When it decodes, only the exponents of a record's scales are read."""
    codes, scales, turned = twin.latent_fields(k)
    scales = scales.log2().floor().exp2() if q.shape[2] == 1 else scales
    v = twin.block_scaled(codes, scales, 128, None)
    return twin.latent_attention(q, v, turned, scale, causal)


@planted(CLASS, **twin.SAGE)
def one_scale_for_all_keys(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Tensor:
    """All of a head's keys share one scale, where blocks of 64 are declared."""
    smooth = k.float() - k.float().mean(2, keepdim=True)
    scores = dense.scores_of(twin.in_int8(q.float(), 128), twin.in_int8(smooth, k.shape[2]), scale)
    return dense.attend(scores, _causal(q, k, causal), v, q.dtype)[0]


@planted(CLASS, **twin.SAGE)
def six_bits_inside(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """Beyond 64 keys, K is rounded to 6 bits, where 8 are declared."""
    smooth, largest = k.float() - k.float().mean(2, keepdim=True), 31 if k.shape[2] > 64 else 127
    scores = dense.scores_of(twin.in_int8(q.float(), 128), twin.in_int8(smooth, 64, largest), scale)
    return dense.attend(scores, _causal(q, k, causal), v, q.dtype)[0]
