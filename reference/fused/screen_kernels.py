"""The screen in three sweeps: the values in float64, and the main terms of their sigmas.

The terms are those of `budget/screen.py` for weights of 16 bits. Their sums are in bf16. A small
problem gets both from one launch. For a large one it is quicker to sweep again for the sigmas
alone, with operands of 16 bits.
"""

import triton
import triton.language as tl

from attncheck.reference.budget import screen_gradients
from attncheck.reference.fused import approximate, tiles
from attncheck.reference.fused.approximate import FP32, square
from attncheck.reference.fused.arguments import ByQuery, Form, Job, Narrow, Results, ScreenCosts
from attncheck.reference.fused.tiles import Tile, Work
from attncheck.reference.fused.value_kernels import (
    HEADROOM,
    exact_dot,
    finite,
    tile_products,
    tile_scores,
)

_SLACK = tl.constexpr(screen_gradients.SLACK)
_SURE = tl.constexpr(screen_gradients.SURE)
_FAINT = tl.constexpr(screen_gradients.FAINT)
_COUNTS = ["batch_step", "head_step", "row_step", "step", "heads", "rows", "dim", "padded", "width"]


@triton.jit(do_not_specialize=[*_COUNTS, "copies"], do_not_specialize_on_alignment=["source"])
def widen(
    source: tl.tensor,
    wide: tl.tensor,
    squares: tl.tensor,
    narrow: tl.tensor,
    batch_step: int,
    head_step: int,
    row_step: int,
    step: int,
    heads: int,
    rows: int,
    dim: int,
    padded: int,
    width: int,
    copies: int,
) -> None:
    """Store an operand padded with zeros: in float64, squared in bf16, and if `copies` in bf16."""
    line = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None]
    column = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    row, head, batch = line % padded, line // padded % heads, line // padded // heads
    place = batch * batch_step + head * head_step + row * row_step + column.to(tl.int64) * step
    x = tl.load(source + place, (row < rows) & (column < dim), 0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    place = line * width + column
    tl.store(wide + place, x.to(tl.float64))
    tl.store(squares + place, square(x))
    if copies != 0:
        tl.store(narrow + place, x.to(tl.float32))


@triton.jit
def forward(
    job: Job, narrow: Narrow, given: ScreenCosts, rows: ByQuery, out: Results, form: Form
) -> None:
    """Store out and LSE with their sigmas, and which rows see no key."""
    work, costs = tiles.begin(job, form), ScreenCosts(*[tl.load(each) for each in given])
    weighted = tl.zeros((form.own, form.columns), tl.float64)
    squares = tl.zeros((form.own, form.columns), tl.float32)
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
                if form.budget:
                    squares *= square(rescale)
            weights = tl.exp(scores - finite(level))
            total, seen = total + weights, seen + tile.visible.to(tl.int32)
            weights *= tile.dropout
            weighted = exact_dot(weights, tiles.other_rows(job.v, work, tile, form), weighted)
            if form.budget:
                v_squared = tiles.other_rows(narrow.v_squared, work, tile, form)
                squares = approximate.dot(square(weights), v_squared, squares)

    sink = tl.load(rows.sink_logits + work.head)
    top = finite(tl.maximum(tl.max(tops, 1, keep_dims=True), sink))
    rescale, keys = tl.exp(level - top), tl.sum(seen, 1, keep_dims=True)
    of_keys = tl.sum(total, 1, keep_dims=True) * rescale
    denominator = of_keys + tl.exp(sink - top)
    lse, denominator = top + tl.log(denominator), tl.maximum(denominator, 1.0)
    weighted *= rescale / denominator
    variance = costs.weight_unit * squares * square(rescale / denominator)
    weighted = tl.where(tl.abs(top) > costs.largest_top, float("nan"), weighted)
    _store(out, work, weighted, variance, keys, costs, work.length_q, form)

    relative = FP32 * (4 + keys / 16 + 2 * tl.abs(lse)) + costs.merge_unit * tl.abs(top)
    sigma = _SURE * (relative + costs.exp_unit * of_keys / denominator)
    in_use = _own(work, form) < work.length_q
    sigma = tl.where(in_use, sigma, float("inf"))
    tiles.store_totals(rows.lse.value, work, tl.reshape(lse, (form.own,)), form)
    tiles.store_totals(rows.lse.sigma, work, tl.reshape(sigma, (form.own,)), form)
    is_empty = tl.where(in_use & (keys == 0), 1, 0)
    tiles.store_totals(rows.is_empty, work, tl.reshape(is_empty, (form.own,)), form)


@triton.jit
def forward_sigmas(
    job: Job, narrow: Narrow, given: ScreenCosts, rows: ByQuery, out: Results, form: Form
) -> None:
    """Store the sigma of an out that has been stored."""
    work, costs = tiles.begin(job, form), ScreenCosts(*[tl.load(each) for each in given])
    lse = finite(tl.load(tiles.own_rows(rows.lse.value, work, form)))[:, None].to(tl.float32)
    squares, seen = tl.zeros((form.own, form.columns), tl.float32), _none_seen(form)
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            weights = tl.exp(tile_scores(job, work, tile, form)[0] - lse) * tile.dropout
            seen = _counted(seen, tile, form)
            v_squared = tiles.other_rows(narrow.v_squared, work, tile, form)
            squares = approximate.dot(square(weights), v_squared, squares)
    _store(out, work, squares, costs.weight_unit * squares, seen, costs, work.length_q, form)


@triton.jit
def along_keys(
    job: Job,
    narrow: Narrow,
    given: ScreenCosts,
    rows: ByQuery,
    out: Results,
    dq: Results,
    form: Form,
) -> None:
    """Store dQ with its sigma, and each row's delta with its variance."""
    work, costs = tiles.begin(job, form), ScreenCosts(*[tl.load(each) for each in given])
    in_use = _own(work, form) < work.length_q
    delta, in_delta = tl.zeros((form.own,), tl.float64), tl.zeros((form.own,), tl.float32)
    for step in range(work.sizes.steps if form.wide else 1):
        dout = tiles.own_step(job.dout, work, step, form)
        delta += tl.sum(dout.to(tl.float64) * tiles.own_step(out.value, work, step, form), 1)
        if form.budget:
            sigma = tl.where(in_use, tiles.own_step(out.sigma, work, step, form), 0.0)
            in_delta += tl.sum(square(dout) * square(sigma), 1)
    dtype: tl.constexpr = tl.float64 if form.exact else tl.float32
    lse = finite(tl.load(tiles.own_rows(rows.lse.value, work, form)))[:, None].to(dtype)

    weighted = tl.zeros((form.own, form.columns), tl.float64)
    noise, pull = tl.zeros(weighted.shape, tl.float32), tl.zeros(weighted.shape, tl.float32)
    by_key, seen = tl.zeros((form.own, form.other), tl.float32), _none_seen(form)
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            scores, chain = tile_scores(job, work, tile, form)
            dweights = tile_products(job.dout, job.v, work, tile, form) * tile.dropout
            p = tl.exp(scores - lse)
            terms = p * (dweights - delta.to(dtype)[:, None]) * chain
            if form.exact:
                weighted = exact_dot(terms, tiles.other_rows(job.k, work, tile, form), weighted)
            if form.budget:
                p, chain = p.to(tl.float32), chain.to(tl.float32)
                rounded = costs.weight_unit * square(p * dweights.to(tl.float32))
                by_key, seen = by_key + rounded, _counted(seen, tile, form)
                variance = rounded * square(chain) + _rounding(terms, costs.ds_tiny, costs)
                k_squared = tiles.other_rows(narrow.k_squared, work, tile, form)
                noise = approximate.dot(variance, k_squared, noise)
                k = tiles.other_rows(narrow.k, work, tile, form)
                pull = approximate.dot(p * chain, k, pull)
    in_delta += 2 * tl.sum(by_key, 1) + costs.value_unit * square(delta)
    noise += _SLACK * in_delta[:, None] * square(pull) + costs.scaled_floor
    _store(dq, work, weighted, noise, seen, costs, work.length_q, form)
    tiles.store_totals(rows.delta, work, delta, form)
    tiles.store_totals(rows.delta_variance, work, in_delta, form)


@triton.jit
def along_queries(
    job: Job,
    narrow: Narrow,
    given: ScreenCosts,
    rows: ByQuery,
    dk: Results,
    dv: Results,
    form: Form,
) -> None:
    """Store each query head's share of dK and dV, with its sigma."""
    work, costs = tiles.begin(job, form), ScreenCosts(*[tl.load(each) for each in given])
    for_k = tl.zeros((form.own, form.columns), tl.float64)
    for_v = tl.zeros(for_k.shape, tl.float64)
    k_noise, v_noise = tl.zeros(for_k.shape, tl.float32), tl.zeros(for_k.shape, tl.float32)
    seen = _none_seen(form)
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            scores, chain = tile_scores(job, work, tile, form)
            dweights = tile_products(job.dout, job.v, work, tile, form) * tile.dropout
            p = tl.exp(
                scores - finite(tiles.of_queries(rows.lse.value, work, tile)).to(scores.dtype)
            )
            terms = p * (dweights - tiles.of_queries(rows.delta, work, tile).to(p.dtype)) * chain
            if form.exact:
                dout = tiles.other_rows(job.dout, work, tile, form)
                for_v = exact_dot(p * tile.dropout, dout, for_v)
                for_k = exact_dot(terms, tiles.other_rows(job.q, work, tile, form), for_k)
            if form.budget:
                p, in_delta = p.to(tl.float32), tiles.of_queries(rows.delta_variance, work, tile)
                seen = _counted(seen, tile, form)
                variance = costs.weight_unit * square(dweights) + in_delta
                variance = square(p) * square(chain) * variance
                variance += _rounding(terms, costs.ds_tiny, costs)
                q_squared = tiles.other_rows(narrow.q_squared, work, tile, form)
                k_noise = approximate.dot(variance, q_squared, k_noise)
                variance = _rounding(p, costs.weight_tiny, costs)
                if form.extras:
                    variance = (variance + costs.dropout_unit * square(p)) * square(tile.dropout)
                dout_squared = tiles.other_rows(narrow.dout_squared, work, tile, form)
                v_noise = approximate.dot(variance, dout_squared, v_noise)
    seen = tl.where(
        work.sizes.group == 1, seen, 0
    )  # a share may be far larger than its group's sum
    _store(dk, work, for_k, k_noise + costs.scaled_floor, seen, costs, work.length_k, form)
    _store(dv, work, for_v, v_noise, seen, costs, work.length_k, form)


@triton.jit
def _rounding(x: tl.tensor, tiny: tl.tensor, costs: ScreenCosts) -> tl.tensor:
    """Return the variance of rounding x as a weight, which may underflow. `tiny` is squared."""
    return tl.maximum(costs.weight_unit * square(x), tl.minimum(square(x), tiny))


@triton.jit
def _none_seen(form: Form) -> tl.tensor:
    return tl.zeros((form.own, 1), tl.int32)


@triton.jit
def _counted(seen: tl.tensor, tile: Tile, form: Form) -> tl.tensor:
    """Add a tile to each row's count of terms, which matters only in a large problem."""
    if not form.exact:
        seen += tl.sum(tile.visible.to(tl.int32), 1, keep_dims=True)
    return seen


@triton.jit
def _own(work: Work, form: Form) -> tl.tensor:
    return (work.start + tl.arange(0, form.own))[:, None]


@triton.jit
def _store(
    results: Results,
    work: Work,
    value: tl.tensor,
    noise: tl.tensor,
    terms: tl.tensor,
    costs: ScreenCosts,
    length: tl.tensor,
    form: Form,
) -> None:
    """Store a result. A sigma that overflowed allows nothing, and one in the padding anything."""
    if form.exact:
        tiles.store(results.value, work, value, form)
    else:
        value = tiles.own_step(results.value, work, work.column // form.depth, form)
    if form.budget:
        relative = costs.value_unit + square(terms * (FP32 / 16))  # as in `truncated_additions`
        variance = _SURE * (noise + relative * square(value) + costs.result_floor)
        sigma = tl.where(variance < float("inf"), tl.sqrt(tl.maximum(variance - _FAINT, 0.0)), 0.0)
        sigma = tl.where(_own(work, form) < length, sigma, float("inf"))
        tiles.store(results.sigma, work, sigma, form)
