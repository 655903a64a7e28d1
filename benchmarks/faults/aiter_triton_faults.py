"""The faults that attncheck finds in AITER's Triton kernels. See showing.py for how to run it.

ATTNCHECK_AITER_SOURCE names a checkout.
"""

import importlib
import os
from pathlib import Path

import torch
import triton.language as tl
import without_rocm
from showing import DEVICE, band, error, exact, far_apart, fault, gradient, main, qkv

SOURCE = Path(os.environ["ATTNCHECK_AITER_SOURCE"])
os.environ["FLASH_ATTENTION_TRITON_AMD_AUTOTUNE"] = "0"
for name in ("aiter", "aiter.ops", "aiter.ops.triton"):
    without_rocm.package(name, SOURCE.joinpath(*name.split(".")))
with without_rocm.importing():
    MHA, UNIFIED, DECODE = (
        importlib.import_module(f"aiter.ops.triton.attention.{each}")
        for each in ("mha", "unified_attention", "pa_decode")
    )
    UNIFIED.get_arch()

HALF = {"dtype": torch.float16}


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def mha(q, k, v, scale=0.125, **options):
    """Returns out and LSE."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = MHA.flash_attn_func(q, k, v, softmax_scale=scale, return_lse=True, **options)
    return out.transpose(1, 2), lse


def unified(q, k, v, scale=0.125, left=-1, cap=0.0, keys=None, **options):
    """One causal sequence, in pages of 16 keys."""
    queries, keys = q.shape[2], keys or k.shape[2]
    k, v = (x[0].transpose(0, 1).unflatten(0, (-1, 16)).contiguous() for x in (k, v))
    q, table = q[0].transpose(0, 1).contiguous(), integers(*range(len(k)), 0, 0, 0)[None]
    out, lengths = torch.empty_like(q), (integers(0, queries), queries, integers(keys), keys)
    UNIFIED.unified_attention(
        q, k, v, out, *lengths, scale, True, (left, 0), table, cap, None, None, None, **options
    )
    return out.transpose(0, 1)[None]


@fault(control=1, trigger=0)
def mha_ignores_a_window_of_0(left):
    q, k, v = qkv(4, 4, **HALF)
    got = mha(q, k, v, causal=True, window_size=(left, -1))[0]
    return error(got, exact(q, k, v, visible=band(q, k, left)))


@fault(control=2, trigger=1)
def mha_leaves_the_sink_out_of_an_empty_rows_lse(keys):
    """The first row's keys weigh nothing, if it has any."""
    q, k, v = qkv(2, keys, **HALF)
    sink = torch.tensor([20.0], device=DEVICE)
    return error(mha(q, k, v, causal=True, sink=sink)[1][0, 0, 0], sink[0])


@fault(control=16, trigger=12)
def mha_backward_with_a_padded_head_dim(dim):
    q, k, v = qkv(2, 2, dim, **HALF)
    got = gradient(lambda q: mha(q, k, v)[0], q, q)
    return error(got, gradient(lambda q: exact(q, k, v), q, q))


@fault(control=32, trigger=33)
def mha_backward_drops_other_weights(keys):
    """The output is linear in V, so it must equal the product of dV and V."""
    q, k, v = qkv(64, keys, **HALF)
    v = torch.eye(keys, 64).to(v)[None, None].requires_grad_()
    out = mha(q, k, v, dropout_p=0.5)[0]
    dout = torch.eye(64).to(out)[None, None]
    return error(torch.autograd.grad(out, v, dout)[0], out[..., :keys].mT)


@fault(control=-0.1, trigger=-4)
def mha_backward_overflows_beside_low_scores(key):
    """Keys that fill a tile score 0, which is far above LSE."""
    q, k, v = qkv(2, 2, **HALF)
    q, k = torch.full_like(q, 4), torch.full_like(k, key) + k / 8
    return None if gradient(lambda q: mha(q, k, v)[0], q, v).isfinite().all() else "dQ has NaN"


@fault(control=1, trigger=0)
def mha_writes_past_the_lse_of_a_sequence_without_keys(keys):
    q, k, v = (x[0].transpose(0, 1) for x in qkv(41, 41, **HALF))
    lengths = integers(0, 40, 41), integers(0, 40, 40 + keys), 40, 40
    return without_rocm.written_past(
        lambda: MHA.flash_attn_varlen_func(q, k, v, *lengths, causal=True)
    )


@fault(control=2**29, trigger=2**30)
def mha_backward_offsets_wrap(stride):
    """The third sequence of dO lies at twice that stride."""
    q, k, v = qkv(2, 2, batch=3, **HALF)
    memory = v.new_empty(2**31 + 3 * stride)
    dout = memory.as_strided(v.shape, (stride, *v.stride()[1:]), 2**31).copy_(v)
    got = gradient(lambda q: mha(q, k, v)[0], q, dout)
    return error(got, gradient(lambda q: exact(q, k, v), q, v))


@fault(control=0.0, trigger=torch.nan)
def unified_reads_the_tail_of_a_page(junk):
    """One query, whose 15 keys leave a slot of their page unused."""
    q, k, v = qkv(1, 16, **HALF)
    v[:, :, 15] = junk
    return error(unified(q, k, v, keys=15), exact(q, k[:, :, :15], v[:, :, :15]))


@fault(control=0.125, trigger=0.0)
def flash_scale_of_0_or_less(scale):
    """It needs a GPU."""
    q, k, v = qkv(2, 2, **HALF)
    MHA.mha_set_impl("dao_ai")
    try:
        return error(mha(q, k, v, scale)[0], exact(q, k, v, scale))
    finally:
        MHA.mha_set_impl("default")


@fault(control=(1, 1), trigger=(0, 1))
def unified_takes_every_sequence_to_have_a_query(queries):
    """`q` and `out` have a spare row, which in a real call would lie past them."""
    q, k, v = qkv(2, 32, **HALF)
    pools = (x[0].transpose(0, 1).unflatten(0, (2, 16)) for x in (k, v))
    tokens = q[0].transpose(0, 1)
    out, lengths = torch.zeros_like(tokens), (integers(0, queries[0], sum(queries)), 1)
    rest = integers(16, 16), 16, 0.125, True, (-1, 0), integers(0, 1)[:, None], 0.0
    UNIFIED.unified_attention(tokens, *pools, out, *lengths, *rest, None, None, None)
    return error(out[queries[0]], exact(q, k[:, :, 16:], v[:, :, 16:])[0, :, queries[0]])


@fault(control=50, trigger=100)
def unified_soft_cap_overflows(ratio):
    """Every score is that many times the cap."""
    q, k, v = qkv(1, 16, **HALF)
    q, k = torch.ones_like(q), torch.ones_like(k)
    return error(unified(q, k, v, cap=8 / ratio), exact(q, k, v))


@fault(control=-1, trigger=-24)
def unified_takes_0_for_the_maximum_of_a_hidden_tile(score):
    """Some rows' windows start in their second tile. Their weights then underflow in fp16."""
    q, k, v = qkv(80, 80, **HALF)
    q, k = torch.ones_like(q), torch.full_like(k, score / 8)
    return error(unified(q, k, v, left=2), exact(q, k, v, visible=band(q, k, 2)))


@fault(control=1, trigger=16)
def unified_shifts_alibi_against_the_sink(queries):
    q, k, v = qkv(queries, 16, **HALF)
    slope, sink = torch.tensor([[0.5], [2.0]], device=DEVICE)
    keys = torch.arange(16, device=DEVICE)
    scores = q.double() @ k.double().mT * 0.125 - slope * (keys[-queries:, None] - keys)
    weights = scores.exp() * band(q, k)
    expected = weights @ v.double() / (weights.sum(-1, keepdim=True) + sink.exp())
    return error(unified(q, k, v, alibi_slopes=slope, sinks=sink), expected)


@fault(control=512, trigger=1024)
def decode_multiplies_in_fp16(size):
    """Without grouped heads. The only key's score is size * size / 8."""
    q, k, v = qkv(1, 1, **HALF)
    q[..., 0] = k[..., 0] = size
    out, one, tables = torch.empty_like(q), torch.ones(1), (integers(1), integers(0)[None])
    DECODE.paged_attention_decode(out[0], q[0], k, v, *tables, 0.125, 1, tl.float16, one, one)
    return error(out, v)


@fault(control=2**29, trigger=2**30)
def decode_offsets_wrap(stride):
    """The third page lies at twice that stride."""
    q, k, v = qkv(1, 48, **HALF)
    pools = far_apart([x[0].unflatten(1, (3, 16)).transpose(0, 1) for x in (k, v)], 0, stride)
    out, one = torch.empty_like(q), torch.ones(1)
    tables = integers(48), integers(0, 1, 2)[None]
    DECODE.paged_attention_decode(out[0], q[0], *pools, *tables, 0.125, 48, tl.float16, one, one)
    return error(out, exact(q, k, v))


if __name__ == "__main__":
    main(f"AITER in {SOURCE.name}, {without_rocm.WHERE}")
