"""Masking: which pairs are visible, and from that, which tiles need a visit or a mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.triton.addressing import Tokens, Work, element
from attncheck.kernels.triton.variants import MAX_LENGTH, Variant

_FAR = tl.constexpr(2 * MAX_LENGTH)  # past the reach of every window
_LONGEST = tl.constexpr(MAX_LENGTH)


class Pairs(NamedTuple):
    """The positions in a tile of scores. The fields broadcast against each other."""

    query: Any
    head: Any
    key: Any  # _FAR where there is none
    query_valid: Any


class Tiles(NamedTuple):
    """The tiles to visit: [0, sinks) and [start, stop). Those in the core need no mask.

    The general form masks every tile, so there the core means nothing.
    """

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
    if variant.structured:
        inside = _inside_structure(work, pairs)
    else:
        inside_right = tl.where(pairs.query_valid, position + sizes.right, -1) - pairs.key
        inside = tl.minimum(inside_right, _unless_sink(work, pairs) - (position - sizes.left))
    if variant.general and sizes.has_mask != 0:
        where = element(work.call.mask, work.batch, pairs.head, pairs.query, pairs.key)
        inside = tl.load(where, inside >= 0, 0).to(tl.int32) - 1
    return inside >= 0


@triton.jit
def _unless_sink(work: Work, pairs: Pairs) -> tl.tensor:
    """Return the keys, with sink tokens moved to where no window leaves them behind."""
    return tl.where(pairs.key < work.sizes.sink_tokens, _FAR, pairs.key)


@triton.jit
def _inside_structure(work: Work, pairs: Pairs) -> tl.tensor:
    """Return a number that is negative where the band, a chunk, the tree or a block hides a key."""
    call, sizes, position = work.call, work.sizes, pairs.query + work.shift
    # A query's window and the ranges that hold it all overlap at its position, so they are one run.
    low, high = _with_ranges(work, position, position, sizes.left, sizes.right)
    chunk_low, chunk_high = _chunks(work, position, position)
    high = tl.where(pairs.query_valid, tl.minimum(high, chunk_high), -1)
    inside = tl.minimum(high - pairs.key, _unless_sink(work, pairs) - low)
    inside = tl.minimum(inside, pairs.key - chunk_low)
    if sizes.block_rows != 0:
        row, column = pairs.query // sizes.block_rows, pairs.key // sizes.block_keys
        block = element(call.block_mask, work.batch, pairs.head, row, column)
        inside = tl.load(block, inside >= 0, 0).to(tl.int32) - 1
    if sizes.has_tree_mask != 0:
        draft = pairs.key - (work.length_k - work.length_q)
        entry = element(call.tree_mask, work.batch, pairs.query, draft)
        shown = tl.load(entry, tl.minimum(inside, draft) >= 0, 1).to(tl.int32)
        inside = tl.minimum(inside, shown - 1)
    return inside


@triton.jit
def _with_ranges(
    work: Work, first: tl.tensor, last: tl.tensor, before: tl.tensor, after: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the ends of what positions `first` to `last` reach, by the window or by a range."""
    low, high = first - before, last + after
    for number in range(work.sizes.ranges):
        start = tl.load(element(work.call.ranges, work.batch, number, 0))
        end = tl.load(element(work.call.ranges, work.batch, number, 1))
        meets = tl.maximum(start, first) <= tl.minimum(end, last)
        low = tl.where(meets, tl.minimum(low, tl.maximum(start, -_LONGEST)), low)
        high = tl.where(meets, tl.maximum(high, tl.minimum(end, _LONGEST)), high)
    return low, high


@triton.jit
def _chunks(work: Work, first: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the ends of the chunks that hold positions `first` to `last`. None is before key 0."""
    size = tl.maximum(work.sizes.chunk, 1)
    low = tl.maximum(first, 0) // size * size
    high = tl.where(last < 0, -1, tl.maximum(last, 0) // size * size + size - 1)
    is_chunked = work.sizes.chunk != 0
    return tl.where(is_chunked, low, -_LONGEST), tl.where(is_chunked, high, _FAR)


@triton.jit
def look_ahead(work: Work, pairs: Pairs, variant: Variant) -> tuple[tl.tensor, tl.tensor]:
    """Return what is visible in a tile, and whether anything is.

    A boolean mask or a block mask can hide a whole tile anywhere, so the general form looks at each
    before it loads it. The other forms visit no hidden tile, and mask only those on an edge.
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
    before, after = sizes.left, sizes.right
    if variant.structured:
        before, after = _structured_reach(work, first, last, before, after)
    band = _band(first, last, before, after, work.length_k, variant.keys)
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
    before, after = sizes.right, sizes.left
    if variant.structured:
        before, after = _structured_reach(work, first, last, before, after)
    band = _band(first - work.shift, last - work.shift, before, after, work.length_q, variant.rows)
    stop = tl.where(first < sizes.sink_tokens, tl.cdiv(work.length_q, variant.rows), band.stop)
    return Tiles(band.sinks, band.start, band.core_start, band.core_stop, stop)


@triton.jit
def _structured_reach(
    work: Work, first: tl.tensor, last: tl.tensor, before: tl.tensor, after: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the window's sides, widened by ranges and cut by chunks. Both are symmetric."""
    low, high = _with_ranges(work, first, last, before, after)
    chunk_low, chunk_high = _chunks(work, first, last)
    return first - tl.maximum(low, chunk_low), tl.minimum(high, chunk_high) - last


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
