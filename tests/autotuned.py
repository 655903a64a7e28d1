"""A small autotuned Triton kernel, and twins of it that are broken in one configuration."""

import os
import time

import torch
import triton
import triton.language as tl

import attncheck


def misbehave(arguments):
    """It is the `pre_hook` of one configuration."""
    if arguments["FAULT"] == "crash":
        os.abort()
    if arguments["FAULT"] == "hang":
        time.sleep(600)
    if arguments["FAULT"] == "error":
        raise ValueError("the tiles do not fit")
    set_factor(arguments)


def set_factor(arguments):
    arguments["Factor"].fill_(1)


def fitting(configs, arguments, **keywords):
    """Leave out 8, which is wrong, and 128 beyond 24 keys, where that is."""
    wrong = (8, 128) if arguments["keys"] > 24 else (8,)
    return [each for each in configs if each.kwargs["BLOCK"] not in wrong]


FORWARD = [
    triton.Config({"BLOCK": 256}, pre_hook=set_factor),  # it fails a static assertion
    triton.Config({"BLOCK": 64}, pre_hook=set_factor),
    triton.Config({"BLOCK": 32}, num_warps=8, pre_hook=set_factor),
    triton.Config({"BLOCK": 16}, pre_hook=misbehave),
    triton.Config({"BLOCK": 128}, pre_hook=set_factor),
    triton.Config({"BLOCK": 8}, pre_hook=set_factor),
]


@triton.autotune(FORWARD, ["keys"], prune_configs_by={"early_config_prune": fitting})
@triton.jit
def forward(
    Q,
    K,
    V,
    Out,
    Lse,
    Factor,
    queries,
    keys,
    D: tl.constexpr,
    FAULT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tl.static_assert(BLOCK < 256)
    head, rows, dims = tl.program_id(1), tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, D)
    own, at = rows < queries, (head * queries + rows[:, None]) * D + dims
    q = tl.load(Q + at, own[:, None], 0.0)
    top, total = tl.full([64], -float("inf"), tl.float32), tl.zeros([64], tl.float32)
    out = tl.zeros([64, D], tl.float32)
    start = 0
    while start < keys:
        some = start + tl.arange(0, BLOCK)
        seen = some < (24 if BLOCK == 128 and keys > 24 else keys)
        there = (head * keys + some[:, None]) * D + dims
        k, v = tl.load(K + there, seen[:, None], 0.0), tl.load(V + there, seen[:, None], 0.0)
        scores = tl.where(seen, tl.dot(q, tl.trans(k)) * D**-0.5, -float("inf"))
        new = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new[:, None]), tl.exp(top - new)
        total, top = total * decay + tl.sum(weights, 1), new
        if not (FAULT == "decay" and BLOCK == 16):
            out *= decay[:, None]
        out += tl.dot(weights.to(tl.float16), v)
        start += BLOCK
    out *= tl.load(Factor) / total[:, None]
    if BLOCK == 8 or FAULT == "always" or (FAULT == "winner" and BLOCK == 64):
        out *= 2
    if FAULT == "unwritten" and BLOCK == 64:
        own &= rows > 0
    tl.store(Out + at, out.to(tl.float16), own[:, None])
    tl.store(Lse + head * queries + rows, top + tl.log(total), rows < queries)


@triton.heuristics({"D": lambda arguments: arguments["Q"].shape[-1]})
@triton.autotune([triton.Config({"ROWS": n}) for n in (64, 32)], [], reset_to_zero=["DQ"])
@triton.jit
def backward(
    Q, K, V, DOut, Lse, Delta, DQ, DK, DV, queries, keys,
    D: tl.constexpr, FAULT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head, some, dims = (
        tl.program_id(1),
        tl.program_id(0) * ROWS + tl.arange(0, ROWS),
        tl.arange(0, D),
    )
    seen, there = some[:, None] < keys, (head * keys + some[:, None]) * D + dims
    k, v = (
        tl.load(K + there, seen, 0.0).to(tl.float32),
        tl.load(V + there, seen, 0.0).to(tl.float32),
    )
    dk, dv = tl.zeros([ROWS, D], tl.float32), tl.zeros([ROWS, D], tl.float32)
    start = 0
    while start < queries:
        rows = start + tl.arange(0, 64)
        own, at = rows < queries, (head * queries + rows[:, None]) * D + dims
        q = tl.load(Q + at, own[:, None], 0.0).to(tl.float32)
        dout = tl.load(DOut + at, own[:, None], 0.0).to(tl.float32)
        lse, delta = (
            tl.load(Lse + head * queries + rows, own, 0.0),
            tl.load(Delta + head * queries + rows, own, 0.0),
        )
        scores = tl.dot(k, tl.trans(q), input_precision="ieee") * D**-0.5
        weights = tl.where(seen & own, tl.exp(scores - lse), 0.0)
        ds = weights * (tl.dot(v, tl.trans(dout), input_precision="ieee") - delta) * D**-0.5
        dv += tl.dot(weights, dout, input_precision="ieee")
        dk += tl.dot(ds, q, input_precision="ieee")
        if FAULT == "store" and ROWS == 32:
            tl.store(DQ + at, tl.dot(tl.trans(ds), k, input_precision="ieee"), own[:, None])
        else:
            tl.atomic_add(DQ + at, tl.dot(tl.trans(ds), k, input_precision="ieee"), own[:, None])
        start += 64
    tl.store(DK + there, dk.to(tl.float16), seen)
    tl.store(DV + there, dv.to(tl.float16), seen)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, fault):
        (batch, heads, queries, dim), keys = q.shape, k.shape[2]
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
        factor, grid = lse.new_zeros(1), (triton.cdiv(queries, 64), batch * heads)
        forward[grid](q, k, v, out, lse, factor, queries, keys, dim, fault)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.fault = fault
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out, lse = ctx.saved_tensors
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        dq = torch.empty_like(q, dtype=torch.float32)
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        if ctx.fault != "dirty":
            dq.zero_()
        tensors = q, k, v, dout.contiguous(), lse, (out.float() * dout.float()).sum(-1), dq, dk, dv
        backward[lambda x: (triton.cdiv(keys, x["ROWS"]), batch * heads)](
            *tensors, queries, keys, FAULT=ctx.fault
        )
        return dq.half(), dk, dv, None


def twin(fault, **declared):
    @attncheck.kernel(
        dtypes=["fp16"],
        head_dims=[16],
        gqa=False,
        strides="contiguous",
        empty_rows=False,
        **declared,
    )
    def attention(q, k, v):
        return Attention.apply(q, k, v, fault)

    return attention


sound = twin("")
loses_the_decay = twin("decay")  # in a forward configuration that does not win
overwrites_dq = twin("store")  # in a backward one that does not
crashes = twin("crash")
hangs = twin("hang")
always_wrong = twin("always")
