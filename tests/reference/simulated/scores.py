"""From q.k to the result of exp, with the soft cap and the bias."""

import torch

from .cases import Exact, declared
from .machine import (
    BF16,
    E4M3,
    FP16,
    FP32,
    LOG2E,
    MANY,
    approximate_tanh,
    cast,
    chop,
    error,
    flush,
    matrix_unit,
    normal,
    one_by_one,
    products,
    uniform,
    unit,
)


def dot_additions(term):
    def summed(roundings, add, dim, dtype):
        terms = cast(uniform(0, 1, 2000, dim), dtype) * cast(uniform(0, 1, 2000, dim), dtype)
        return add(terms) - terms.sum(-1), term(roundings, dim) * terms.sum(-1)

    yield summed(declared(), matrix_unit, 128, FP16)
    for dim in (2, 16, 576):
        yield summed(declared("dtype=fp32"), one_by_one, dim, FP32)
    yield summed(declared("dtype=fp32", matmul="tf32"), lambda x: matrix_unit(x, 8), 128, FP16)
    fp8 = declared("fp8=e4m3fn fp8_operands=qkv")
    yield summed(fp8, lambda x: matrix_unit(x, 32, 13, 0), 128, E4M3)


def dot_variance(term):
    def multiplied(roundings, q, k, operand):
        got = matrix_unit(products(operand(q), operand(k)))
        return got - q @ k.mT, term(roundings, q, k, q @ k.mT).sqrt()

    q, k = cast(uniform(0, 1, 2, 1, 1, 48, 128), FP16)
    yield multiplied(declared("dtype=fp16"), q, k, lambda x: x)
    q, k = cast(normal(2, 1, 1, 48, 128) * 2**-12, FP16)
    yield multiplied(declared("dtype=fp16"), q, k, lambda x: x)
    yield multiplied(declared("dtype=fp16", flush_subnormals=True), q, k, lambda x: flush(x, FP16))
    q, k = cast(normal(2, 1, 1, 48, 128), FP32)
    yield multiplied(declared("dtype=fp32", matmul="tf32"), q, k, lambda x: chop(x, 10))


def flushed(term):
    q, k = cast(normal(128, 16) * 2**-13, FP16), normal(16, 128)
    roundings = declared("dtype=fp16", flush_subnormals=True)
    yield (flush(q, FP16) - q) @ k, term(roundings, q) @ k.abs()


def tf32_operands(term):
    roundings = declared("dtype=fp32", matmul="tf32")
    for q, k in (normal(2, 1, 1, 128, 64), uniform(0, 1, 2, 1, 1, 128, 64)):
        yield chop(q, 10) @ chop(k, 10).mT - q @ k.mT, term(roundings, q, k, q @ k.mT).sqrt()


def prescaled_operands(term):
    x = Exact(prescaled=True)
    q, k, sigma = x.block.q, x.block.k, term(x.roundings, x.block).sqrt()
    yield error(q * x.scale, BF16) @ k.mT, sigma
    root = x.scale**0.5
    yield cast(q * root, BF16) @ cast(k * root, BF16).mT - x.block.raw, sigma


def prescaled_underflow(term):
    x = Exact("dtype=fp16 scale=0.00001", prescaled=True)
    q, k, sigma = x.block.q, x.block.k, term(x.roundings, x.block, x.duplicates.longest_key).sqrt()
    yield error(q * x.scale, FP16) @ k.mT, sigma
    yield q @ error(k * x.scale, FP16).mT, sigma


def like_significands(term):
    equal_elements = normal(1, 1, 128, 1).expand(-1, -1, -1, 32).to(BF16)
    x = Exact("", {"k": equal_elements}, prescaled=True)
    errors = x.block.q @ error(x.block.k * x.scale, BF16).mT
    yield errors, term(x.roundings, x.block, x.duplicates).sqrt()
    x = Exact("values=uniform", prescaled=True, rounding="truncate")
    errors = chop(x.block.q * x.scale, 7) @ x.block.k.mT - x.block.raw
    yield errors, term(x.roundings, x.block, x.duplicates).sqrt()


def scaled_product(term):
    dots, scale = normal(MANY) * 8, uniform(0.05, 0.3, MANY)
    for dtype, scores in ((BF16, "input"), (FP32, "fp32")):
        errors = cast(cast(dots, dtype) * scale, dtype) - dots * scale
        yield errors, term(declared(scores=scores), dots * scale).sqrt()


def addition(term):
    scores, added = cast(normal(MANY), BF16), normal(MANY) * 4
    errors = cast(scores + cast(added, BF16), BF16) - (scores + added)
    yield errors, term(declared(scores="input"), added, scores + added).sqrt()


def subtracted_maximum(term):
    for top in (cast(normal(MANY) * 1000, FP32), torch.zeros(MANY).double()):
        scores = cast(top - uniform(0, 20, MANY), FP32)
        sigma = term(top, top - scores).sqrt()
        s, m = scores.float(), top.float()
        for weights in ((s * LOG2E - m * LOG2E).exp2(), ((s - m) * LOG2E).exp2(), (s - m).exp()):
            yield weights.double().log() - (scores - top), sigma


def narrow_exp(term):
    gap = uniform(0, 10, MANY)
    errors = (-gap).to(BF16).exp().double().log() + gap
    yield errors, term(declared(scores="input"), gap).sqrt()


def polynomial_exp(term):
    """Use the cubic through 1 at 0 that fits 2^x best on [0, 1], by least relative squares."""
    x = uniform(0, 1, MANY, 1)
    powers, wanted = x ** torch.arange(1, 4) / x.exp2(), 1 - 1 / x.exp2()
    yield powers @ torch.linalg.lstsq(powers, wanted).solution - wanted, term() ** 0.5


def moved_tanh(term):
    for x in (normal(MANY), uniform(2, 8, MANY)):
        yield cast(x, BF16).tanh() - x.tanh(), term(x.tanh().abs(), unit(BF16) * x.abs())


def inexact_tanh(term):
    x = cast(normal(MANY), BF16)
    value = x.tanh().abs()
    yield approximate_tanh(x) - x.tanh(), term(declared(), value)
    from_exp = 1 - 2 / ((2 * x.float()).exp() + 1)
    yield from_exp - x.tanh(), term(declared(fast_tanh=False), value)
    yield error(x.tanh(), BF16), term(declared(scores="input", fast_tanh=False), value)


def cancelling_slope(term):
    for x in (uniform(1, 4, MANY), normal(MANY)):
        value = x.tanh().abs()
        yield value.square() - cast(value, BF16).square(), term(value, unit(BF16) * value)


def rounded_bias(term):
    for bias in (normal(MANY) * 16, normal(MANY) * 1e-5):
        sigma = term(declared("dtype=fp16", rounded_bias=True), bias).sqrt()
        yield error(bias * LOG2E, FP16) / LOG2E, sigma
        yield error(bias, FP16), sigma
