"""The backward pass, as far as dS and what it does to dQ, dK and dV."""

import torch

from attncheck.reference.budget.backward import BackwardBudget

from .cases import Exact, declared
from .machine import (
    BF16,
    FP16,
    FP32,
    MANY,
    approximate_tanh,
    by_tiles,
    cast,
    error,
    flush,
    is_subnormal,
    normal,
    one_by_one,
    products,
    uniform,
    unit,
)


def _row_sums(x):
    return x.sum(-1, keepdim=True)


def _from_rounded_out(x, dtype):
    """Return the error of a delta that is made from out as stored, and its sigma."""
    sigma = unit(dtype) * (x.back.dout * x.out).norm(dim=-1, keepdim=True)
    return _row_sums(x.back.dout * error(x.out, dtype)), sigma


def recomputed_weights(term):
    x = Exact("values=peaked")
    scores, lse = x.block.raw, x.block.lse
    ds = x.ds_errors(unit(FP16) * scores.abs(), unit(FP16) * lse.abs())
    yield (cast(scores, FP16) - cast(lse, FP16)).exp() - x.p, term(ds)
    x = Exact("dtype=fp32 values=abyss")
    scores = x.problem.q @ x.problem.k.mT * x.scale
    yield (scores - scores.logsumexp(-1, keepdim=True)).exp() - x.p, term(x.ds_errors())


def rounded_dweights(term):
    for x, dtype in ((Exact(), BF16), (Exact("dtype=fp16 values=tiny"), FP16)):
        yield error(x.back.dweights, dtype), term(x.ds_errors()).sqrt()


def weights_in_delta(term):
    x = Exact("seq_q=512 values=offset")
    yield _row_sums(error(x.p, BF16) * x.back.dweights), _row_sums(term(x.ds_errors())).sqrt()
    x = Exact("seq_q=512 values=peaked", scores="input")
    moved = cast(x.block.raw, BF16).softmax(-1) - x.p
    yield _row_sums(moved * x.back.dweights), _row_sums(term(x.ds_errors())).sqrt()


def delta_additions(term):
    for dim in (64, 8, 576):
        dout, out = cast(uniform(0, 1, 2, 1000, dim), FP32)
        yield one_by_one(dout * out) - (dout * out).sum(-1), term(dout, out)[:, 0].sqrt()


def delta_variance(term):
    """Divide out by a total that is rounded to bf16, and then store it in bf16."""
    for dout, out in (normal(2, 2000, 64), uniform(0, 1, 2, 2000, 64)):
        total, delta = uniform(1, 100, 2000, 1), _row_sums(dout * out)
        got = one_by_one(dout * cast(out * total / cast(total, BF16), BF16))[:, None]
        variance = term(declared(), dout, out, delta, (unit(BF16) * out).square(), unit(BF16))
        yield got - delta, variance.sqrt()


def delta_in_dq(term):
    x = Exact("seq_q=512 values=offset")
    errors, sigma = _from_rounded_out(x, BF16)
    yield (x.p * errors) @ x.block.k, term(x.p * sigma, x.block.k).sqrt()


def delta_in_dk(term):
    """Make dO the same in every row, as the gradient of a sum is, and out nearly so."""
    dout = normal(1, 64, 1, 32).expand(-1, -1, 64, -1).to(BF16)
    x = Exact("heads_q=64 seq_q=64 seq_k=16 values=uniform scale=0.001", {"dout": dout})
    errors, sigma = _from_rounded_out(x, BF16)
    budget = BackwardBudget(x.problem, x.roundings, x.duplicates, {})
    yield (x.p * errors).mT @ x.block.q, term(budget, x.p * sigma, x.block.q)


def rounded_delta_error(term):
    """Give every key one value, so that dS holds nothing but delta's error when it is rounded."""
    v = normal(1, 1, 1, 32).expand(-1, -1, 128, -1)
    for name, dtype in (("fp16", FP16), ("bf16", BF16)):
        x = Exact(f"dtype={name}", {"v": v.to(dtype)})
        ds = x.p * error(x.back.delta, dtype) * x.scale
        from_delta = x.p * unit(dtype) * x.back.delta.abs() * x.scale
        yield error(ds, dtype), term(x.ds_errors(), from_delta).sqrt()


def _sum_of_ds(x, out):
    """Return each row's sum of dS, which is 0 if out is exact."""
    return _row_sums(x.p * (x.back.dweights - _row_sums(x.back.dout * out)))


def forward_mismatch(term):
    for fields in ("", "values=offset softcap=1.0", "values=ties"):
        x = Exact(f"seq_q=512 {fields}")
        out = cast(x.unnormalised, BF16) @ x.block.v * x.largest
        yield _sum_of_ds(x, out), _row_sums(term(x.ds_errors())).sqrt()
    x = Exact("dtype=fp32 seq_q=64 seq_k=4096 head_dim=8 values=uniform")
    out = x.unnormalised @ x.block.v / by_tiles(x.unnormalised, 16)[..., None]
    yield _sum_of_ds(x, out), _row_sums(term(x.ds_errors())).sqrt()


def mismatched_columns(term):
    for values in ("uniform", "normal"):
        x = Exact(f"dtype=fp32 seq_q=64 seq_k=4096 head_dim=8 values={values}")
        out = by_tiles(products(x.p, x.block.v.mT), 16)
        yield _sum_of_ds(x, out), _row_sums(term(x.ds_errors())).sqrt()


def _online_ds(x, through_maximum):
    """Return autograd's dS for an online softmax that rounds its weights, and so dP, to bf16."""
    scores = x.block.raw.clone().requires_grad_()
    top, total, values = torch.tensor(-1e30), 0, 0
    for tile, v in zip(scores.split(16, 3), x.block.v.split(16, 2), strict=True):
        raised = torch.maximum(top, tile.amax(3, keepdim=True))
        raised = raised if through_maximum else raised.detach()
        weights, decay, top = (tile - raised).exp(), (top - raised).exp(), raised
        total, values = total * decay + _row_sums(weights), values * decay + cast(weights, BF16) @ v
    return torch.autograd.grad(values / total, scores, x.back.dout)[0]


def at_running_maxima(term):
    for fields in ("", "values=rising", "values=signs"):
        x = Exact(fields)
        errors = _online_ds(x, True) - _online_ds(x, False)
        errors *= errors.abs() > 1e-14  # the two float64 computations differ by less
        yield errors, term(x.block.log_weights, (unit(BF16) * x.p * x.back.dweights) ** 2).sqrt()


def subnormal_weights(term):
    x = Exact("dtype=fp16 values=peaked")
    small = is_subnormal(x.p, FP16)
    yield (error(x.p, FP16) * x.centred)[small], term(x.ds_errors()).sqrt()[small]
    x = Exact("dtype=fp16 values=peaked", flush_subnormals=True)
    yield ((flush(x.p, FP16) - x.p) * x.centred)[small], term(x.ds_errors()).sqrt()[small]


def vanished_weights(term):
    x = Exact("dtype=fp16 values=sharp")
    lost = x.p * (cast(x.p, FP16) == 0) * x.centred
    yield lost @ x.block.k, term(x.ds_errors()) @ x.block.k


def uncertain_slopes(term):
    for fields in ("values=peaked softcap=1.0", "softcap=30.0"):
        x = Exact(f"dtype=fp32 {fields}")
        slope = 1 - approximate_tanh(x.block.raw / x.case.softcap).square()
        yield x.back.dscores * slope * x.scale - x.back.dproducts, term(x.ds_errors())


def underflow(term):
    x = Exact("dtype=fp16 scale=0.0001")
    small = is_subnormal(x.back.dproducts, FP16)
    yield error(x.back.dproducts, FP16)[small], term(x.ds_errors())[small]
    x = Exact("dtype=fp16 scale=3.0 values=tiny")
    small = is_subnormal(x.back.dscores, FP16)
    yield error(x.back.dscores, FP16)[small] * x.scale, term(x.ds_errors())[small]


def near_equal_dropped_keys(term):
    """The term is what these errors have beyond independent ones, so the sigma has both."""
    for values in ("offset", "normal"):
        x = Exact(f"dtype=fp16 seq_k=1024 scale=0.0001 dropout_p=0.5 values={values}")
        ds, dropped, k = x.ds_errors(), x.block.dropout == 0, x.block.k
        apart = (ds.underflow() * dropped).square() @ k.square()
        sigma = (apart + term(ds, dropped, ds.underflow())).sqrt()
        yield (error(x.back.dproducts, FP16) * dropped) @ k, sigma


def equal_keys(term):
    for fields, dtype in (("dtype=bf16", BF16), ("dtype=fp16 scale=1.0", FP16)):
        x = Exact(f"{fields} values=ties")
        errors = (error(x.p, dtype) * x.centred * x.scale) @ x.block.k
        yield errors, term(x.ds_errors(), x.duplicates.k).sqrt()


def twice_rounded_weights(term):
    """Round dropout's factor and its product with the weight, after the weight's own rounding."""
    p, factor = cast(uniform(0, 1, MANY), BF16), 1 / uniform(0.1, 1, MANY)
    yield cast(p * cast(factor, BF16), BF16) - p * factor, term(declared(), p * factor).sqrt()
