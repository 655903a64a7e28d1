"""The weights, their denominator and LSE."""

import torch

from .cases import Exact, count, declared, log_reach
from .machine import (
    BF16,
    E4M3,
    FP16,
    FP32,
    LOG2E,
    MANY,
    by_tiles,
    cast,
    chop,
    error,
    flush,
    is_subnormal,
    normal,
    one_by_one,
    uniform,
    unit,
)


def moved_weights(term):
    for fields in ("values=offset", "values=uniform", "values=peaked dropout_p=0.3"):
        x = Exact(fields)
        got = (cast(x.block.raw, BF16).softmax(-1) * x.block.dropout) @ x.block.v
        yield got - x.out, term(x.block, (x.p * unit(BF16) * x.block.raw).square()).sqrt()


def lifted_weights(term):
    """Give the leading key a product of which bf16 loses up to 1, and a bias that undoes it."""
    product, scores = uniform(128, 300, 2000), normal(2000, 8)
    scores[:, 0] = 6
    errors, sigmas = torch.zeros_like(scores), torch.zeros_like(scores)
    errors[:, 0], sigmas[:, 0] = error(product, BF16), unit(BF16) * product
    p, reach = scores.softmax(-1), log_reach(scores.softmax(-1), sigmas).clamp_max(0).exp()
    sigma = term(p, reach, (p * sigmas).sum(-1, keepdim=True))
    yield ((scores + errors).softmax(-1) - p)[:, 1:], sigma[:, 1:]


def moved_denominator(term):
    scores = normal(2000, 64) + 6
    for rounded, relative in ((chop(scores, 10), 2**-10), (cast(scores, BF16), unit(BF16))):
        sigmas = relative * scores.abs()
        reach = log_reach(scores.softmax(-1), sigmas).exp()
        yield rounded.logsumexp(-1) - scores.logsumexp(-1), term(reach, sigmas)[:, 0]


def rescaled_rows(term):
    values, total = normal(2000, 8), uniform(1, 100, 2000, 1)
    out = values / total
    yield values / cast(total, BF16) - out, term(out, unit(BF16)).sqrt()


def rounded_denominator(term):
    for fields, rounding in (
        ("", "nearest"),
        ("values=ties", "nearest"),
        ("values=offset softcap=1.0", "nearest"),
        ("values=flat scale=0.001", "nearest"),
        ("", "truncate"),
    ):
        x = Exact(fields, rounded_sum=True, rounding=rounding)
        rounded = cast(x.unnormalised, BF16) if rounding == "nearest" else chop(x.unnormalised, 7)
        errors = (rounded - x.unnormalised).sum(-1, keepdim=True) * x.largest
        yield errors, term(x.roundings, x.block, x.duplicates.keys)


def level_weights(term):
    for scale in (0.0003, 0.0001, 0.001):
        x = Exact(f"seq_q=32 seq_k=16384 head_dim=4 shared_kv=true scale={scale}")
        sigma = term(x.roundings, x.block).sqrt()
        chance = unit(BF16) * (x.p.square() @ x.block.v.square()).sqrt()
        for factor in (uniform(0.5, 1, 32, 1), 1):  # the row's sum may lie anywhere in a binade
            errors = error(x.unnormalised * factor, BF16) / factor * x.largest
            errors = (errors - errors.mean(-1, keepdim=True)) @ x.block.v
            yield errors, sigma.hypot(chance)


def late_sink(term):
    for cap in (50, 20):
        x = Exact(f"heads_q=64 seq_q=16 seq_k=8 sink_logits=true softcap={cap} values=negative")
        sink = (x.block.lse + x.block.sink_weight.log()).float()
        scores = (x.block.shifted + x.block.top).float()
        top = scores.amax(-1, keepdim=True)
        total = (scores - top).exp().sum(-1, keepdim=True) + ((sink - top) * LOG2E).exp2()
        exact = torch.cat([scores, sink], -1).double().logsumexp(-1, keepdim=True)
        yield total.log() + top - exact, term(x.block)


def weight_underflow(term):
    p = normal(2**17).softmax(-1)
    small = is_subnormal(p, FP16)
    yield error(p, FP16)[small], term(declared("dtype=fp16"), p)[small]
    flushing = declared("dtype=fp16", flush_subnormals=True)
    yield (flush(p, FP16) - p)[small], term(flushing, p)[small]
    fp8, small = declared("fp8=e4m3fn fp8_operands=qkv"), is_subnormal(p * 128, E4M3)
    yield error(p * 128, E4M3)[small] / 128, term(fp8, p)[small]


def unnormalised_underflow(term):
    scores, roundings = 3 * normal(16, 4096), declared("dtype=fp16", normalised_weights=False)
    for sink in (-100, 16):
        lse = scores.logsumexp(-1, keepdim=True).logaddexp(scores.new_tensor(sink))
        sigma = term(roundings, (scores - lse).exp(), (sink - lse).exp())
        for highest in (scores.amax(-1, keepdim=True), scores.cummax(-1).values):
            top = highest.clamp_min(sink)
            weights = (scores - top).exp()
            small = is_subnormal(weights, FP16)
            yield (error(weights, FP16) * (top - lse).exp())[small], sigma[small]


def softmax_step(term):
    """Divide by a row's total as kernels do, by multiplying with its reciprocal."""
    for dtype, scores in ((FP32, "fp32"), (BF16, "input")):
        values, total = cast(uniform(1, 100, 2, MANY), dtype)
        errors = cast(values * cast(1 / total, dtype), dtype) * total / values - 1
        yield errors, term(declared(scores=scores))


def _merged(scores, parts):
    """Return the relative error of the sum of the parts' shares, from LSEs kept in float32."""
    lses = cast(scores.unflatten(-1, (parts, -1)).logsumexp(-1), FP32)
    return (lses - cast(lses.logsumexp(-1, keepdim=True), FP32)).exp().sum(-1) - 1


def merged_splits(term):
    scores = normal(2000, 64) - uniform(1e3, 1e5, 2000, 1)
    for parts in (2, 16):
        yield _merged(scores, parts), term(scores.amax(-1))


def row_scale(term):
    def summed(scores, add, sink=-torch.inf):
        logits = torch.cat([scores, torch.full_like(scores[:, :1], sink)], -1)
        top = logits.amax(-1)
        weights = (logits - top[:, None]).exp()
        sigma = term(declared(), count(scores), logits.softmax(-1)[:, -1], top)
        return add(weights) / weights.sum(-1) - 1, sigma

    yield summed(4 * normal(128, 2**14), one_by_one)
    yield summed(normal(256, 3).repeat(1, 1024), lambda x: by_tiles(x, 16))
    yield summed(normal(2000, 40), one_by_one, sink=3.0)
    scores = normal(2000, 64) - uniform(1e3, 1e5, 2000, 1)
    yield _merged(scores, 4), term(declared(), count(scores), 0, scores.amax(-1))


def lse_sigma(term):
    """Keep the maximum in base 2, and return to base e at the end."""
    for size in (100, 1):
        top, total = cast(normal(MANY) * size, FP32), uniform(1, 3, MANY)
        got, lse = (top.float() * LOG2E + total.float().log2()) / LOG2E, top + total.log()
        yield got - lse, term(declared(), lse, 2 * unit(FP32))
