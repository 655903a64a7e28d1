"""What follows the sums over keys or queries: dBias, dSink, and the last roundings."""

from attncheck.reference.budget import backward

from .cases import Exact, declared
from .machine import BF16, FP16, FP32, LOG2E, MANY, cast, error, normal, one_by_one, uniform, unit


def stored_ds(term):
    roundings = declared("dtype=fp16")
    for ds in (normal(MANY), normal(MANY) * 1e-5):
        yield error(ds, FP16), term(roundings, ds, roundings.result.underflow(ds)).sqrt()


def broadcast_additions(term):
    for terms in (uniform(0, 1, 256, 4096), normal(256, 4096), uniform(0, 1, 2000, 2)):
        sigma = term(terms.abs().sum(-1), terms.shape[-1]).sqrt()
        yield one_by_one(terms) - terms.sum(-1), sigma


def stored_sum(term):
    for name, dtype, size in (("bf16", BF16, 1), ("fp32", FP32, 1), ("fp16", FP16, 1e-5)):
        value = normal(MANY) * size
        yield error(value, dtype), term(declared(), name, value).sqrt()


def rounded_dbias(term):
    """Let autograd go back through a bias that was taken to base 2 and rounded."""
    bias, wanted = normal(MANY).requires_grad_(), normal(MANY)
    (cast(bias * LOG2E, BF16) / LOG2E).backward(wanted)
    yield bias.grad - wanted, term(declared(rounded_bias=True), wanted).sqrt()


def summed_variance(term):
    """Store dS in bf16, add it over the queries in float32, and store that in bf16."""
    x = Exact("seq_k=1024 bias=normal bias_dims=k")
    ds, value = x.back.dscores, x.back.dscores.sum(2)
    noise = backward.stored_ds(x.roundings, ds, x.roundings.result.underflow(ds))
    parts = {"noise": noise, "drift": 0 * ds, "delta": 0 * ds, "mass": ds.abs()}
    sums = {f"dbias_{name}": part.sum(2) for name, part in parts.items()}
    got = cast(one_by_one(cast(ds, BF16).mT), BF16)
    yield got - value, term(x.roundings, "dbias", value, sums).sqrt()


def recomputed_sink(term):
    logit = cast(normal(MANY) * 20, FP32)
    lse = logit + uniform(0, 3, MANY)
    got = (logit.float() * LOG2E - lse.float() * LOG2E).exp2()
    yield got / (logit - lse).exp() - 1, term(unit(FP32) * lse.abs(), lse)


def rounded_head_shares(term):
    roundings = declared("dtype=fp16 heads_q=8 heads_kv=1")
    equal = (normal(1, 1, 64, 32) * 1e-6).expand(-1, 8, -1, -1)
    for shares in (normal(1, 8, 64, 32), normal(1, 8, 64, 32) * 1e-6, equal):
        yield error(shares, FP16).sum(1, keepdim=True), term(roundings, shares).sqrt()


def scaled_underflow(term):
    unscaled, roundings = normal(MANY) * 1e-5, declared("dtype=fp16 scale=3.0 dropout_p=0.5")
    yield error(unscaled, FP16) * 3 / roundings.case.keep_p, term(roundings) ** 0.5


def shared_gradient(term):
    dk, dv = normal(2, MANY).to(BF16)
    exact = dk.double() + dv.double()
    yield dk + dv - exact, term(declared(), exact).sqrt()
