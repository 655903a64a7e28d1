"""vLLM's kernels in plain torch, with the conventions and the checks of its source."""

import math
from types import SimpleNamespace

import torch

FP8 = torch.float8_e4m3fn


def attend(q, k, v, scale, visible, softcap=0, sinks=None, bias=0):
    """One sequence, as (tokens, heads, dim). It gives out, LSE and the largest scores."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = torch.where(visible, scores + bias, -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else lse.logaddexp(sinks.double()[:, None])
    out = torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v)
    return out, lse.float(), torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1)


def keys_of(pool, pages, length):
    return pool.double()[pages.long()].flatten(0, 1)[:length]


def spans(cu_seqlens):
    return [slice(*cu_seqlens[n : n + 2].tolist()) for n in range(len(cu_seqlens) - 1)]


def grid(queries, keys):
    """Each query's diagonal as a column, and the keys as a row."""
    return torch.arange(keys - queries, keys)[:, None], torch.arange(keys)


def unified_attention(q, k, v, out, *, causal, window_size, kv_quant_mode, **given):
    x = SimpleNamespace(**given)
    assert (kv_quant_mode == 1) == (x.k_descale is not None)
    if kv_quant_mode == 1:
        q = q.double() * x.q_descale.flatten()[0] if q.dtype == FP8 else q
        k, v = k.double() * x.k_descale.flatten()[0], v.double() * x.v_descale.flatten()[0]
    elif kv_quant_mode:
        assert k.dtype == {2: torch.int8, 3: FP8}[kv_quant_mode]
        k, v = k.double() * x.k_scale_cache[..., None], v.double() * x.v_scale_cache[..., None]
    if (splits := x.num_par_softmax_segments) > 1:
        assert splits.bit_count() == x.softmax_segm_output.shape[3].bit_count() == 1
        assert x.softmax_segm_max.shape == x.softmax_segm_expsum.shape == (*q.shape[:2], splits)
    width = window_size[0] + 1
    for b, rows in enumerate(spans(x.cu_seqlens_q)):
        count, length = len(q[rows]), int(x.seqused_k[b])
        d, j = grid(count, length)
        visible, bias = (j <= d) | (not causal), torch.zeros(q.shape[1], count, length)
        if width and given.get("chunk_lookback", -1) >= 0:
            size = width // (x.chunk_lookback + 1)
            visible &= d // size - j // size <= x.chunk_lookback
        elif width:
            visible &= (d - j).abs() < width
        if "rswa_window" in given:
            visible &= (j < x.rswa_prefix_lens[b]) | (d - j < x.rswa_window)
        for first, last in () if x.mm_prefix_range is None else x.mm_prefix_range[b]:
            visible |= (first < last) & (first <= d) & (d <= last) & (first <= j) & (j <= last)
        if x.alibi_slopes is not None:
            bias += x.alibi_slopes[:, None, None] * (j - (length - count))
        if x.qq_bias is not None:
            assert len(x.qq_bias) >= count + 15
            bias[..., length - count :] += x.qq_bias[:count, :count]
        keys, values = (keys_of(pool, x.block_table[b], length) for pool in (k, v))
        result = attend(q[rows], keys, values, x.softmax_scale, visible, x.softcap, x.sinks, bias)
        out[rows] = (result[0] / (1 if x.output_scale is None else x.output_scale)).to(out.dtype)


def launch_packed_attn(*, q, k_cache, v_cache, out, k_scale_cache, v_scale_cache, **given):
    def unpacked(pool, scales):
        bits = scales.view(torch.int32)[..., None]
        codes = torch.stack([pool & 15, pool >> 4], -1).flatten(-2)
        return (codes.double() - (bits & 15)) * (bits & -16).view(torch.float32)

    pools = unpacked(k_cache, k_scale_cache), unpacked(v_cache, v_scale_cache)
    fixed = {"causal": True, "kv_quant_mode": 0, "k_descale": None}
    unified_attention(q, *pools, out, **fixed, **given)


def store(pool, slots, tokens):
    used = slots >= 0
    pool[slots[used] // pool.shape[1], slots[used] % pool.shape[1]] = tokens[used].to(pool.dtype)


def reshape_and_cache_flash(key, value, k, v, slots, kind, k_scale, v_scale):
    assert slots.dtype == torch.int64
    assert k.stride() == v.stride()
    for new, pool, scale in ((key, k, k_scale), (value, v, v_scale)):
        store(pool, slots, new.float() / scale.flatten()[0] if kind == "fp8" else new)


def write_per_token(key, value, k, v, *, k_scale_cache, v_scale_cache, slot_mapping, kv_quant_mode):
    for new, pool, scales in ((key, k, k_scale_cache), (value, v, v_scale_cache)):
        scale = (new.float().abs().amax(-1) / {2: 127, 3: 448}[kv_quant_mode]).clamp_min(1e-6)
        codes = new.float() / scale[..., None]
        store(pool, slot_mapping, codes.round() if kv_quant_mode == 2 else codes)
        store(scales, slot_mapping, scale)


def merge_attn_states(out, prefix, prefix_lse, suffix, suffix_lse, lse):
    assert all(x.is_contiguous() for x in (out, prefix, suffix))
    lses = torch.stack([prefix_lse, suffix_lse]).double()
    lses[lses == math.inf] = -math.inf
    out.copy_((lses.softmax(0).nan_to_num().mT[..., None] * torch.stack([prefix, suffix])).sum(0))
    lse.copy_(lses.logsumexp(0))


def flash_attn_varlen_func(q, k, v, *, fa_version, q_v, out, s_aux, **given):
    x, (left, right) = SimpleNamespace(**given), given["window_size"]
    assert fa_version == 3
    assert (x.cu_seqlens_k is None) == (x.seqused_k is not None) == (x.block_table is not None)
    assert s_aux is None or s_aux.dtype == torch.bfloat16
    assert q.shape[-1] <= (256 if q_v is None else 64)
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    dtype, lse = torch.bfloat16 if q.dtype == FP8 else q.dtype, torch.empty(q.shape[1], len(q))
    out = q.new_empty(*q.shape[:2], v.shape[-1], dtype=dtype) if out is None else out
    for b, rows in enumerate(spans(x.cu_seqlens_q)):
        if x.block_table is None:
            keys, values = (each[spans(x.cu_seqlens_k)[b]].double() for each in (k, v))
        else:
            keys, values = (keys_of(each, x.block_table[b], x.seqused_k[b]) for each in (k, v))
        if q.dtype == FP8:
            keys = keys * (x.q_descale[b] * x.k_descale[b])[:, None]
            values = values * x.v_descale[b, :, None]
        d, j = grid(len(q[rows]), len(keys) if x.cp_world_size == 1 else int(x.cp_tot_seqused_k[b]))
        j, ahead = j[x.cp_rank :: x.cp_world_size], 0 if x.causal else right
        visible = ((d - j <= left) | (left < 0)) & ((j - d <= ahead) | (ahead < 0))
        result = attend(q[rows], keys, values, x.softmax_scale, visible, x.softcap, s_aux)
        out[rows], lse[:, rows] = result[:2]
    return out, lse


def attend_to_top_k(q, kv, indices, scale, sinks):
    """Sinks scale the output, and stay out of LSE."""
    visible = (indices[..., None] == torch.arange(len(kv))).any(1)
    kv = kv.nan_to_num()
    _, lse, largest = attend(q, kv, kv[..., :512], scale, visible)
    out = attend(q, kv, kv[..., :512], scale, visible, sinks=sinks)[0]
    return out.bfloat16(), lse.masked_fill(lse == -math.inf, math.inf), largest.float()


def dense_mla(q, k, block_table, lengths, width, scale, causal):
    assert k.shape[1] == 64
    for queries, pages, length in zip(q, block_table, lengths.tolist(), strict=True):
        keys, (d, j) = keys_of(k, pages, length), grid(len(queries), length)
        out, lse, _ = attend(queries, keys, keys[..., :width], scale, (j <= d) | (not causal))
        yield out, lse.masked_fill(lse == -math.inf, math.inf)


def flash_mla_with_kvcache(q, k, table, lengths, width, schedule, *, softmax_scale, out, **given):
    assert not schedule, "a schedule holds for one set of lengths"
    schedule.append(lengths)
    if out is not None and not out.is_contiguous():
        raise RuntimeError("out must be contiguous")
    if "indices" in given:
        assert given["is_fp8_kvcache"]
        assert given["indices"].dtype == torch.int32
        codes, scales, tail = (x.contiguous() for x in k.flatten(0, 1).split([512, 16, 128], -1))
        latent = codes.view(FP8).double() * scales.view(torch.float32).repeat_interleave(128, -1)
        kv, sinks = torch.cat([latent, tail.view(torch.bfloat16)], -1), given["attn_sink"]
        pairs = zip(q, given["indices"], strict=True)
        results = [attend_to_top_k(x, kv, slots, softmax_scale, sinks)[:2] for x, slots in pairs]
    else:
        results = dense_mla(q, k, table, lengths, width, softmax_scale, given["causal"])
    result, lse = map(torch.stack, zip(*results, strict=True))
    return result.to(q.dtype) if out is None else out.copy_(result), lse


def flash_mla_with_kvcache_fp8(q, k, table, lengths, width, rows, _, scale, causal, **descales):
    assert rows == q.shape[1] * q.shape[2] // k.shape[2]
    assert all(each.shape == (1,) for each in descales.values())
    q, k = q.double() * descales["descale_q"], k.double() * descales["descale_k"]
    results = dense_mla(q, k, table, lengths, width, scale, causal)
    out, lse = map(torch.stack, zip(*results, strict=True))
    return out.bfloat16(), lse


def flash_mla_sparse_fwd(q, kv, indices, scale, *, attn_sink, out):
    assert indices.dtype == torch.int32
    assert indices.shape[-1] % 128 == 0
    result, lse, largest = attend_to_top_k(q, kv, indices[:, 0], scale, attn_sink)
    return result if out is None else out.copy_(result), largest.T, lse.T


OPERATORS = {
    "_C": SimpleNamespace(
        merge_attn_states=lambda out, lse, *x: merge_attn_states(out, *x[:4], lse)
    ),
    "_C_cache_ops": SimpleNamespace(reshape_and_cache_flash=reshape_and_cache_flash),
}
MODULES = {
    "v1.attention.ops.triton_unified_attention": {
        "unified_attention": unified_attention,
        "is_batch_invariant": False,
    },
    "v1.attention.ops.triton_reshape_and_cache_flash": {
        "triton_reshape_and_cache_flash": reshape_and_cache_flash,
        "triton_reshape_and_cache_flash_per_token_head_quant": write_per_token,
    },
    "v1.attention.ops.triton_attention_helpers": {},
    "v1.attention.ops.int4_per_token_head": {"_launch_packed_attn": launch_packed_attn},
    "v1.attention.ops.triton_merge_attn_states": {"merge_attn_states": merge_attn_states},
    "v1.attention.ops.flashmla": {
        "get_mla_metadata_dense_fp8": lambda lengths, rows, heads: (rows, None),
        "flash_mla_with_kvcache_fp8": flash_mla_with_kvcache_fp8,
    },
    "vllm_flash_attn.flash_attn_interface": {"flash_attn_varlen_func": flash_attn_varlen_func},
    "third_party.flashmla.flash_mla_interface": {
        "get_mla_metadata": lambda: ([], None),
        "flash_mla_with_kvcache": flash_mla_with_kvcache,
        "flash_mla_sparse_fwd": flash_mla_sparse_fwd,
    },
    "vllm_flash_attn._vllm_fa3_C": {},
    "_C_stable_libtorch": {},
    "_flashmla_C": {},
    "_flashmla_extension_C": {},
}


def write_checkout(folder):
    """Write a package whose kernels' files import from an engine that does not load."""
    package = folder / "vllm"
    for name in MODULES:
        path = package.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            "from vllm.platforms import current_platform\n"
            "from vllm.v1.kv_cache_interface import KVQuantMode\n"
            f"from {__name__} import MODULES\n"
            f"globals().update(MODULES[{name!r}])\n"
        )
    for name in ("__init__.py", "platforms.py", "v1/attention/ops/__init__.py"):
        (package / name).write_text("raise ImportError('the engine is not built')\n")
