"""Products over keys or queries: their operands, their additions and their stored results."""

import torch

from attncheck.reference.attention.grouped import over_keys
from attncheck.reference.budget.products import running_sum as relative_error
from attncheck.reference.budget.products import terms_of
from attncheck.reference.budget.totals import merged_splits

from .cases import count, declared
from .machine import (
    BF16,
    E4M3,
    FP16,
    FP32,
    MANY,
    accumulated,
    by_tiles,
    cast,
    chop,
    error,
    flush,
    matrix_unit,
    normal,
    one_by_one,
    products,
    uniform,
)


def _relative(add, terms, factor):
    """Return a sum's errors, and the factor times the budget's size of a running sum."""
    value = terms.sum(-1)
    return add(terms) - value, factor * (terms.square().sum(-1) + value.square()).sqrt()


def _weighted(rows, length):
    return normal(rows, length).exp() * uniform(0, 1, rows, length)


def _equal(rows, length):
    return cast(uniform(1, 2, rows, 1), FP32).expand(-1, length)


def _cancelling(rows, length):
    """Return terms whose sum climbs for half of the way, and then comes back."""
    return uniform(0, 1, rows, length) * (torch.arange(length) - length / 2 + 0.5).sign()


def truncated_additions(term):
    for terms in (normal(256, 4096), normal(2000, 16)):
        yield _relative(matrix_unit, terms, term(declared(), count(terms)))
    for terms in (_weighted(32, 2**15), _weighted(2000, 16)):
        yield _relative(one_by_one, terms, term(declared("dtype=fp32"), count(terms)))


def one_signed_terms(term):
    terms = _weighted(128, 4096)
    value = terms.sum(-1)
    yield matrix_unit(terms) - value, term(declared(), value, value, count(terms)).sqrt()


def tiled_additions(term):
    for size in (64, 1024):
        for terms in (_equal(32, 2**17), _weighted(8, 2**17), (4 * normal(8, 2**17)).exp()):
            yield _relative(lambda x, size=size: by_tiles(x, size), terms, term(count(terms)))


def narrow_accumulator(term):
    narrow = declared().to("input")
    for terms in (normal(512, 1024), _weighted(512, 1024), normal(2000, 16)):
        yield _relative(lambda x: accumulated(x, BF16), terms, term(narrow, count(terms)))


def running_sum(term):
    terms = normal(256, 2048)
    yield _relative(matrix_unit, terms, term(declared(), count(terms), "fp32"))
    yield _relative(lambda x: accumulated(x, FP16), terms, term(declared(), count(terms), "fp16"))
    tiled = declared("dtype=fp32", drifting_sums=False)
    yield _relative(lambda x: by_tiles(x, 64), terms, term(tiled, count(terms), "fp32"))


def cancelling_additions(term):
    for terms in (_cancelling(256, 4096), _cancelling(2000, 8)):
        yield one_by_one(terms) - terms.sum(-1), term(count(terms)) * terms.abs().sum(-1)


def cancelling_tiles(term):
    for size, length in ((64, 2**16), (64, 256), (1024, 4096)):
        terms = _cancelling(64, length)
        yield by_tiles(terms, size) - terms.sum(-1), term(count(terms)) * terms.abs().sum(-1)


def accumulator_underflow(term):
    terms, narrow = normal(512, 1024) * 1e-7, declared().to("fp16")
    yield accumulated(terms, FP16) - terms.sum(-1), term(narrow, count(terms)).sqrt()


def narrow_partials(term):
    def merged(terms):
        return cast(terms.unflatten(-1, (4, -1)).sum(-1), BF16).sum(-1)

    for terms in (normal(2000, 256), _weighted(2000, 256)):
        yield _relative(merged, terms, term(declared(partials="input")) ** 0.5)


def rounded_weights(term):
    w, x = uniform(0.01, 1, 128, 256), normal(256, 64)
    for roundings, rounded in (
        (declared(), cast(w, BF16)),
        (declared(rounding="truncate"), chop(w, 7)),
        (declared("fp8=e4m3fn fp8_operands=qkv"), cast(w * 128, E4M3) / 128),
    ):
        yield (rounded - w) @ x, (term(roundings) * w.square() @ x.square()).sqrt()


def rounded_result(term):
    total, equal_weight = normal(MANY), uniform(0, 1, MANY)
    value = equal_weight * total
    sigma = term(declared()) ** 0.5 * value.abs()
    yield error(value, BF16), sigma
    yield cast(cast(equal_weight, BF16) * total, BF16) - value, sigma


def result_underflow(term):
    value = normal(MANY) * 1e-5
    yield error(value, FP16), term(declared("dtype=fp16")) ** 0.5
    yield flush(value, FP16) - value, term(declared("dtype=fp16", flush_subnormals=True)) ** 0.5
    yield error(value, FP16), term(declared("dtype=fp32", partials="fp16")) ** 0.5


def prescaled_summands(term):
    w, x, scale = normal(128, 256), cast(normal(256, 64), BF16), 32**-0.5
    yield w @ error(x * scale, BF16) / scale, (term(declared(), w) @ x.square()).sqrt()


def prescaled_summand_underflow(term):
    x, scale = cast(normal(MANY), FP16), 1e-5
    yield error(x * scale, FP16) / scale, term(declared("dtype=fp16"), x, scale)


def sum_variance(term):
    def multiplied(fields, dtype, x):
        roundings, w = declared(fields), normal(1, 1, 32, 512).exp()
        terms = terms_of(roundings, over_keys, w, x, (0 * w, 0 * w), torch.ones(()), 0)
        add = one_by_one if dtype == FP32 else matrix_unit
        got = cast(add(products(cast(w, dtype), x.mT)), dtype)
        return got - w @ x, term(roundings, terms, w @ x, count(w), "fp32").sqrt()

    for fields, dtype in (("dtype=bf16", BF16), ("dtype=fp16", FP16), ("dtype=fp32", FP32)):
        for x in (normal(1, 1, 512, 32), uniform(0, 1, 1, 1, 512, 32)):
            yield multiplied(fields, dtype, cast(x, dtype))


def equal_terms_one_by_one():
    terms = _equal(128, 4096)
    return _relative(
        one_by_one, terms, relative_error(declared("dtype=fp32"), count(terms), "fp32")
    )


def stalled_accumulator():
    terms = uniform(0, 1, 32, 2**14)
    factor = relative_error(declared(), count(terms), "bf16")
    return _relative(lambda x: accumulated(x, BF16), terms, factor)


def unpromoted_fp8_sum():
    terms = cast(uniform(0, 1, 32, 4096), E4M3) * cast(uniform(0, 1, 32, 4096), E4M3)
    factor = relative_error(declared("fp8=e4m3fn fp8_operands=qkv"), count(terms), "fp32")
    return _relative(lambda x: matrix_unit(x, 32, 13, 0), terms, factor)


def stalled_lse():
    parts = cast(normal(200, 1024, 32).logsumexp(-1) - uniform(8e4, 1e5, 200, 1), FP32)
    lse, total = parts[:, 0], 1
    for part in parts[:, 1:].T:
        both = cast(torch.logaddexp(lse, part), FP32)
        lse, total = both, total * (lse - both).exp() + (part - both).exp()
    return total - 1, merged_splits(lse)


BEYOND_THE_BUDGET = equal_terms_one_by_one, stalled_accumulator, unpromoted_fp8_sum, stalled_lse
