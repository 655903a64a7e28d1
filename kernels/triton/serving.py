"""Checks on the arguments of the serving features, which also put them as the kernels read them."""

from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.kernels.triton.checks import Optionals, require
from attncheck.kernels.triton.variants import MAX_LENGTH

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Masks(NamedTuple):
    sizes: dict[str, int]  # the fields of `Sizes` that switch them on
    ranges: Tensor | None
    tree: Tensor | None
    blocks: Tensor | None


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool


def masks(
    optional: Optionals,
    scores: tuple[int, int, int, int],
    chunk: int | None,
    ranges: Tensor | None,
    tree: Tensor | None,
    blocks: Tensor | None,
    block_shape: tuple[int, int] | None,
) -> Masks:
    """Return the structured masks for scores of this shape."""
    (batch, heads, queries, keys), sizes = scores, {}
    if chunk is not None:
        require(_is_count(chunk), "attention_chunk must be an integer of at least 1, or None")
        sizes["chunk"] = min(chunk, MAX_LENGTH)
    if ranges is not None:
        ranges = optional.fitted("bidirectional_ranges", ranges, (batch, None, None))
        is_sound = ranges.dtype in (torch.int32, torch.int64) and ranges.shape[2] == 2
        require(is_sound, "bidirectional_ranges must be integers of shape (batch, ranges, 2)")
        if ranges.dtype == torch.int64:
            ranges = ranges.clamp(-MAX_LENGTH, MAX_LENGTH).int()
        sizes["ranges"] = ranges.shape[1]
    if tree is not None:
        tree = _bools(optional, "tree_mask", tree, (batch, queries, queries))
        sizes["has_tree_mask"] = True
    require((blocks is None) == (block_shape is None), "block_mask and block_shape go together")
    if blocks is not None and block_shape is not None:
        is_pair = isinstance(block_shape, tuple | list) and len(block_shape) == 2
        is_sound = is_pair and all(map(_is_count, block_shape))
        require(is_sound, "block_shape must be (queries, keys), each an integer of at least 1")
        rows, columns = (min(int(each), MAX_LENGTH) for each in block_shape)
        shape = (batch, heads, -(-queries // rows), -(-keys // columns))
        blocks = _bools(optional, "block_mask", blocks, shape)
        sizes |= {"block_rows": rows, "block_keys": columns}
    return Masks(sizes, ranges, tree, blocks)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _bools(optional: Optionals, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    tensor = optional.fitted(name, tensor, shape)
    require(tensor.dtype == torch.bool, f"{name} must be bool")
    return tensor.view(torch.uint8)


def token_scales(
    optional: Optionals,
    k: Tensor,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    is_nhd: bool,
    shared_kv: bool,
) -> tuple[Tensor, Tensor]:
    """Return the scales of K and V as (batch or page, head, token, 1). `k` has its heads first."""
    if v_scales is None and shared_kv:
        v_scales = k_scales
    if k_scales is None or v_scales is None:
        raise ValueError("k_scales and v_scales go together, unless v is a view of k")
    shape = (*(k.transpose(1, 2) if is_nhd else k).shape[:-1], 1)

    def arranged(name: str, scales: Tensor) -> Tensor:
        _require_shape(optional, name, scales, shape)
        require(scales.dtype == torch.float32, f"{name} must be float32")
        return scales.transpose(1, 2) if is_nhd else heads_first(scales)

    return arranged("k_scales", k_scales), arranged("v_scales", v_scales)


def new_tokens(
    optional: Optionals, q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None, v_new: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """Return the new keys and values, if there are any. `k` and `v` have their heads first."""
    if k_new is None or v_new is None:
        require(k_new is v_new, "k_new and v_new go together")
        return None
    for name, new, cache in (("k", k_new, k), ("v", v_new, v)):
        shape = (len(q), cache.shape[1], *q.shape[2:-1], cache.shape[-1])
        _require_shape(optional, f"{name}_new", new, shape)
        fits = new.dtype in _FLOATS if q.element_size() == 1 else new.dtype == q.dtype
        require(fits, f"{name}_new must have q's dtype, or 16 or 32 bits if q is FP8")
        axes = zip(cache.shape, cache.stride(), strict=True)
        is_writable = not cache.numel() or all(step or size == 1 for size, step in axes)
        require(is_writable, f"{name}_new is written into {name}, which cannot be broadcast")
    return k_new, v_new


def rotary(
    optional: Optionals, q: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: bool
) -> Rotary | None:
    if cos is None or sin is None:
        require(cos is sin, "rotary_cos and rotary_sin go together")
        return None
    optional.require_here("rotary_cos", cos)
    most = q.shape[-1] // 2
    fits = cos.dim() == 2 and 0 < cos.shape[1] <= most
    require(fits, f"rotary_cos must be (positions, pairs), with 1 to {most} pairs")
    _require_shape(optional, "rotary_sin", sin, tuple(cos.shape))
    require(q.element_size() > 1, "an FP8 q cannot be turned")
    fits = cos.dtype == sin.dtype and cos.dtype in (torch.float32, q.dtype)
    require(fits, "rotary_cos and rotary_sin must both be float32, or both have q's dtype")
    return Rotary(cos, sin, bool(interleaved))


def heads_first(tensor: Tensor) -> Tensor:
    """Return a view of four axes. A packed tensor, (token, head, dim), is one batch for all."""
    return tensor if tensor.dim() == 4 else tensor.transpose(0, 1)[None]


def _require_shape(optional: Optionals, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    optional.require_here(name, tensor)
    require(tensor.shape == shape, f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
