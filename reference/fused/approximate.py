"""Scores, weights and dP to a few digits, with their errors, for the budget's kernels.

The budget must not grow by these kernels' own roundings. So whatever they are unsure of, they take
at the small end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.reference.budget import roundings
from attncheck.reference.fused import tiles
from attncheck.reference.fused.arguments import Costs, Form, Job, Softmax
from attncheck.reference.fused.tiles import Tile, Work

# The interpreter gets bf16 products wrong. There, numbers are rounded by hand and stay in float32.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FP32 = tl.constexpr(roundings.FP32)
SURELY = tl.constexpr(0.98)  # a number under this share of a limit is under it in float64 too
_LARGEST_ERROR = tl.constexpr(100.0)  # of a score


class Scores(NamedTuple):
    log_weights: Any
    errors: Any
    chain: Any  # d score / d (q.k)
    chain_error: Any


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Multiply in bf16, which has the range of float32."""
    return tl.dot(_bf16(a), _bf16(b), accumulator)


@triton.jit
def _bf16(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        bits = (x.to(tl.float32).to(tl.int32, bitcast=True) + 0x8000) & -0x10000
        x = bits.to(tl.float32, bitcast=True)
    elif x.dtype != tl.bfloat16:
        x = x.to(tl.float32).to(tl.bfloat16)
    return x


@triton.jit
def square(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return x * x


@triton.jit
def underflow(x: tl.tensor, normal: tl.tensor, tiny: tl.tensor) -> tl.tensor:
    """Return what underflow takes from x, as `Rounding.underflow` does."""
    return tl.where(tl.abs(x) < SURELY * normal, tl.maximum(tl.minimum(x, tiny), -tiny), 0.0)


@triton.jit
def _products(
    queried: tl.tensor, keyed: tl.tensor, work: Work, tile: Tile, form: Form
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the sums of the product's terms, of their magnitudes, and of their squares."""
    exact: tl.constexpr = tl.float64 if keyed.dtype.element_ty == tl.float64 else tl.float32
    products = tl.zeros((form.own, form.other), exact)
    mass, squares = tl.zeros(products.shape, tl.float32), tl.zeros(products.shape, tl.float32)
    for step in range(work.sizes.steps if form.wide else 1):
        own, other = tiles.factors(queried, keyed, work, tile, step, form)
        products = tl.dot(own, other, products, input_precision="ieee", out_dtype=exact)
        mass = dot(tl.abs(own), tl.abs(other), mass)
        if form.rounded_operands:
            squares = dot(square(own), square(other), squares)
    return products.to(tl.float32), mass, squares


@triton.jit
def scores(job: Job, softmax: Softmax, costs: Costs, work: Work, tile: Tile, form: Form) -> Scores:
    """Return the tile's log weights and their errors, after the plain `score_errors`."""
    scale, cap = work.scales.softmax, work.scales.cap
    products, mass, squares = _products(job.q, job.k, work, tile, form)
    total, chain, chain_error = products * scale, scale, 0.0
    variance = square(costs.score_steps * mass) + costs.score_value * square(total)
    if form.rounded_operands:
        variance += costs.score_squares * squares
    doubt = costs.own_steps * tl.abs(scale) * mass
    if form.extras:
        chain, chain_error = chain + tl.zeros_like(total), tl.zeros_like(total)
        if work.sizes.has_cap != 0:
            value, slope = tiles.tanh(total / cap)
            # In float64, the plain path's 1 - tanh^2 ends at 0.
            slope = tl.maximum(slope * tl.exp(-2 * doubt / cap) - 2.0**-50, 0.0)
            argument = tl.sqrt(variance + square(costs.score_unit * total)) / cap
            error = slope * argument + costs.tanh_unit * tl.abs(value) + 2 * FP32
            total, variance = cap * value, square(cap * error)
            chain, chain_error = chain * slope, 2 * scale * error * (tl.abs(value) + error)
            doubt += 8 * FP32 * tl.abs(total)
        if work.sizes.has_bias != 0:
            total += tile.bias
            variance += square(costs.score_unit * tile.bias) + square(costs.score_unit * total)
        if work.slope != 0:
            alibi = tiles.alibi(work, tile)
            total += alibi
            variance += square(costs.score_unit * alibi) + square(costs.score_unit * total)
    top = tiles.of_queries(softmax.top, work, tile)
    gap = tl.abs(total - top)
    in_exp = 2 * FP32 * (1 + tl.abs(top) + gap)
    variance += square(in_exp) + square(costs.narrow_unit * (1 + gap)) + square(costs.exp_unit)
    log_weights = -gap - doubt - in_exp - tiles.of_queries(softmax.log_total, work, tile)
    errors = tl.where(variance < _LARGEST_ERROR**2, tl.sqrt(variance), _LARGEST_ERROR)
    return Scores(tl.where(tile.visible, log_weights, float("-inf")), errors, chain, chain_error)


@triton.jit
def dweights(
    job: Job, softmax: Softmax, costs: Costs, work: Work, tile: Tile, form: Form
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return dP, dP - delta, and the variance of dP."""
    products, mass, squares = _products(job.dout, job.v, work, tile, form)
    dp, delta = products * tile.dropout, tiles.of_queries(softmax.delta, work, tile)
    variance = square(costs.dp_steps * mass)
    if form.rounded_operands:
        variance += square(costs.operand_unit) * (2 * squares + square(dp))
    variance = variance * tile.dropout * tile.dropout + square(costs.weight_unit * dp)
    variance += square(underflow(dp, costs.weight_normal, costs.weight_tiny))
    doubt = costs.own_steps * mass * tile.dropout + 2 * FP32 * tl.abs(delta)
    centred = dp - delta
    return dp, centred - tl.maximum(tl.minimum(centred, doubt), -doubt), variance
