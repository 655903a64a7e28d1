"""The faults that attncheck finds in TileGym's cutile backend. See showing.py for how to run it."""

import os

import tilegym
import torch
from showing import band, error, exact, fault, gradient, main, qkv
from tilegym import ops
from tilegym.ops.cutile.attention import tile_fmha_with_backward

os.environ["TILEGYM_DISABLE_AUTOTUNE"] = "1"
tilegym.set_backend("cutile")


def fmha(q, k, v, scale=0.125):
    return ops.fmha(q, k, v, scaling=scale, is_causal=False)


def fmha_backward(q, k, v, scale=0.125):
    return tile_fmha_with_backward(q, k, v, scaling=scale, is_causal=False)


def gemma(q, k, v, scale=0.125, causal=False):
    return ops.gemma_attention(q, k, v, scaling=scale, is_causal=causal)


def decode(q, k, v, scale=0.125, **options):
    return ops.fmha_decode(q, k, v, sm_scale=scale, **options)


def gemma_decode(q, k, v, scale=0.125, **options):
    return ops.gemma_attention_decode(q, k, v, scaling=scale, **options)


def sink(q, k, v, scale=0.125, *, operation=ops.attention_sink, has_sinks=True, **options):
    """For the last query, with sinks that take no weight."""
    sinks = torch.full((q.shape[1],), -1e9, device="cuda") if has_sinks else None
    start = torch.tensor([k.shape[2] - 1], dtype=torch.int32, device="cuda")
    q, k, v = (each.transpose(1, 2).contiguous() for each in (q, k, v))
    out = operation(q[:, :, :, None], k, v, sinks, sm_scale=scale, start_q=start, **options)
    return out.view(q.shape).transpose(1, 2)


def sink_decode(q, k, v, scale=0.125, **options):
    return sink(q, k, v, scale, operation=ops.attention_sink_decode, **options)


def mla(q, k, v, scale):
    return ops.mla(q, k, v, q * 0, k * 0, is_causal=True, scaling=scale)


def sparse_mla(q, k, v, scale):
    every_key = torch.arange(16, dtype=torch.int32, device="cuda").repeat(1, 16, 1, 1)
    return ops.sparse_mla(q, k, v, every_key, q * 0, k * 0, is_causal=True, scaling=scale)


def mla_decode(q, kv, scale):
    return ops.mla_decoding(q[0], q[0] * 0, kv[0], kv[0] * 0, sm_scale=scale)[0]


def mla_decode_split(q, kv, scale):
    return ops.mla_decoding_split_kv(q[0], q[0] * 0, kv[0], kv[0] * 0, sm_scale=scale)


def two_keys(attend, scale=0.125, level=None):
    """Or 16 where the kernel is causal. With `level`, every q·k is 64 times that."""
    causal = attend in (mla, sparse_mla)
    q, k, v = qkv(16, 16) if causal else qkv(1, 2)
    if level:
        q[:], k[:] = 1, level
    if attend in (mla_decode, mla_decode_split):
        return error(attend(q, k, scale), exact(q, k, k, scale))
    return error(attend(q, k, v, scale), exact(q, k, v, scale, band(q, k) if causal else None))


FINITE = gemma, decode, sink, sink_decode, mla, sparse_mla, mla_decode, mla_decode_split


@fault(control=0.125, trigger=-8.0, of=(fmha, fmha_backward, *FINITE))
def scale_of_0_or_less(attend, scale):
    return two_keys(attend, scale)


@fault(control=-1, trigger=-32768, of=(*FINITE, gemma_decode))
def low_scores_lose_to_the_mask(attend, level):
    """Hidden keys score -1,000,000 before the scale."""
    return two_keys(attend, level=level)


@fault(control=1, trigger=32768)
def sink_sees_a_hidden_key_that_scores_high(level):
    q, k, v = qkv(1, 2)
    q[:], k[:, :, 0] = 1, level
    return error(sink(q, k, v, sliding_window=1), exact(q, k, v, visible=band(q, k, 0)))


@fault(control=0, trigger=4)
def low_scores_give_nan_dq(shift):
    q, k, v = qkv(2, 2)
    q, k, dout = q + shift, k - shift, torch.randn_like(q)
    got = gradient(lambda q: fmha_backward(q, k, v), q, dout)
    return error(got, gradient(lambda q: exact(q, k, v), q.double(), dout), 0.2)


@fault(control=3, trigger=2)
def gemma_sees_keys_past_the_end(keys):
    q, k, v = qkv(3, keys)
    visible = band(q, k, top_left=True)
    return error(gemma(q * 0, k, v, causal=True), exact(q * 0, k, v, visible=visible))


def amid_nan(tensor, shift):
    """A copy that starts that many elements into each row of a tensor of NaN."""
    *outer, tokens, dim = tensor.shape
    memory = tensor.new_full((*outer, tokens + 128, dim + shift), torch.nan)
    return memory[..., :tokens, shift:].copy_(tensor)


def after_other_work(call):
    """A product of NaNs leaves them in registers and shared memory, where padding is undefined."""
    call()
    nan = torch.full((4096, 4096), torch.nan, dtype=torch.bfloat16, device="cuda")
    torch.mm(nan, nan)
    return call()


@fault(control=128, trigger=86, of=(gemma, decode, gemma_decode))
def head_dim_is_padded_with_nan(attend, dim):
    q, k, v = (amid_nan(each, 0) for each in qkv(1, 31, dim, heads=256))
    return error(after_other_work(lambda: attend(q, k, v, dim**-0.5)), exact(q, k, v, dim**-0.5))


@fault(control=8, trigger=1)
def gemma_decode_pads_an_unaligned_cache_with_nan(shift):
    q, k, v = (amid_nan(each, shift) for each in qkv(1, 31, heads=256))
    return error(after_other_work(lambda: gemma_decode(q, k, v)), exact(q, k, v))


@fault(control=8, trigger=1)
def mla_decode_pads_an_unaligned_cache_with_nan(shift):
    q, kv, _ = qkv(5, 1, 512, heads=256)
    qpe, kpe, kv = q[0, ..., :64] * 0, kv[0, ..., :64] * 0, amid_nan(kv, shift)
    got = after_other_work(lambda: ops.mla_decoding(q[0], qpe, kv[0], kpe, sm_scale=0.04))
    return error(got[0], exact(q, kv, kv, 0.04))


@fault(control=128, trigger=64, of=(decode, gemma_decode))
def short_splits_count_keys_twice(attend, length):
    q, k, v = qkv(1, 192)
    return error(attend(q, k, v, kv_len_per_split=length), exact(q, k, v))


@fault(control=0.125, trigger=1.0)
def gemma_decode_ignores_scaling(scale):
    return two_keys(gemma_decode, scale)


@fault(control=2**-6, trigger=64)
def sink_decode_rounds_the_lse_of_a_split(level):
    q, k, v = qkv(1, 128 + 64)
    q[:], k[:], v[:, :, :128], v[:, :, 128:] = 1, level, 1, -1
    return error(sink_decode(q, k, v), exact(q, k, v))


@fault(control=-1024, trigger=-8192)
def sink_decode_overflows_the_lse_in_fp16(level):
    q, k, v = qkv(1, 2, dtype=torch.float16)
    q[:], k[:] = 1, level
    return error(sink_decode(q, k, v), exact(q, k, v))


@fault(control=300, trigger=200)
def sink_decode_window_counts_keys_twice(window):
    q, k, v = qkv(1, 384)
    got = sink_decode(q, k, v, sliding_window=window, kv_len_per_split=256)
    return error(got, exact(q, k, v, visible=band(q, k, window - 1)))


@fault(control=True, trigger=False)
def sink_decode_gives_nan_for_an_empty_first_split(has_sinks):
    q, k, v = qkv(1, 256)
    got = sink_decode(q, k, v, sliding_window=2, has_sinks=has_sinks)
    return error(got, exact(q, k, v, visible=band(q, k, 1)))


@fault(control=16, trigger=256)
def sink_decode_divides_by_zero(heads):
    q, k, v = qkv(1, 2, heads=heads)
    return error(sink_decode(q, k, v), exact(q, k, v))


@fault(control=65535, trigger=65536, of=(fmha, fmha_backward, gemma, sink, decode, gemma_decode))
def too_many_heads(attend, heads):
    q, k, v = qkv(1, 2, heads=heads)
    return error(attend(q, k, v), exact(q, k, v))


def rope_operands(dim):
    q, k, _ = qkv(4, 4, dim, dtype=torch.float32)
    angles = torch.rand(1, 4, dim // 2, device=q.device).repeat(1, 1, 2) * 6
    return q, k, angles.cos(), angles.sin()


@fault(control=64, trigger=96)
def rope_pairs_the_wrong_channels(dim):
    q, k, cos, sin = rope_operands(dim)
    first, second = q.chunk(2, -1)
    expected = q * cos + torch.cat([-second, first], -1) * sin
    return error(ops.apply_rope_base(q, k, cos, sin)[0], expected)


if __name__ == "__main__":
    main(f"tilegym {tilegym.__version__}")
