"""From products to scores and weights: scale, soft cap, bias, ALiBi, and dropout's mask.

The general form works on the scores themselves, which may be as low as float32 goes. The other
forms have only a positive scale to apply, and keep the products until `exp2` takes them.
"""

import triton
import triton.language as tl

from attncheck.kernels.triton.addressing import Work, element
from attncheck.kernels.triton.masking import Pairs, visibility
from attncheck.kernels.triton.numbers import LOG2_E, tanh
from attncheck.kernels.triton.variants import Variant


@triton.jit
def score(
    work: Work,
    products: tl.tensor,
    scale: tl.tensor,
    pairs: Pairs,
    visible: tl.tensor,
    on_edge: tl.tensor,
    variant: Variant,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores as this form holds them, -inf where hidden, and the soft cap's slope."""
    call, scores, slope = work.call, products, 1.0
    if variant.general:
        scores, slope = products * scale, tl.full(products.shape, 1.0, tl.float32)
        if call.softcap != 0:
            capped = tanh(scores / call.softcap)
            scores, slope = call.softcap * capped, 1 - capped * capped
        if work.sizes.has_bias != 0:
            where = element(call.bias, work.batch, pairs.head, pairs.query, pairs.key)
            scores += tl.load(where, visible, 0.0)
        if work.sizes.has_alibi != 0:
            heads = work.sizes.heads_kv * work.sizes.group
            slopes = tl.load(call.alibi_slopes + pairs.head, pairs.head < heads, 0.0)
            scores -= slopes * tl.abs(pairs.query + work.shift - pairs.key).to(tl.float32)
        scores = tl.where(visible, scores, float("-inf"))
    elif on_edge:
        scores = tl.where(visibility(work, pairs, variant), scores, float("-inf"))
    return scores, slope


@triton.jit
def row_maxima(scores: tl.tensor, scale: tl.tensor, variant: Variant) -> tl.tensor:
    return tl.max(scores, 1) if variant.general else tl.max(scores, 1) * scale


@triton.jit
def exp_below(scores: tl.tensor, top: tl.tensor, scale: tl.tensor, variant: Variant) -> tl.tensor:
    """Return exp(score - top), for scores as this form holds them."""
    if variant.general:
        exponent = (scores - top) * LOG2_E
    else:
        exponent = scores * (scale * LOG2_E) - top * LOG2_E
    return tl.exp2(exponent)


@triton.jit
def kept(work: Work, pairs: Pairs, variant: Variant) -> tl.tensor:
    """Return 1 for the weights that dropout keeps, else 0. Philox counts by the pair's position."""
    sizes, keep = work.sizes, 1.0
    if variant.general:
        zero = tl.zeros_like(pairs.query + pairs.key)
        keep = zero + 1.0
        if sizes.drop_below != 0:
            seed = (sizes.seed_high.to(tl.int64) << 31) | sizes.seed_low
            bits, _, _, _ = tl.philox(
                seed, zero + pairs.key, zero + pairs.query, zero + pairs.head, zero + work.batch
            )
            keep = tl.where((bits >> 8).to(tl.int32) >= sizes.drop_below, 1.0, 0.0)
    return keep
