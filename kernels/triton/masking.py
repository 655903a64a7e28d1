"""Masking: which pairs are visible, and from that, which tiles need a visit or a mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.triton.addressing import Tokens, Work, element
from attncheck.kernels.triton.variants import MAX_LENGTH, Variant

_FAR = tl.constexpr(2 * MAX_LENGTH)  # past the reach of every window


class Pairs(NamedTuple):
    """The positions in a tile of scores. The fields broadcast against each other."""

    query: Any
    head: Any
    key: Any  # _FAR where there is none
    query_valid: Any


class Tiles(NamedTuple):
    """The tiles to visit: [0, sinks) and [start, stop). Those in the core need no mask."""

    sinks: Any
    start: Any
    core_start: Any
    core_stop: Any
    stop: Any


@triton.jit
def pair(queries: Tokens, keys: Tokens, key_axis: tl.constexpr) -> Pairs:
    """Return the pairs of a tile, with keys along `key_axis` and queries along the other axis."""
    return Pairs(
        tl.expand_dims(queries.position, key_axis),
        tl.expand_dims(queries.head + tl.zeros_like(queries.position), key_axis),
        tl.expand_dims(tl.where(keys.valid, keys.position, _FAR), 1 - key_axis),
        tl.expand_dims(queries.valid, key_axis),
    )


@triton.jit
def visibility(work: Work, pairs: Pairs, variant: Variant) -> tl.tensor:
    sizes, position = work.sizes, pairs.query + work.shift
    # How far inside each bound the key lies. Integers serve better than booleans, of which a GPU
    # holds few, and which Triton fails to carry out of a branch and into a float32 product.
    inside_right = tl.where(pairs.query_valid, position + sizes.right, -1) - pairs.key
    inside_left = tl.where(pairs.key < sizes.sink_tokens, _FAR, pairs.key) - (position - sizes.left)
    inside = tl.minimum(inside_right, inside_left)
    if variant.general and sizes.has_mask != 0:
        where = element(work.call.mask, work.batch, pairs.head, pairs.query, pairs.key)
        inside = tl.load(where, inside >= 0, 0).to(tl.int32) - 1
    return inside >= 0


@triton.jit
def look_ahead(work: Work, pairs: Pairs, variant: Variant) -> tuple[tl.tensor, tl.tensor]:
    """Return what is visible in a tile, and whether anything is.

    A boolean mask can hide a whole tile anywhere, so the general form looks at each before it
    loads it. The other forms visit no hidden tile, and mask only those on an edge.
    """
    if variant.general:
        visible = visibility(work, pairs, variant)
        return visible, tl.max(visible.to(tl.int32)) != 0
    else:
        return True, True


@triton.jit
def key_tiles(
    work: Work, first: tl.tensor, last: tl.tensor, split: tl.tensor, variant: Variant
) -> Tiles:
    """Return one split's tiles for queries `first` to `last`. With top-k, they hold indices."""
    sizes = work.sizes
    first, last = first + work.shift, tl.minimum(last, work.length_q - 1) + work.shift
    band = _band(first, last, sizes.left, sizes.right, work.length_k, variant.keys)
    start, stop = band.start, band.stop
    if variant.general and sizes.topk != 0:
        start, stop = 0 * start, tl.cdiv(sizes.topk, variant.keys)
    sinks = tl.where(split == 0, tl.minimum(tl.cdiv(sizes.sink_tokens, variant.keys), start), 0)
    share = tl.cdiv(stop - start, sizes.splits)
    start, stop = (
        tl.minimum(start + split * share, stop),
        tl.minimum(start + (split + 1) * share, stop),
    )
    return Tiles(sinks, start, band.core_start, band.core_stop, stop)


@triton.jit
def query_tiles(work: Work, first: tl.tensor, last: tl.tensor, variant: Variant) -> Tiles:
    """Return the tiles that see keys `first` to `last`. From a key, the window's sides swap."""
    sizes = work.sizes
    band = _band(
        first - work.shift, last - work.shift, sizes.right, sizes.left, work.length_q, variant.rows
    )
    stop = tl.where(first < sizes.sink_tokens, tl.cdiv(work.length_q, variant.rows), band.stop)
    return Tiles(band.sinks, band.start, band.core_start, band.core_stop, stop)


@triton.jit
def _band(
    first: tl.tensor,
    last: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    size: tl.constexpr,
) -> Tiles:
    """Return the tiles that any of positions `first` to `last` reaches, and those all cover."""
    start = _clamp(first - before, 0, length) // size
    stop = tl.cdiv(_clamp(last + after + 1, 0, length), size)
    core_start = tl.cdiv(_clamp(last - before, 0, length), size)
    core_stop = _clamp(first + after + 1, 0, length) // size
    return Tiles(0 * start, start, core_start, core_stop, stop)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def visit_count(tiles: Tiles) -> tl.tensor:
    return tiles.sinks + tiles.stop - tiles.start


@triton.jit
def visit(tiles: Tiles, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile that comes `number`th, and whether it is on an edge and so needs a mask."""
    tile = tl.where(number < tiles.sinks, number, tiles.start + number - tiles.sinks)
    return tile, (tile < tiles.core_start) | (tile >= tiles.core_stop)
