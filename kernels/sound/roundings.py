"""Fused kernels, each with the arithmetic of some library or GPU."""

import itertools

import torch
from torch import Tensor

from attncheck.kernels.sound import flash
from attncheck.kernels.sound.catalogue import EVERY_DTYPE, sound
from attncheck.kernels.sound.flash import Recipe, Results
from attncheck.kernels.sound.masking import Window, diagonals
from attncheck.reference.arithmetic import Arithmetic

_schedules = itertools.count()


def _toward_zero(values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to(dtype)
    grew = rounded.float().abs() > values.abs()
    return (rounded.view(torch.int16) - grew.to(torch.int16)).view(dtype)


def _flushed(values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to(dtype)
    return rounded.masked_fill(rounded.abs() < torch.finfo(dtype).smallest_normal, 0)


def _inexact_product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, off by up to a float32 ulp of the terms' magnitude.

    The same terms give the same error.
    """
    product, magnitude = a @ b, a.abs() @ b.abs()
    bits = product.view(torch.int32).long() ^ (magnitude.view(torch.int32).long() >> 1)
    share = (bits * 40503 % 65521) / 32760 - 1  # in [-1, 1]; a prime modulus uses every bit
    return product + share * torch.finfo(torch.float32).eps * magnitude


def _product_in_any_order(a: Tensor, b: Tensor) -> Tensor:
    parts = list(zip(a.split(32, -1), b.split(32, -2), strict=True))
    schedule = torch.Generator().manual_seed(next(_schedules))
    total = a.new_zeros((*a.shape[:-1], b.shape[-1]))
    for index in torch.randperm(len(parts), generator=schedule).tolist():
        total += torch.matmul(*parts[index])
    return total


@sound(arithmetic=Arithmetic(rounding="truncate"), deterministic=True)
def truncating(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Tensor | None,
) -> Results:
    """Every conversion to 16 bits rounds toward zero, as in Composable Kernel."""
    visible, recipe = diagonals(q, k, causal, window), Recipe(narrow=_toward_zero)
    return flash.attention(q, k, v, scale, visible, recipe, softcap=softcap, bias=bias)


@sound(arithmetic=Arithmetic(flush_subnormals=True))
def flushing(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
) -> Results:
    """Subnormal inputs, weights and results become 0, as on gfx90a."""
    visible, recipe = diagonals(q, k, causal, window), Recipe(narrow=_flushed)
    return flash.attention(q, k, v, scale, visible, recipe, softcap=softcap)


@sound(arithmetic=Arithmetic(partials="input"), deterministic=True, empty_lse=-torch.inf)
def narrow_partials(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    num_splits: int,
) -> Results:
    """The results of KV splits wait in the input dtype, as in TileGym's decode."""
    visible = diagonals(q, k, causal, window)
    return flash.attention(q, k, v, scale, visible, softcap=softcap, num_splits=num_splits)


@sound()
def lazy_rescaling(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Tensor | None,
) -> Results:
    """The running maximum moves only when a weight would pass 256, as in FlashAttention 4."""
    visible, recipe = diagonals(q, k, causal, window), Recipe(largest_weight=256, tile=64)
    return flash.attention(q, k, v, scale, visible, recipe, softcap=softcap, bias=bias)


@sound(arithmetic=Arithmetic(rounded_sum=True))
def rounded_sum(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    mask: Tensor | None,
) -> Results:
    """The denominator adds the weights after their rounding, as in FlashInfer."""
    visible = diagonals(q, k, causal, window)
    if mask is not None:
        visible = visible & mask
    return flash.attention(q, k, v, scale, visible, Recipe(rounded_sum=True), softcap=softcap)


@sound()
def inexact_products(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    bias: Tensor | None,
) -> Results:
    """Matrix products are not exact even on whole numbers, as on RDNA3."""
    recipe = Recipe(over_dim=_inexact_product, over_tokens=_inexact_product)
    return flash.attention(q, k, v, scale, diagonals(q, k, causal, window), recipe, bias=bias)


@sound(dtypes=EVERY_DTYPE)
def atomics(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    bias: Tensor | None,
) -> Results:
    """Sums over tokens take another order in each call, as they do with atomic adds."""
    recipe = Recipe(over_tokens=_product_in_any_order, tile=512)
    return flash.attention(q, k, v, scale, diagonals(q, k, causal, window), recipe, bias=bias)


@sound(dtypes=EVERY_DTYPE, deterministic=True)
def seeded_dropout(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    dropout_p: float,
    seed: int,
) -> Results:
    """Dropout's mask comes from torch's generator, and is kept for the backward pass."""
    dropout = None
    if dropout_p:
        draws = torch.rand(*q.shape[:3], k.shape[2], generator=torch.Generator().manual_seed(seed))
        dropout = (draws.to(q.device) >= dropout_p) / (1 - dropout_p)
    return flash.attention(q, k, v, scale, diagonals(q, k, causal, window), dropout=dropout)
