"""Stand-ins for AITER and an AMD GPU, on which to load the adapters, and some small cases."""

import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from attncheck.kernels import adapters, tiled

FORMATS = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn, "gfx90a": torch.uint8}


def compute(q, k, v, scale, causal, window, cap=0.0, dropout_p=0.0, slopes=None, **more):
    """In AITER's layout, with its window and its ALiBi."""
    assert isinstance(cap, float)
    dense = q.ndim == 4
    if dense:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    more |= {"window": tuple(None if side < 0 else side for side in window[:2])}
    more |= {"dropout_p": dropout_p, "seed": int(torch.randint(2**31, ())) if dropout_p else 0}
    out, lse = tiled.attention(
        q, k, v, scale=scale, causal=causal, softcap=cap or None, alibi_slopes=slopes, **more
    )
    if slopes is not None and causal and window[0] < 0:
        lse = lse + slopes[:, None] * torch.arange(lse.shape[-1])
    return out.transpose(1, 2) if dense else out, lse


def located(side, cumulative, padded, tokens):
    assert cumulative.dtype == torch.int32
    if padded is None:
        return {f"cu_seqlens_{side}": cumulative}
    assert (padded.dtype, padded.shape) == (torch.int32, cumulative.shape)
    assert (padded[0], padded[-1]) == (0, len(tokens))
    return {f"seq_starts_{side}": padded[:-1], f"seqlens_{side}": cumulative.diff()}


def spread(batch, heads, **descales):
    assert all(each is None or each.shape == (1,) for each in descales.values())
    return {name: x.expand(batch, heads) for name, x in descales.items() if x is not None}


def require_strides(name, tensor):
    """Batch prefill's rule for K and V."""
    strides, sizes = tensor.stride(), tensor.shape
    for axis in range(tensor.ndim - 1):
        is_aligned = strides[axis] * tensor.element_size() % 16 == 0
        if not is_aligned or strides[axis] < sizes[axis + 1] * strides[axis + 1]:
            raise RuntimeError(f"{name} page stride must be larger, or aligned")


# fmt: off
class Later:
    """AITER with sinks, pages of several keys, FP8 descales, and block tables that work."""

    @staticmethod
    def cmdGenFunc_mha_varlen_fwd(q, k, v, max_seqlen_q, logits_soft_cap, block_table=None):
        assert (q.dtype, logits_soft_cap, block_table is None) == (torch.float16, 0, False)

    @staticmethod
    def flash_attn_func(
        q, k, v, *, dropout_p, softmax_scale, causal, window_size=(-1, -1, 0), bias, alibi_slopes,
        return_lse, sink_ptr=None,
    ):
        assert return_lse
        assert bias is None or bias.shape == (q.shape[1], k.shape[1])
        return compute(
            q, k, v, softmax_scale, causal, window_size, 0.0, dropout_p, alibi_slopes,
            bias=None if bias is None else bias[None, None], sink_tokens=window_size[2],
            sink_logits=sink_ptr,
        )

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, dropout_p=0.0,
        softmax_scale, logits_soft_cap, causal, window_size=(-1, -1, 0), alibi_slopes, return_lse,
        block_table=None, cu_seqlens_q_padded=None, cu_seqlens_k_padded=None, sink_ptr=None,
    ):
        assert return_lse
        assert (max_seqlen_q, max_seqlen_k) == (max(cu_seqlens_q.diff()), max(cu_seqlens_k.diff()))
        keys = located("k", cu_seqlens_k, cu_seqlens_k_padded, k)
        if block_table is not None:
            assert k.shape[1] % 128 == 0
            keys = {"block_table": block_table, "seqlens_k": cu_seqlens_k.diff()}
        return compute(
            q, k, v, softmax_scale, causal, window_size, logits_soft_cap, dropout_p, alibi_slopes,
            sink_tokens=window_size[2], sink_logits=sink_ptr, **keys,
            **located("q", cu_seqlens_q, cu_seqlens_q_padded, q),
        )

    @staticmethod
    def mha_batch_prefill_func(
        q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, *,
        dropout_p=0.0, softmax_scale, logits_soft_cap, causal, window_size, alibi_slopes=None,
        return_lse=False, kv_last_page_lens=None, q_descale=None, k_descale=None, v_descale=None,
        kv_block_descale=None, sink_ptr=None, sink_size=0,
    ):
        batch = len(cu_seqlens_q) - 1
        require_strides("K", k)
        require_strides("V", v)
        if k.ndim == 3:
            k, v, kv_last_page_lens = k[:, None], v[:, None], kv_indptr.new_ones(batch)
        scales = spread(
            batch, k.shape[2], q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
        )
        if kv_block_descale is not None:
            assert [*scales] == ["q_descale"]
            scales["k_page_descale"], scales["v_page_descale"] = kv_block_descale.unbind(2)
        results = compute(
            q, k, v, softmax_scale, causal, window_size, logits_soft_cap, dropout_p, alibi_slopes,
            cu_seqlens_q=cu_seqlens_q, kv_indptr=kv_indptr, kv_indices=kv_page_indices,
            kv_last_page_len=kv_last_page_lens, sink_tokens=sink_size, sink_logits=sink_ptr,
            **scales,
        )
        return results if return_lse else results[0]

    @staticmethod
    def flash_attn_fp8_pertensor_func(
        q, k, v, q_descale, k_descale, v_descale, *, causal, window_size, softmax_scale,
    ):
        scales = spread(
            len(q), k.shape[2], q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
        )
        return compute(q, k, v, softmax_scale, causal, window_size, **scales)[0]


class Earlier:
    """AITER 0.1.7, which has none of those."""

    @staticmethod
    def flash_attn_func(
        q, k, v, *, dropout_p, softmax_scale, causal, window_size=(-1, -1), bias, alibi_slopes,
        return_lse,
    ):
        return Later.flash_attn_func(**locals())

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, dropout_p=0.0,
        softmax_scale, logits_soft_cap, causal, window_size=(-1, -1), alibi_slopes, return_lse,
        block_table=None, cu_seqlens_q_padded=None, cu_seqlens_k_padded=None,
    ):
        return Later.flash_attn_varlen_func(**locals())

    @staticmethod
    def mha_batch_prefill_func(
        q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, *,
        dropout_p, softmax_scale, logits_soft_cap, causal, window_size, alibi_slopes, return_lse,
    ):
        results = Later.mha_batch_prefill_func(**locals())
        assert k.ndim == 3
        return results
# fmt: on


def loaded(place, architecture="gfx942", library=Later, environment=()):
    """An adapter, as it is declared on that GPU with that AITER. It leaves no trace."""
    file, _, function = place.partition(":")
    path = Path(adapters.__file__).parent / f"{file}.py"
    spec = importlib.util.spec_from_file_location(file, path)
    module = importlib.util.module_from_spec(spec)
    package = types.SimpleNamespace(
        _version=types.SimpleNamespace(__version__="0.1"),
        dtypes=types.SimpleNamespace(fp8=FORMATS.get(architecture)),
    )
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, environment):
        patch.setitem(sys.modules, "aiter", package)
        patch.setitem(sys.modules, "aiter.ops", types.SimpleNamespace(mha=library))
        spec.loader.exec_module(module)
    return getattr(module, function)


HEADS = "heads_q=4 heads_kv=2"
DENSE = f"{HEADS} head_dim=16 batch=2 seq_q=9 seq_k=20"
LENGTHS = "seq_q=7,0,3 seq_k=12,5,40 causal=true"
RAGGED = f"{HEADS} head_dim=16 {LENGTHS}"
PACKED = f"{RAGGED} varlen=packed"
