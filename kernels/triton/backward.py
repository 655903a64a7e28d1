"""The backward pass. Each gradient has one writer and a fixed order, so it is deterministic.

One kernel walks along the keys for dQ and dBias, and a second along the queries for dK and dV.
Both recompute the weights from LSE.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.triton.addressing import (
    Tokens,
    Work,
    element,
    fetch,
    keys_from,
    load,
    locate,
    locate_rows,
    open_sizes,
    packed_queries,
    per_query,
    queries_from,
    store,
    stream,
)
from attncheck.kernels.triton.arguments import Call, Matrix, Operand, Sizes
from attncheck.kernels.triton.masking import (
    Pairs,
    key_tiles,
    look_ahead,
    pair,
    query_tiles,
    visit,
    visit_count,
)
from attncheck.kernels.triton.numbers import dot, narrow
from attncheck.kernels.triton.scores import exp_below, kept, score
from attncheck.kernels.triton.variants import Variant

STATISTICS_TILE = tl.constexpr(128)  # a multiple of every tile of queries


class Gradients(NamedTuple):
    out: Operand
    dout: Operand
    lse: Matrix
    dlse: Matrix
    has_dlse: Any
    # (batch, head, 2, padded length): LSE and delta = rowsum(dout * out) - dlse, which the first
    # kernel writes for the second to load in whole aligned tiles.
    statistics: Any
    dq: Operand
    dk: Operand
    dv: Operand
    dscores: Matrix  # dBias, before its broadcast axes are summed
    wants_dscores: Any


class Rows(NamedTuple):
    """What stays the same along the keys. K and V are streams."""

    queries: Tokens
    q: Any
    dout: Any
    lse: Any
    delta: Any
    k: Any
    v: Any


class Columns(NamedTuple):
    """What stays the same along the queries. Q and dout are streams."""

    keys: Tokens
    k: Any
    v: Any
    q: Any
    dout: Any


@triton.jit
def along_keys(call: Call, sealed: Sizes, gradients: Gradients, variant: Variant) -> None:
    """Compute dQ, dBias and delta, in one program for each tile of rows, KV head and sequence."""
    sizes = open_sizes(sealed)
    work, tile, first, last = locate_rows(call, sizes, tl.program_id(0), variant)
    if first >= work.length_q:
        return

    queries = packed_queries(work, tile, variant)
    dout, out = (
        load(gradients.dout, queries, variant.dim),
        load(gradients.out, queries, variant.dim),
    )
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    if gradients.has_dlse > 0:
        delta -= tl.load(per_query(gradients.dlse, queries), queries.valid, 0.0)
    lse = tl.load(per_query(gradients.lse, queries), queries.valid, 0.0)
    lse = tl.where(lse == float("-inf"), 0.0, lse)  # an empty row's weights are exp(-inf - 0)
    lse_place, delta_place = _statistics(work, gradients, queries)
    tl.store(lse_place, lse, queries.valid)
    tl.store(delta_place, delta, queries.valid)
    k = stream(call.k, work, work.start_k, work.length_k, variant.keys, variant)
    v = stream(call.v, work, work.start_k, work.length_k, variant.keys, variant)
    q = load(call.q, queries, variant.dim)
    rows = Rows(queries, q, dout, lse, delta, k, v)

    tiles = key_tiles(work, first, last, 0, variant)
    dq = tl.zeros((variant.rows, variant.dim), tl.float32)
    for number in range(visit_count(tiles)):
        key_tile, on_edge = visit(tiles, number)
        dq = _visit_keys(work, gradients, rows, dq, key_tile, on_edge, variant)
    store(gradients.dq, queries, dq * call.scale)


@triton.jit
def _visit_keys(
    work: Work,
    gradients: Gradients,
    rows: Rows,
    dq: tl.tensor,
    tile: tl.tensor,
    on_edge: tl.tensor,
    variant: Variant,
) -> tl.tensor:
    keys = keys_from(work, tile * variant.keys, 0, variant)
    pairs = pair(rows.queries, keys, 1)
    visible, anything = look_ahead(work, pairs, variant)
    if anything:
        k = fetch(rows.k, keys, variant)
        v = fetch(rows.v, keys, variant)
        products, dweights = dot(rows.q, tl.trans(k)), dot(rows.dout, tl.trans(v))
        lse, delta = rows.lse[:, None], rows.delta[:, None]
        _, dscores, slope = _recompute(
            work, products, dweights, lse, delta, pairs, visible, on_edge, variant
        )
        if variant.general and gradients.wants_dscores != 0:
            where = element(gradients.dscores, work.batch, pairs.head, pairs.query, pairs.key)
            tl.store(where, dscores, visible)
        dq = dot(narrow(dscores * slope, k.dtype), k, dq)
    return dq


@triton.jit
def along_queries(call: Call, sealed: Sizes, gradients: Gradients, variant: Variant) -> None:
    """Compute dK and dV, in one program for each tile of keys, KV head and sequence."""
    sizes = open_sizes(sealed)
    count = tl.cdiv(sizes.max_k, variant.keys)
    work = locate(call, sizes, tl.program_id(0) // count)
    first = tl.program_id(0) % count * variant.keys
    if first >= work.length_k:
        return

    keys = keys_from(work, first, 0, variant)
    k, v = load(call.k, keys, variant.dim), load(call.v, keys, variant.dim)
    q = stream(call.q, work, work.start_q, work.length_q, variant.rows, variant)
    dout = stream(gradients.dout, work, work.start_q, work.length_q, variant.rows, variant)
    columns = Columns(keys, k, v, q, dout)

    tiles = query_tiles(work, first, first + variant.keys - 1, variant)
    dk = tl.zeros((variant.keys, variant.dim), tl.float32)
    dv = tl.zeros((variant.keys, variant.dim), tl.float32)
    visits = visit_count(tiles)
    for number in range(visits * sizes.group):  # the same tiles for each query head of the group
        tile, on_edge = visit(tiles, number % visits)
        queries = queries_from(work, tile * variant.rows, number // visits, variant)
        dk, dv = _visit_queries(work, gradients, columns, queries, dk, dv, on_edge, variant)
    store(gradients.dk, keys, dk * call.scale)
    store(gradients.dv, keys, dv * call.dropout_scale)


@triton.jit
def _visit_queries(
    work: Work,
    gradients: Gradients,
    columns: Columns,
    queries: Tokens,
    dk: tl.tensor,
    dv: tl.tensor,
    on_edge: tl.tensor,
    variant: Variant,
) -> tuple[tl.tensor, tl.tensor]:
    """Add one tile to dK and dV. It is (keys, queries), so that no result needs transposing."""
    pairs = pair(queries, columns.keys, 0)
    visible, anything = look_ahead(work, pairs, variant)
    if anything:
        q = fetch(columns.q, queries, variant)
        dout = fetch(columns.dout, queries, variant)
        lse_place, delta_place = _statistics(work, gradients, queries)
        lse, delta = tl.load(lse_place)[None, :], tl.load(delta_place)[None, :]
        products, dweights = dot(columns.k, tl.trans(q)), dot(columns.v, tl.trans(dout))
        weights, dscores, slope = _recompute(
            work, products, dweights, lse, delta, pairs, visible, on_edge, variant
        )
        dv = dot(narrow(weights, q.dtype), dout, dv)
        dk = dot(narrow(dscores * slope, q.dtype), q, dk)
    return dk, dv


@triton.jit
def _statistics(work: Work, gradients: Gradients, queries: Tokens) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the queries' LSE and delta."""
    sizes = work.sizes
    length = tl.cdiv(sizes.max_q, STATISTICS_TILE) * STATISTICS_TILE
    head = work.batch.to(tl.int64) * (sizes.heads_kv * sizes.group) + queries.head
    lse = gradients.statistics + head * (2 * length) + queries.position
    return lse, lse + length


@triton.jit
def _recompute(
    work: Work,
    products: tl.tensor,
    dweights: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    pairs: Pairs,
    visible: tl.tensor,
    on_edge: tl.tensor,
    variant: Variant,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the weights that dropout kept, the scores' gradient, and the soft cap's slope."""
    call = work.call
    scores, slope = score(work, products, call.scale, pairs, visible, on_edge, variant)
    weights, keep = exp_below(scores, lse, call.scale, variant), kept(work, pairs, variant)
    if variant.general:
        dweights *= keep * call.dropout_scale
    return weights * keep, weights * (dweights - delta), slope
