"""Operands that are turned, stored anew or quantised, an FP8 output, and a user's score_mod."""

import dataclasses

import torch
from judging import problem_of

from attncheck import Arithmetic, Case, Quantised
from attncheck.reference.attention.values import Attention
from attncheck.reference.budget.quantising import rounding_sigma as half_step
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.problem import Functions

from .cases import Exact, declared
from .machine import (
    BF16,
    E4M3,
    FP16,
    FP32,
    approximate_tanh,
    cast,
    chop,
    error,
    matrix_unit,
    normal,
    products,
    uniform,
)

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def in_integers(x, largest):
    step = x.abs().amax(-1, keepdim=True) / largest
    return (x / step).round() * step


def in_e2m1(x, scale):
    return E2M1[((x / scale).abs()[..., None] - E2M1).abs().argmin(-1)] * scale * x.sign()


def rounding_sigma(term):
    x = normal(1, 1, 400, 32)
    peak = x.abs().amax(-1, keepdim=True)
    yield in_integers(x, 127) - x, term(Quantised("int8", tokens=1), x)
    yield in_integers(x, 7) - x, term(Quantised("int4", tokens=1), x)
    yield error(x * 448 / peak, E4M3) * peak / 448, term(Quantised("e4m3fn", tokens=1), x)
    # The scale is the next power of 2 up, or as in the MX specification down, which saturates.
    for exponent in ((peak / 6).log2().ceil(), peak.log2().floor() - 2):
        yield in_e2m1(x, exponent.exp2()) - x, term(Quantised("mxfp4"), x)
    yield in_e2m1(x, cast(peak / 6, E4M3)) - x, term(Quantised("nvfp4", dims=32), x)


def leaning_codes(term):
    """Beside one outlier, the other values lie under half a step, or else anywhere."""
    for x in (uniform(0, 0.07, 1, 1, 4096, 64), uniform(0, 1, 1, 1, 4096, 64)):
        x[..., 0] = 1
        sigma = half_step(Quantised("int4", tokens=1), x)
        yield (in_integers(x, 7) - x).sum(2)[..., 1:], term(x, sigma).sum(2)[..., 1:]


def like_elements(term):
    k = uniform(1, 2, 1, 1, 2000, 1) * normal(64).sign()
    q, variance = k[0, 0, 0].sign(), (k / 16).square()
    yield error(k, E4M3) @ q, term(k, variance) @ q


def requantised(term):
    stored = cast(normal(1, 1, 256, 64) * 50, E4M3) * 0.0123
    given, q = cast(stored, BF16), normal(64, 64)
    yield (stored - given) @ q, (term(given, stored) @ q).abs()


def scaled_weight_underflow(term):
    case = Case(dtype="fp16", head_dim=32, values="tiny", quantised="v:int8:1xall")
    problem = problem_of(case)
    (block,), scales = Attention(problem).blocks(128), problem.v_scales.double()
    errors = error(block.applied * scales.mT, FP16) / scales.mT @ block.v
    yield errors, term(Roundings(Arithmetic(), case), block, scales).sqrt()


def with_zero_points(values):
    case = Case(dtype="fp16", seq_k=64, values=values, quantised="kv:int4:1xall:zero")
    problem = problem_of(case)
    (block,) = Attention(problem).blocks(128)
    return problem, block, Roundings(Arithmetic(), case)


def offset_scores(term):
    problem, block, roundings = with_zero_points("normal")
    scales, zeros = (x.double() for x in problem.blocks_of("k"))
    q = cast(2 ** uniform(-14, 0, *block.q.shape), FP16)
    total = matrix_unit(products(q, (block.k / scales + zeros).round()), 8)
    got = (total - cast(q.sum(-1, keepdim=True), FP32) * zeros.mT) * scales.mT
    block = dataclasses.replace(block, q=q)
    offsets = (zeros * scales).expand_as(block.k)
    yield got - q @ block.k.mT, term(roundings, block, offsets).sqrt()


def offset_values(term):
    for values in ("normal", "sharp", "flat"):
        problem, block, _ = with_zero_points(values)
        scales, zeros = (x.double() for x in problem.blocks_of("v"))
        lost = chop(weights := block.applied * scales.mT, 10) - weights
        sigma = term(block, (zeros * scales).expand_as(block.v)).sqrt()
        yield (lost @ (block.v / scales + zeros).round())[sigma > 1e-12], sigma[sigma > 1e-12]


def turning_variance(term):
    for rotation, dtype in (("fp32", FP32), ("input", BF16)):
        problem = problem_of(Case(seq_k=3000, rotary="half"))
        x, y = problem.unturned("q").to(dtype).chunk(2, 3)
        cos, sin = (each.to(dtype) for each in problem.angles("q"))
        got = cast(torch.cat([x * cos - y * sin, y * cos + x * sin], 3), BF16)
        roundings = Roundings(Arithmetic(rotation=rotation), problem.case)
        yield got - problem.real("q"), term(problem, roundings, "q").sqrt()


def fp8_output(term):
    for size in (1, 1e-4):
        out, descale = normal(20_000) * size, torch.tensor(0.02)
        sigma = term(declared("out_dtype=e4m3fn").case, out, descale).sqrt()
        yield error(out / descale, E4M3) * descale, sigma


def uncertain_last_slope(term):
    functions = Functions(score_mod=lambda score, b, h, i, j: score.tanh())
    x = Exact("dtype=fp32 values=peaked score_mod=true", {"functions": functions})
    slope = 1 - approximate_tanh(x.block.raw).square()
    yield x.back.dscores * (slope - x.block.modified.slope), term(x.ds_errors())
