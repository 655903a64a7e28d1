"""The forward pass: prefill, decode, split-KV and top-k are one kernel, with a second to merge."""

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
    locate_rows,
    open_sizes,
    packed_queries,
    stream,
)
from attncheck.kernels.triton.arguments import Call, Matrix, Operand, Sizes
from attncheck.kernels.triton.masking import key_tiles, look_ahead, pair, visit, visit_count
from attncheck.kernels.triton.numbers import dot, narrow
from attncheck.kernels.triton.scores import exp_below, kept, row_maxima, score
from attncheck.kernels.triton.softmax import Softmax, empty, finish, merge, raise_top
from attncheck.kernels.triton.variants import Variant

# Weights lie in [0, 1]. Raising them before they are rounded uses more of a format's range.
FP8_WEIGHT_SCALE = tl.constexpr(128.0)
HALF_WEIGHT_SCALE = tl.constexpr(2.0**15)


class Rows(NamedTuple):
    """What stays the same while a program walks along the keys."""

    queries: Tokens
    q: Any
    q_tail: Any
    k: Any
    v: Any
    scale: Any  # with the descales of Q and K
    v_descale: Any


@triton.jit
def attend(
    call: Call, sealed: Sizes, out: Operand, lse: Matrix, partials: tl.tensor, variant: Variant
) -> None:
    """Run the forward pass, in one program for each tile of rows, split, KV head and sequence."""
    sizes = open_sizes(sealed)
    part, split = tl.program_id(0) // sizes.splits, tl.program_id(0) % sizes.splits
    work, tile, first, last = locate_rows(call, sizes, part, variant)
    if first >= work.length_q:
        return

    queries = packed_queries(work, tile, variant)
    q, q_tail = load(call.q, queries, variant.dim), 0.0
    if variant.tail:
        q_tail = load(call.q, queries, variant.tail, variant.dim)
    scale, v_descale = call.scale, 1.0
    if call.k.pointer.dtype.element_ty.is_fp8() and not variant.token_scales:
        scale *= tl.load(element(call.qk_descale, work.batch, work.head_kv))
        v_descale = tl.load(element(call.v_descale, work.batch, work.head_kv))
    k = stream(call.k, work, work.start_k, work.length_k, variant.keys, variant)
    v = stream(call.v, work, work.start_k, work.length_k, variant.keys, variant)
    rows = Rows(queries, q, q_tail, k, v, scale, v_descale)

    tiles = key_tiles(work, first, last, split, variant)
    softmax = empty(variant)
    for number in range(visit_count(tiles)):
        key_tile, on_edge = visit(tiles, number)
        softmax = _visit(work, rows, softmax, key_tile, on_edge, variant)

    if sizes.splits == 1:
        finish(work, queries, softmax, out, lse)
    else:
        pointers = _partial(partials, tl.program_id(0), variant)
        tl.store(pointers.top, softmax.top, queries.valid)
        tl.store(pointers.total, softmax.total, queries.valid)
        tl.store(pointers.weighted, softmax.weighted, queries.valid[:, None])


@triton.jit
def merge_splits(
    call: Call, sealed: Sizes, out: Operand, lse: Matrix, partials: tl.tensor, variant: Variant
) -> None:
    """Merge the splits' results, in one program for each tile of rows, KV head and sequence."""
    sizes = open_sizes(sealed)
    part = tl.program_id(0)
    work, tile, _, _ = locate_rows(call, sizes, part, variant)
    queries = packed_queries(work, tile, variant)
    softmax = empty(variant)
    for split in range(sizes.splits):
        pointers = _partial(partials, part * sizes.splits + split, variant)
        top = tl.load(pointers.top, queries.valid, float("-inf"))
        total = tl.load(pointers.total, queries.valid, 0.0)
        values = tl.load(pointers.weighted, queries.valid[:, None], 0.0)
        softmax = merge(softmax, Softmax(top, total, values))
    finish(work, queries, softmax, out, lse)


@triton.jit
def _partial(partials: tl.tensor, program: tl.tensor, variant: Variant) -> Softmax:
    """Return pointers to one program's float32 result, with its LSE as a maximum and a sum."""
    rows = tl.arange(0, variant.rows)
    start = partials + program.to(tl.int64) * (variant.rows * (variant.dim + 2))
    values = start + 2 * variant.rows + rows[:, None] * variant.dim + tl.arange(0, variant.dim)
    return Softmax(start + rows, start + variant.rows + rows, values)


@triton.jit
def _visit(
    work: Work, rows: Rows, softmax: Softmax, tile: tl.tensor, on_edge: tl.tensor, variant: Variant
) -> Softmax:
    """Add one tile of keys to the softmax."""
    call = work.call
    keys = keys_from(work, tile * variant.keys, rows.queries.first, variant)
    pairs = pair(rows.queries, keys, 1)
    visible, anything = look_ahead(work, pairs, variant)
    if anything:
        dtype: tl.constexpr = call.q.pointer.dtype.element_ty
        k = narrow(fetch(rows.k, keys, variant), dtype)
        products = dot(rows.q, tl.trans(k))
        if variant.tail:
            k_tail = narrow(load(call.k, keys, variant.tail, variant.dim), dtype)
            products = dot(rows.q_tail, tl.trans(k_tail), products)
        if variant.token_scales:
            products *= _token_scales(call.k_scales, keys)[None, :]
        elif variant.general and call.k.pointer.dtype.element_ty.is_fp8():
            products *= _page_descales(work, call.k_scales, keys)[None, :]

        scores, _ = score(work, products, rows.scale, pairs, visible, on_edge, variant)
        raised, top = raise_top(softmax, row_maxima(scores, rows.scale, variant))
        weights = exp_below(scores, top[:, None], rows.scale, variant)
        total = raised.total + tl.sum(weights, 1)
        weights *= kept(work, pairs, variant)

        v = k if variant.shared_kv else narrow(fetch(rows.v, keys, variant), dtype)
        if variant.token_scales:
            values = raised.weighted + _times_codes(work, keys, weights, v)
        elif call.v.pointer.dtype.element_ty.is_fp8():
            values = raised.weighted + _times_fp8(work, rows, keys, weights, v, variant)
        else:
            values = dot(narrow(weights, dtype), v, raised.weighted)
        softmax = Softmax(raised.top, total, values)
    return softmax


@triton.jit
def _times_fp8(
    work: Work, rows: Rows, keys: Tokens, weights: tl.tensor, v: tl.tensor, variant: Variant
) -> tl.tensor:
    """Return `weights @ v` in real values. Each tile starts a new sum: FP8 sums keep few bits."""
    dtype: tl.constexpr = work.call.q.pointer.dtype.element_ty
    if variant.general:
        # The weights carry each page's descale, relative to the largest. That takes more range
        # than FP8 has, so this product is in 16 bits.
        by_key = _page_descales(work, work.call.v_scales, keys)
        largest = tl.maximum(tl.max(tl.where(keys.valid, by_key, 0.0)), 2.0**-126)
        weights *= tl.where(keys.valid, by_key / largest * HALF_WEIGHT_SCALE, 0.0)[None, :]
        half: tl.constexpr = tl.float16 if dtype.is_fp8() else dtype
        values = dot(narrow(weights, half), narrow(v, half)) * (largest / HALF_WEIGHT_SCALE)
    elif dtype.is_fp8():
        values = dot(narrow(weights * FP8_WEIGHT_SCALE, dtype), v) * (1 / FP8_WEIGHT_SCALE)
    else:
        values = dot(narrow(weights, dtype), v)
    return values * rows.v_descale


@triton.jit
def _times_codes(work: Work, keys: Tokens, weights: tl.tensor, v: tl.tensor) -> tl.tensor:
    """Return `weights @ v` in real values, where each token of V has a scale.

    The codes are exact in 16 bits, so the weights carry the scales. Each row is rounded relative to
    its own largest term, on which a hidden key has no effect.
    """
    terms = weights * _token_scales(work.call.v_scales, keys)[None, :]
    unit = tl.maximum(tl.max(tl.abs(terms), 1) / HALF_WEIGHT_SCALE, 2.0**-126)
    dtype: tl.constexpr = work.call.q.pointer.dtype.element_ty
    return dot(narrow(terms * (1 / unit)[:, None], dtype), v) * unit[:, None]


@triton.jit
def _token_scales(scales: Matrix, keys: Tokens) -> tl.tensor:
    return tl.load(element(scales, keys.outer, keys.head, keys.slot), keys.valid, 0.0)


@triton.jit
def _page_descales(work: Work, descales: Matrix, keys: Tokens) -> tl.tensor:
    present = tl.where(keys.valid, work.sizes.has_page_descales, 0) != 0
    return tl.load(element(descales, keys.outer, keys.head), present, 1.0)
