"""The budget's sums over keys or queries, after the plain ones in `budget/`.

Every weight is multiplied by a gain, so that the squares of faint ones stay in range. With x the
summed operand, the sums are: variances times x^2, two kinds of signed errors times x, and with
fp32 inputs the terms' magnitudes.
"""

import triton
import triton.language as tl

from attncheck.reference.budget import roundings
from attncheck.reference.fused import approximate, tiles
from attncheck.reference.fused.approximate import SURELY, square, underflow
from attncheck.reference.fused.arguments import Costs, Errors, Form, Job, Softmax
from attncheck.reference.fused.tiles import Tile, Work

REACH = tl.constexpr(roundings.SCORE_REACH)
LOG_PEAK = tl.constexpr(11.0)  # a gain lifts the largest weight to this ...
LARGEST_LOG_GAIN = tl.constexpr(70.0)  # ... as far as it can
_LARGEST_LOG_REACH = tl.constexpr(25.0)


@triton.jit
def forward(
    job: Job,
    softmax: Softmax,
    given: Costs,
    errors: Errors,
    sums: tl.tuple,
    totals: tl.tuple,
    form: Form,
) -> None:
    """Store the sums for out. The signed errors are those of moved weights, and of underflow."""
    work, costs = tiles.begin(job, form), Costs(*[tl.load(each) for each in given])
    log_gain = tl.load(tiles.own_rows(errors.log_gain, work, form))[:, None]
    gain, factor = tl.exp(log_gain), tl.load(tiles.own_rows(errors.squares, work, form))[:, None]
    noise, pulls, drift, mass = _zeros(form), _zeros(form), _zeros(form), _zeros(form)
    none = tl.zeros((form.own,), tl.float32)
    all_moved, of_the_sum, row_error, all_squares, all_lost = none, none, none, none, none
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            scores = approximate.scores(job, softmax, costs, work, tile, form)
            copies, dropout = _key_copies(errors, work, tile), tile.dropout
            p = tl.exp(scores.log_weights + log_gain)
            reach = tl.exp(tl.minimum(scores.log_weights + REACH * scores.errors, 0.0) + log_gain)
            moved = copies * square(tl.minimum(reach * scores.errors, gain))
            # The output is mostly this key's own value, and the difference is beyond bf16.
            moved = tl.where(p > gain / 2, 0.0, moved)
            lost = underflow(p, costs.weight_normal * gain, costs.weight_tiny * gain)
            variance = moved + copies * (square(lost) + factor * square(p))
            v = tiles.summed_operand(job, work, tile, form)
            noise = approximate.dot(variance * dropout * dropout, square(v), noise)
            pulls, drift = (
                approximate.dot(moved * dropout, v, pulls),
                approximate.dot(lost * dropout, v, drift),
            )
            if form.fp32:
                mass = approximate.dot(p * dropout, tl.abs(v), mass)
            all_moved += tl.sum(moved, 1)
            of_the_sum += tl.sum(reach * scores.errors, 1)
            row_error += tl.sum(p * scores.errors, 1)
            all_squares += tl.sum(copies * square(p), 1)
            all_lost += tl.sum(lost, 1)
    _store(sums, work, (noise, pulls, drift, mass), form)
    found = (all_moved, of_the_sum, row_error, all_squares, all_lost)
    for index in tl.static_range(5):
        tiles.store_totals(totals[index], work, found[index], form)


@triton.jit
def gradient(
    job: Job,
    softmax: Softmax,
    given: Costs,
    errors: Errors,
    sums: tl.tuple,
    totals: tl.tuple,
    form: Form,
) -> None:
    """Store the sums for dQ, dK or dV. The signed errors are the drift, and delta's.

    In dQ, the latter is for a sigma of 1, and the total is the keys' part of delta's variance.
    """
    work, costs = tiles.begin(job, form), Costs(*[tl.load(each) for each in given])
    log_gain = tl.load(tiles.own_rows(errors.log_gain, work, form))[:, None]
    gain, factor = tl.exp(log_gain), tl.load(tiles.own_rows(errors.squares, work, form))[:, None]
    normal, tiny = costs.weight_normal * gain, costs.weight_tiny * gain
    noise, drift, deltas, mass = _zeros(form), _zeros(form), _zeros(form), _zeros(form)
    in_delta = tl.zeros((form.own,), tl.float32)
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            scores = approximate.scores(job, softmax, costs, work, tile, form)
            p, reach, p_error = _recomputed(scores, log_gain, errors, work, tile)
            p_lost, x = underflow(p, normal, tiny), tiles.summed_operand(job, work, tile, form)
            if form.by_keys:
                copies = tiles.of_queries(errors.query_copies, work, tile)
            else:
                copies = _key_copies(errors, work, tile)
            if form.result == "dv":
                terms, signed = p * tile.dropout, (p_error + p_lost) * tile.dropout
                variance = square(signed)
            else:
                dp, centred, dp_variance = approximate.dweights(
                    job, softmax, costs, work, tile, form
                )
                signed, variance = _ds_errors(p, reach, p_error, p_lost, tiny, centred, dp_variance)
                terms, from_slope = p * centred * scores.chain, reach * centred * scores.chain_error
                lost = underflow(terms, normal * costs.later_scale, tiny * costs.later_scale)
                signed = signed * scores.chain + from_slope + lost
                variance = variance * square(scores.chain) + square(from_slope) + square(lost)
                from_delta = reach * scores.chain
                if form.result == "dq":
                    moved = square((costs.weight_unit * p + p_lost) * dp) + square(p) * dp_variance
                    moved += square(tl.minimum(p * scores.errors, gain) * centred)
                    in_delta += tl.sum(copies * moved, 1)
                else:
                    from_delta *= tiles.of_queries(errors.delta, work, tile)
                    variance += square(from_delta)
                    from_delta *= tiles.of_queries(errors.agreement, work, tile)
                deltas = approximate.dot(from_delta, x, deltas)
            noise = approximate.dot(copies * (variance + factor * square(terms)), square(x), noise)
            drift = approximate.dot(signed, x, drift)
            if form.fp32:
                mass = approximate.dot(tl.abs(terms), tl.abs(x), mass)
    _store(sums, work, (noise, drift, deltas, mass), form)
    if form.result == "dq":
        tiles.store_totals(totals[0], work, in_delta, form)


@triton.jit
def bias_gradient(
    job: Job,
    softmax: Softmax,
    given: Costs,
    errors: Errors,
    sums: tl.tuple,
    totals: tl.tuple,
    form: Form,
) -> None:
    """Store the four sums of `summed_variance`, in float64. Each weight has a gain of its own."""
    work, costs = tiles.begin(job, form), Costs(*[tl.load(each) for each in given])
    factor = tl.load(tiles.own_rows(errors.squares, work, form))[:, None]
    for number in range(work.visits):
        tile = tiles.visit(job, work, number, form)
        if tile.any_visible:
            scores = approximate.scores(job, softmax, costs, work, tile, form)
            log_gain = tl.minimum(LOG_PEAK - scores.log_weights, LARGEST_LOG_GAIN)
            gain = tl.exp(log_gain)
            p, reach, p_error = _recomputed(scores, log_gain, errors, work, tile)
            tiny = costs.weight_tiny * gain
            p_lost = underflow(p, costs.weight_normal * gain, tiny)
            _, centred, dp_variance = approximate.dweights(job, softmax, costs, work, tile, form)
            signed, variance = _ds_errors(p, reach, p_error, p_lost, tiny, centred, dp_variance)
            ds, from_delta = p * centred, reach * tiles.of_queries(errors.delta, work, tile)
            lost = underflow(ds, costs.result_normal * gain, costs.result_tiny * gain)
            variance += factor * square(ds) + square(lost) + square(from_delta)
            copies = tiles.of_queries(errors.query_copies, work, tile)
            variance *= copies * _key_copies(errors, work, tile)
            from_delta *= tiles.of_queries(errors.agreement, work, tile)
            loss = 1 / gain.to(tl.float64)
            parts = (variance * loss, signed + lost, from_delta, tl.abs(ds))
            place = tiles.offsets(job.bias, work.batch, work.head, tile.query, tile.key)
            for index in tl.static_range(4):
                tl.atomic_add(sums[index] + place, parts[index] * loss, tile.visible, sem="relaxed")


@triton.jit
def _recomputed(
    scores: approximate.Scores, log_gain: tl.tensor, errors: Errors, work: Work, tile: Tile
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a weight of the backward pass, the most that it could become, and its error."""
    log_p = scores.log_weights + log_gain
    log_reach = log_p + REACH * scores.errors + tiles.of_queries(errors.log_lift, work, tile)
    reach = tl.exp(tl.minimum(log_reach, _LARGEST_LOG_REACH))
    return tl.exp(log_p), reach, reach * (scores.errors + tiles.of_queries(errors.lse, work, tile))


@triton.jit
def _ds_errors(
    p: tl.tensor,
    reach: tl.tensor,
    p_error: tl.tensor,
    p_lost: tl.tensor,
    tiny: tl.tensor,
    centred: tl.tensor,
    dp_variance: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the drift and the variance of dS."""
    variance = square(p_error * centred) + square(reach) * dp_variance + square(p_lost * centred)
    return (p_error + tl.where(p < SURELY * tiny, p_lost, 0.0)) * centred, variance


@triton.jit
def _key_copies(errors: Errors, work: Work, tile: Tile) -> tl.tensor:
    return tl.load(errors.key_copies + work.first_key + tile.key)


@triton.jit
def _zeros(form: Form) -> tl.tensor:
    return tl.zeros((form.own, form.columns), tl.float32)


@triton.jit
def _store(sums: tl.tuple, work: Work, found: tl.tuple, form: Form) -> None:
    for index in tl.static_range(4 if form.fp32 else 3):
        tiles.store(sums[index], work, found[index], form)
