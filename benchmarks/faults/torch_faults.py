"""The faults that attncheck finds in FlexAttention, varlen_attn and SDPA's lower-right causal bias.

See showing.py for how to run it.
"""

import torch
from showing import band, error, exact, far_apart, fault, main, qkv
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention


def ends(*lengths):
    return torch.tensor([0, *lengths], device="cuda").cumsum(0).int()


def varlen(q, k, v, scale=0.125, lengths=None, **options):
    """By default, each of the batch is a sequence."""
    lengths_q, lengths_k = lengths or ([q.shape[2]] * len(q), [k.shape[2]] * len(q))
    packed = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
    sizes = ends(*lengths_q), ends(*lengths_k), max(lengths_q), max(lengths_k)
    out = varlen_attn(*packed, *sizes, scale=scale, **options)
    return out.unflatten(0, (len(q), -1)).transpose(1, 2)


def lower_right(q, k, v, scale=0.125):
    bias = causal_lower_right(q.shape[2], k.shape[2])
    return scaled_dot_product_attention(q, k, v, bias, scale=scale)


def flex(q, k, v, dynamic=False, **options):
    compiled = torch.compile(flex_attention, dynamic=dynamic)
    return compiled(q, k, v, scale=0.125, enable_gqa=True, **options)


def dynamic_flex(q, k, v):
    return flex(q, k, v, dynamic=True)


@fault(control=0.125, trigger=-0.125, of=(varlen, lower_right))
def scale_of_0_or_less(attend, scale):
    q, k, v = qkv(1, 2)
    return error(attend(q, k, v, scale), exact(q, k, v, scale))


@fault(control=65535, trigger=65536, of=(varlen, lower_right))
def too_many_sequences(attend, batch):
    q, k, v = qkv(1, 2, 8, batch=batch)
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=65535, trigger=65536, of=(varlen, lower_right))
def too_many_heads(attend, heads):
    q, k, v = qkv(1, 2, 8, heads=heads)
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=2, trigger=8)
def varlen_left_window_bounds_the_right(queries):
    q, k, v = qkv(queries, 2)
    got = varlen(q, k, v, window_size=(1, -1))
    return error(got, exact(q, k, v, visible=band(q, k, 1, None)))


@fault(control=1, trigger=2)
def varlen_loses_a_right_window_as_long_as_the_keys(right):
    q, k, v = qkv(8, 2)
    got = varlen(q, k, v, window_size=(-1, right))
    return error(got, exact(q, k, v, visible=band(q, k, None, right)))


@fault(control=2, trigger=1)
def varlen_grouped_decode_refuses_an_empty_sequence(heads_kv):
    q, k, v = qkv(1, 2, heads=2, heads_kv=heads_kv)
    return error(varlen(q, k, v, lengths=([1, 0], [2, 0])), exact(q, k, v))


@fault(control=2**20, trigger=2**22, of=(flex, dynamic_flex))
def token_offsets_wrap(attend, stride):
    q, k, v = far_apart(qkv(640, 640), 2, stride)
    return error(attend(q, k, v), exact(q, k, v))


def heads(q, stride):
    return far_apart([q[:1]], 1, stride)[0]


def sequences(q, stride):
    return far_apart([q], 0, stride)[0]


@fault(control=2**16, trigger=2**31 + 2**17, of=(heads, sequences))
def dynamic_offsets_wrap(spread, stride):
    q, k, v = qkv(384, 384, batch=2, heads=2, heads_kv=1)
    q = spread(q, stride)
    k, v = k[: len(q)], v[: len(q)]
    blocks = create_block_mask(lambda b, h, i, j: j <= i + 362, 1, 1, 384, 384)
    got = flex(q, k, v, dynamic=True, block_mask=blocks)
    return error(got, exact(q, k, v, visible=band(q, k, None, 362)))


@fault(control=2**20, trigger=2**23)
def flex_decode_does_not_compile_with_long_offsets(stride):
    q, k, v = qkv(1, 384)
    blocks = create_block_mask(lambda b, h, i, j: j >= i, 1, 1, 1, 384)
    got = flex(q, *far_apart([k, v], 2, stride), dynamic=True, block_mask=blocks)
    return error(got, exact(q, k, v))


@fault(control=False, trigger=True)
def flex_bias_outgrows_shared_memory(has_bias):
    q, k, v = qkv(256, 256)
    bias = torch.randn(256, 256, device="cuda") * has_bias
    score_mod = (lambda score, b, h, i, j: score + bias[i, j]) if has_bias else None
    return error(flex(q, k, v, score_mod=score_mod), exact(q, k, v, bias=bias))


@fault(control=16, trigger=100)
def flex_finds_no_kernel_for_short_grouped_queries(queries):
    q, k, v = qkv(queries, 256, heads=8, heads_kv=1)
    blocks = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, queries, 256)
    got = flex(q, k, v, block_mask=blocks)
    return error(got, exact(q, k, v, visible=band(q, k, top_left=True)))


if __name__ == "__main__":
    main(f"torch {torch.__version__}")
