"""The faults that attncheck finds in vLLM's kernels. See showing.py for how to run it."""

import torch
from showing import DEVICE, band, error, exact, far_apart, fault, main, qkv
from vllm_kernels import VERSIONS, module

FP8 = torch.float8_e4m3fn
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # Triton's interpreter has no bf16


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def tokens(tensor):
    return tensor[0].transpose(0, 1).contiguous()


def heads(packed):
    return packed.transpose(0, 1)[None]


def pool(tensor, size, tail=0):
    """One sequence's pages in their order, and their table."""
    rows = tokens(tensor).float()
    rows = torch.nn.functional.pad(rows, (0, 0, 0, 0, 0, -len(rows) % size), value=tail)
    return rows.unflatten(0, (-1, size)).to(tensor.dtype), ints([*range(len(rows) // size)])


def with_sink(q, k, v, sink, visible=None, bias=0):
    """The output and LSE, in float64."""
    scores = q.double() @ k.double().mT * 0.125 + bias
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1).logaddexp(sink.double()[:, None])
    return (scores - lse[..., None]).exp() @ v.double(), lse


def unified(q, k, v, causal=True, window=(-1, -1), **options):
    (k_pool, table), (v_pool, _), out = pool(k, 32), pool(v, 32), torch.empty_like(tokens(q))
    lengths = ints(0, q.shape[2]), q.shape[2], ints(k.shape[2]), k.shape[2]
    module("v1.attention.ops.triton_unified_attention").unified_attention(
        *(tokens(q), k_pool, v_pool, out, *lengths, 0.125, causal, window, table, 0),
        *(None, None, None),
        **options,
    )
    return heads(out)


@fault(control="causal", trigger="not causal")
def unified_window_on_both_sides(kind):
    q, k, v = qkv(64, 64, dtype=HALF)
    right = 0 if kind == "causal" else 8
    expected = exact(q, k, v, visible=band(q, k, 8, right))
    return error(unified(q, k, v, kind == "causal", (8, right)), expected)


@fault(control=63, trigger=8)
def unified_range_longer_than_the_window(left):
    q, k, v = qkv(64, 64, dtype=HALF)
    visible = band(q, k, left)
    visible[:48, :48] = True
    out = unified(q, k, v, window=(left, 0), mm_prefix_range=ints([[0, 47]]))
    return error(out, exact(q, k, v, visible=visible))


@fault(control=1, trigger=32)
def unified_alibi_with_sinks(queries):
    q, k, v = qkv(queries, 32, dtype=HALF)
    slope, sink = torch.tensor([[0.25], [2.0]], device=DEVICE)
    places = torch.arange(32, device=DEVICE)
    expected, _ = with_sink(q, k, v, sink, band(q, k), slope * (places - places[-queries:, None]))
    return error(unified(q, k, v, alibi_slopes=slope, sinks=sink), expected)


@fault(control=65535, trigger=65536)
def unified_65536_heads(count):
    q, k, v = qkv(1, 1, 32, heads=count)
    return error(unified(q, k, v), v)


@fault(control=16, trigger=64)
def unified_wide_group(count):
    q, k, v = qkv(1, 4, 512, heads=count, heads_kv=1, dtype=torch.float32)
    return error(unified(q, k, v), exact(q, k, v))


@fault(control=65535, trigger=65536)
def merge_65536_heads(count):
    part, lse = torch.randn(1, count, 8, device=DEVICE), torch.zeros(count, 1, device=DEVICE)
    out = torch.empty_like(part)
    module("v1.attention.ops.triton_merge_attn_states").merge_attn_states(out, part, lse, part, lse)
    return error(out, part)


def fa3_with_lse(q, k, v, /, scale=0.125, **options):
    given = {"q": tokens(q), "k": tokens(k), "v": tokens(v), "num_splits": 1}
    for side, length in (("q", q.shape[2]), ("k", k.shape[2])):
        given |= {f"max_seqlen_{side}": length, f"cu_seqlens_{side}": ints(0, length)}
    out, lse = module("vllm_flash_attn.flash_attn_interface").flash_attn_varlen_func(
        **given | options, softmax_scale=scale, return_softmax_lse=True, fa_version=3
    )
    return heads(out), lse[None]


def fa3(q, k, scale):
    return fa3_with_lse(q[..., 512:], k[..., 512:], k[..., :512], scale, q_v=tokens(q[..., :512]))[
        0
    ]


def flashmla(q, k, scale, out=None):
    library, (pages, table) = module("third_party.flashmla.flash_mla_interface"), pool(k, 64)
    given = q.transpose(1, 2), pages, table, ints(k.shape[2]), 512, library.get_mla_metadata()[0]
    return library.flash_mla_with_kvcache(*given, softmax_scale=scale, out=out)[0].transpose(1, 2)


def flashmla_fp8(q, k, scale, causal=False):
    library, (pages, table) = module("v1.attention.ops.flashmla"), pool(k.to(FP8), 64)
    lengths, one = ints(k.shape[2]), torch.ones(1, device=DEVICE)
    schedule = library.get_mla_metadata_dense_fp8(lengths, q.shape[1] * q.shape[2], 1)
    given = (
        q.transpose(1, 2).to(FP8),
        pages,
        table,
        lengths,
        512,
        *schedule,
        scale,
        causal,
        one,
        one,
    )
    return library.flash_mla_with_kvcache_fp8(*given)[0].transpose(1, 2)


def every_key(q, k):
    indices = torch.arange(128, dtype=torch.int32, device=DEVICE).repeat(q.shape[2], 1, 1)
    return indices.masked_fill(indices >= k.shape[2], -1)


def sparse_prefill(q, k, scale):
    attend = module("third_party.flashmla.flash_mla_interface").flash_mla_sparse_fwd
    return heads(attend(tokens(q), tokens(k), every_key(q, k), scale)[0])


def sparse_decode(q, k, scale):
    library, rows = module("third_party.flashmla.flash_mla_interface"), tokens(k)
    descales = torch.ones(len(rows), 1, 4, device=DEVICE)
    parts = rows[..., :512].to(FP8), descales, rows[..., 512:].contiguous()
    records = torch.cat([each.view(torch.uint8) for each in parts], -1)[None]
    given = q.transpose(1, 2), records, None, None, 512, library.get_mla_metadata()[0]
    options = {"is_fp8_kvcache": True, "indices": every_key(q, k).transpose(0, 1).contiguous()}
    return library.flash_mla_with_kvcache(*given, softmax_scale=scale, **options)[0].transpose(1, 2)


def latents(keys, count=64, queries=1):
    """Q and K for MLA, in bf16, with numbers that FP8 holds."""
    q, k, _ = qkv(queries, keys, 576, heads=count, heads_kv=1)
    return q.to(FP8).to(q.dtype), k.to(FP8).to(k.dtype)


@fault(control=0.04, trigger=-0.04, of=(fa3, flashmla, flashmla_fp8, sparse_prefill, sparse_decode))
def negative_scale(attend, scale):
    q, k = latents(5)
    return error(attend(q, k, scale), exact(q, k, k[..., :512], scale), 0.1)


@fault(control=0.04, trigger=0.0, of=(fa3, flashmla, flashmla_fp8, sparse_prefill, sparse_decode))
def scale_of_0(attend, scale):
    q, k = latents(5)
    return error(attend(q, k, scale), exact(q, k, k[..., :512], scale), 0.1)


@fault(control=64, trigger=128)
def fa3_fp8_wide_values(value_dim):
    q, k, _ = (each.to(FP8) for each in qkv(4, 32))
    v = qkv(4, 32, value_dim)[2].to(FP8)
    return error(fa3_with_lse(q, k, v)[0], exact(q, k, v), 0.1)


@fault(control=256, trigger=1)
def fa3_sinks_in_rows_without_keys(keys):
    q, k, v = qkv(256, keys)
    sink = torch.ones(1, dtype=q.dtype, device=DEVICE)
    _, lse = fa3_with_lse(q, k, v, causal=True, s_aux=sink)
    return error(lse, with_sink(q, k, v, sink, band(q, k))[1])


@fault(control=-40, trigger=-120)
def fa3_sink_far_above_the_scores(score):
    q, k, v = qkv(1, 4)
    q, k, sink = torch.ones_like(q), torch.full_like(k, score / 8), torch.ones_like(q[0, :, 0, 0])
    return error(fa3_with_lse(q, k, v, s_aux=sink)[1], with_sink(q, k, v, sink)[1])


@fault(control=0.0, trigger=torch.nan)
def fa3_nan_after_the_last_sequence(spare):
    q, k, v = qkv(4, 4)
    longer = [torch.nn.functional.pad(each, (0, 0, 0, 1), value=spare) for each in (k, v)]
    return error(fa3_with_lse(q, *longer, cu_seqlens_k=ints(0, 4))[0], exact(q, k, v))


def fa3_paged(q, k, v, page_size, tail=0, **options):
    (k_pool, table), (v_pool, _) = pool(k, page_size, tail), pool(v, page_size, tail)
    paging = {"block_table": table, "seqused_k": ints(k.shape[2]), "cu_seqlens_k": None}
    return fa3_with_lse(q, k, v, k=k_pool, v=v_pool, **paging, **options)[0]


@fault(control=0.0, trigger=torch.nan)
def fa3_nan_in_a_page_tail(tail):
    q, k, v = qkv(256, 300, 128)
    return error(fa3_paged(q, k, v, 256, tail, causal=True), exact(q, k, v, visible=band(q, k)))


@fault(control=64, trigger=32)
def fa3_paged_values_wider_than_keys(dim):
    (q, k, _), v = qkv(4, 32, dim), qkv(4, 32)[2]
    return error(fa3_paged(q, k, v, 16), exact(q, k, v))


@fault(control=100, trigger=437)
def fa3_window_shows_future_keys(left):
    q, k, v = qkv(1023, 1023, 80)
    _, lse = fa3_with_lse(q, k, v, causal=True, window_size=(left, 0))
    scores = (q.double() @ k.double().mT * 0.125).masked_fill(~band(q, k, left), -torch.inf)
    return error(lse, scores.logsumexp(-1), 0.001)


@fault(control=16, trigger=128)
def fa3_tiles_cross_pages(page_size):
    (q, k, _), v = qkv(256, 256), qkv(256, 256, 128)[2]
    out = fa3_paged(q, k, v, page_size, causal=True)
    return error(out, exact(q, k, v, visible=band(q, k)), 0.01)


@fault(control=1, trigger=2)
def flashmla_output_buffer(queries):
    q, k = latents(5, 16, queries)
    out = q.new_empty(1, queries, 16, 512)
    return error(flashmla(q, k, 0.04, out=out), exact(q, k, k[..., :512], 0.04))


@fault(control=64, trigger=128)
def flashmla_fp8_many_causal_queries(queries):
    q, k = latents(129, 48, queries)  # with fewer heads it splits the keys, which hides this
    expected = exact(q, k, k[..., :512], 0.04, band(q, k))
    return error(flashmla_fp8(q, k, 0.04, causal=True), expected, 0.1)


@fault(control=2**27, trigger=2**28 + 2**26)
def sparse_prefill_heads_past_2_31_elements(stride):
    q, k = latents(128, 8)
    attend = module("third_party.flashmla.flash_mla_interface").flash_mla_sparse_fwd
    out = attend(*far_apart([tokens(q)], 1, stride), tokens(k), every_key(q, k), 0.04)[0]
    return error(heads(out), exact(q, k, k[..., :512], 0.04))


if __name__ == "__main__":
    main(VERSIONS)
