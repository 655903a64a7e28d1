"""Attention and its gradients, with every step in float64."""

import triton
import triton.language as tl

from attncheck.reference.fused import tiles
from attncheck.reference.fused.arguments import Form, Job, Softmax
from attncheck.reference.fused.tiles import Tile, Work

# The sums are rescaled only when a score has risen this far above the level that they are at.
HEADROOM = tl.constexpr(16.0)


@triton.jit
def forward(job: Job, sums: tl.tuple, totals: tl.tuple, form: Form) -> None:
    """Store V's sum weighted by exp(score - top), and the totals: top, the weights, the keys."""
    work = tiles.begin(job, form)
    weighted = tl.zeros((form.own, form.columns), tl.float64)
    level = tl.full((form.own, 1), float("-inf"), tl.float64)
    # A row may lie in several warps, so these are reduced along it only at the end.
    tops = tl.full((form.own, form.other), float("-inf"), tl.float64)
    total, seen = tl.zeros(tops.shape, tl.float64), tl.zeros(tops.shape, tl.int32)
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            scores = tile_scores(job, work, tile, form)[0]
            tops = tl.maximum(tops, scores)
            if tl.max((tops > level + HEADROOM).to(tl.int32)) != 0:
                raised = tl.max(tops, 1, keep_dims=True)
                rescale = tl.exp(level - finite(raised))
                level, total, weighted = raised, total * rescale, weighted * rescale
            weights = tl.exp(scores - finite(level))
            total, seen = total + weights, seen + tile.visible.to(tl.int32)
            v = tiles.summed_operand(job, work, tile, form)
            weighted = exact_dot(weights * tile.dropout, v, weighted)
    top = tl.max(tops, 1)
    rescale = tl.exp(level - finite(top)[:, None])
    tiles.store(sums[0], work, weighted * rescale, form)
    tiles.store_totals(totals[0], work, top, form)
    tiles.store_totals(totals[1], work, tl.sum(total * rescale, 1), form)
    tiles.store_totals(totals[2], work, tl.sum(seen, 1).to(tl.float64), form)


@triton.jit
def gradient(job: Job, softmax: Softmax, sums: tl.tuple, totals: tl.tuple, form: Form) -> None:
    """Store a gradient for each query head. dV's totals: a key's top log weight, its queries."""
    work = tiles.begin(job, form)
    weighted = tl.zeros((form.own, form.columns), tl.float64)
    peaks = tl.full((form.own, form.other), float("-inf"), tl.float32)
    seen = tl.zeros(peaks.shape, tl.int32)
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            scores, chain = tile_scores(job, work, tile, form)
            scores -= tiles.of_queries(softmax.top, work, tile)
            log_weights = scores - tiles.of_queries(softmax.log_total, work, tile)
            if form.result == "dv":
                terms = tl.exp(log_weights) * tile.dropout
                peaks = tl.maximum(peaks, log_weights.to(tl.float32))
                seen += tile.visible.to(tl.int32)
            else:
                dweights = tile_products(job.dout, job.v, work, tile, form) * tile.dropout
                delta = tiles.of_queries(softmax.delta, work, tile)
                terms = tl.exp(log_weights) * (dweights - delta)
                if form.result != "dbias":
                    terms *= chain
            if form.result == "dbias":
                place = tiles.offsets(job.bias, work.batch, work.head, tile.query, tile.key)
                tl.atomic_add(sums[0] + place, terms, tile.visible, sem="relaxed")
            else:
                weighted = exact_dot(terms, tiles.summed_operand(job, work, tile, form), weighted)
    if form.result != "dbias":
        tiles.store(sums[0], work, weighted, form)
    if form.result == "dv":
        tiles.store_totals(totals[0], work, tl.max(peaks, 1).to(tl.float64), form)
        tiles.store_totals(totals[1], work, tl.sum(seen, 1).to(tl.float64), form)


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def tile_scores(job: Job, work: Work, tile: Tile, form: Form) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores, -inf where hidden, and their derivative by q.k."""
    scales = work.scales
    scores, chain = tile_products(job.q, job.k, work, tile, form) * scales.softmax, scales.softmax
    if form.extras:
        chain += tl.zeros_like(scores)
        if work.sizes.has_cap != 0:
            value, slope = tiles.tanh(scores / scales.cap)
            scores, chain = scales.cap * value, chain * slope
        scores = scores + tile.bias + tiles.alibi(work, tile)
    return tl.where(tile.visible, scores, float("-inf")), chain


@triton.jit
def tile_products(
    queried: tl.tensor, keyed: tl.tensor, work: Work, tile: Tile, form: Form
) -> tl.tensor:
    dtype: tl.constexpr = tl.float64 if form.exact else tl.float32
    products = tl.zeros((form.own, form.other), dtype)
    for step in range(work.sizes.steps if form.wide else 1):
        own, other = tiles.factors(queried, keyed, work, tile, step, form)
        products = tl.dot(own, other, products, input_precision="ieee", out_dtype=dtype)
    return products


@triton.jit
def exact_dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, accumulator, input_precision="ieee", out_dtype=tl.float64)
