"""The TileGym adapters, on a stand-in that follows the library's documented conventions."""

import functools
import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from judging import judge
from signatures import require_same

from attncheck.kernels import adapters, tiled

LOG2_E = 1.4426950408889634


def check_split(length, least=1):
    assert length is None or (length >= least and length.bit_count() == 1)


def joined(content, positional):
    assert all(each.shape[-1].bit_count() == 1 for each in (content, positional))
    return torch.cat([content, positional.expand(*content.shape[:-1], -1)], -1)


def fmha(q, k, v, *, scaling, is_causal):
    return tiled.attention(q, k, v, scale=scaling, causal=is_causal)[0]


def fmha_forward_with_lse(q, k, v, sm_scale, is_causal):
    out, lse = tiled.attention(q, k, v, scale=sm_scale, causal=is_causal, align="top_left")
    return out, lse * LOG2_E


def tile_fmha_with_backward(q, k, v, *, scaling, is_causal):
    return fmha_forward_with_lse(q, k, v, scaling, is_causal)[0]


def fmha_decode(q, k, v, *, sm_scale, kv_len_per_split):
    check_split(kv_len_per_split)
    return tiled.attention(q, k, v, scale=sm_scale)[0]


def attention_sink(query, key, value, sinks, *, sm_scale, sliding_window, start_q):
    assert query.shape[2] == key.shape[2]
    age = start_q + torch.arange(query.shape[1])[:, None] - torch.arange(key.shape[1])
    mask = (age >= 0) & (age < (sliding_window or 2**31))
    q, k, v = (each.transpose(1, 2) for each in (query.flatten(2, 3), key, value))
    out, _ = tiled.attention(q, k, v, scale=sm_scale, mask=mask[None, None], sink_logits=sinks)
    return out.transpose(1, 2).flatten(2)


def attention_sink_decode(
    query, key, value, sinks, *, sm_scale, sliding_window, start_q, kv_len_per_split
):
    assert start_q.shape == (1,)
    check_split(kv_len_per_split, 128)
    return attention_sink(
        query, key, value, sinks, sm_scale=sm_scale, sliding_window=sliding_window, start_q=start_q
    )


def gemma_attention(q, k, v, *, scaling, window_size, soft_cap, is_causal):
    options = {"window": (window_size or None,) * 2, "softcap": soft_cap, "align": "top_left"}
    causal = is_causal and q.shape[2] > 1
    return tiled.attention(q, k, v, scale=scaling, causal=causal, **options)[0]


def gemma_attention_decode(q, k, v, *, scaling, window_size, soft_cap, **kwargs):
    check_split(kwargs["kv_len_per_split"])
    window = (window_size or None, None)
    return tiled.attention(q, k, v, scale=scaling, window=window, softcap=soft_cap)[0]


def latent(q, k, v, qpe, kpe, **options):
    assert kpe.shape[1] == 1
    assert k.shape == v.shape
    return tiled.attention(joined(q, qpe), joined(k, kpe), v, align="top_left", **options)


def mla(q, k, v, qpe, kpe, *, is_causal, scaling):
    return latent(q, k, v, qpe, kpe, causal=is_causal, scale=scaling)[0]


def sparse_mla(q, k, v, indices, qpe, kpe, *, is_causal, scaling):
    if indices.shape[3] > k.shape[2]:
        raise AssertionError(f"topk ({indices.shape[3]}) must not exceed S_kv ({k.shape[2]})")
    assert indices.dtype == torch.int32
    assert indices.min() >= 0
    chosen = indices.transpose(1, 2)
    out, lse = latent(q, k, v, qpe, kpe, causal=is_causal, scale=scaling, topk_indices=chosen)
    return out.masked_fill(lse.isinf()[..., None], torch.nan)


def mla_decoding(q, qpe, kv, kpe, *, sm_scale):
    kv = kv[:, None]
    out, lse = latent(q[:, :, None], kv, kv, qpe[:, :, None], kpe[:, None], scale=sm_scale)
    return out[:, :, 0], lse[:, :, 0] * LOG2_E


def mla_decoding_split_kv(q, qpe, kv, kpe, *, sm_scale, kv_len_per_split):
    check_split(kv_len_per_split, 128)
    return mla_decoding(q, qpe, kv, kpe, sm_scale=sm_scale)[0]


DISPATCHED = (
    *(fmha, fmha_decode, attention_sink, attention_sink_decode),
    *(gemma_attention, gemma_attention_decode),
    *(mla, sparse_mla, mla_decoding, mla_decoding_split_kv),
)
DIRECT = (fmha_forward_with_lse, tile_fmha_with_backward)


def dispatch(function, *args, backend, **kwargs):
    assert backend == "cutile"
    return function(*args, **kwargs)


def load(place, changes=lambda options: {}):
    """The adapter, on a stand-in that replaces some of the keywords that it is given."""

    def changed(function):
        return lambda *args, **options: function(*args, **options | changes(options))

    ops = types.SimpleNamespace(
        **{x.__name__: functools.partial(dispatch, changed(x)) for x in DISPATCHED}
    )
    modules = {
        "tilegym": types.SimpleNamespace(__version__="1.0", ops=ops),
        "tilegym.ops.cutile.attention": types.SimpleNamespace(
            **{x.__name__: changed(x) for x in DIRECT}
        ),
    }
    file, _, name = place.partition(":")
    path = Path(adapters.__file__).parent / f"tilegym/{file}.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, modules), mock.patch.dict(os.environ):
        spec.loader.exec_module(module)
    return getattr(module, name)


HEADS = "batch=2 heads_q=6 heads_kv=2 scale=0.1"
PREFILL = f"{HEADS} value_dim=128 causal=true"
ABSORBED = "batch=2 heads_q=3 heads_kv=1 seq_q=1 head_dim=576 value_dim=512 shared_kv=true"


@pytest.mark.parametrize(
    ("place", "case"),
    [
        ("attention:fmha", f"{HEADS} seq_q=9 seq_k=20 causal=true"),
        ("attention:fmha_backward", f"{HEADS} seq_q=9 seq_k=20 causal=true"),
        ("attention:decode", f"{HEADS} seq_q=1 seq_k=20 head_dim=40 num_splits=3"),
        ("attention:sink", f"{HEADS} seq_q=9 seq_k=20 causal=true sink_logits=true window_left=0"),
        ("attention:sink", "seq_q=9 seq_k=20 causal=true sink_logits=true align=top_left"),
        ("attention:sink_decode", f"{HEADS} seq_q=1 seq_k=20 sink_logits=true window_left=3"),
        ("attention:sink_decode", "seq_q=1 seq_k=300 num_splits=7 layout_q=column_major"),
        ("attention:gemma", f"{HEADS} seq_q=9 seq_k=20 causal=true window_left=3 softcap=1"),
        ("attention:gemma", "seq_q=20 window_left=3 window_right=3"),
        ("attention:gemma", "seq_q=20 window_left=3 window_right=0"),
        ("attention:gemma", "seq_q=4 seq_k=20 window_right=5"),
        ("attention:gemma_decode", f"{HEADS} seq_q=1 seq_k=20 window_left=3 softcap=1"),
        ("mla:prefill", f"{PREFILL} seq_q=9 head_dim=192 layout_k=transposed"),
        ("mla:prefill", f"{PREFILL} seq_q=9 head_dim=128"),
        ("mla:prefill", "seq_q=9 head_dim=144 value_dim=128 causal=true shared_kv=true"),
        ("mla:sparse", f"{PREFILL} seq_q=70 head_dim=192 mask=topk"),
        ("mla:sparse", f"{PREFILL} seq_q=30 seq_k=70 head_dim=128 mask=topk"),
        ("mla:decode", f"{ABSORBED} seq_k=20 scale=0.1"),
        ("mla:decode_split", f"{ABSORBED} seq_k=140 num_splits=4"),
    ],
)
def test_an_adapter_passes(place, case):
    result = judge(load(place), case)
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    ("place", "case", "changes"),
    [
        ("attention:fmha", "seq_q=9", lambda _: {"is_causal": True}),
        ("attention:fmha_backward", "seq_q=9", lambda x: x and {"is_causal": True}),
        ("attention:decode", "seq_q=1 seq_k=20 scale=0.3", lambda _: {"sm_scale": None}),
        (
            "attention:sink",
            "seq_q=9 seq_k=20 causal=true sink_logits=true",
            lambda _: {"start_q": 0},
        ),
        (
            "attention:sink_decode",
            "seq_q=1 seq_k=20 window_left=3",
            lambda x: {"sliding_window": x["sliding_window"] + 1},
        ),
        (
            "attention:gemma",
            "seq_q=20 causal=true window_left=3",
            lambda x: {"window_size": x["window_size"] - 1},
        ),
        ("attention:gemma_decode", "seq_q=1 seq_k=20 scale=0.3", lambda _: {"scaling": None}),
        ("mla:prefill", f"{PREFILL} seq_q=9 head_dim=192", lambda _: {"is_causal": False}),
        (
            "mla:sparse",
            f"{PREFILL} seq_q=70 head_dim=192 mask=topk",
            lambda _: {"is_causal": False},
        ),
        ("mla:decode", f"{ABSORBED} seq_k=20", lambda _: {"sm_scale": 512**-0.5}),
        ("mla:decode_split", f"{ABSORBED} seq_k=20", lambda _: {"sm_scale": 512**-0.5}),
    ],
)
def test_another_convention_is_rejected(place, case, changes):
    result = judge(load(place, changes), case)
    assert result.failed
    assert result.kind != "error", result.message


@pytest.mark.parametrize(
    ("place", "case", "why"),
    [
        ("attention:gemma", "seq_q=20 window_left=3", "both sides"),
        ("attention:gemma", "seq_q=20 causal=true window_left=0", "window of 0"),
        ("attention:gemma", "seq_q=1 seq_k=20 causal=true", "lone query"),
        ("attention:gemma_decode", "seq_q=1 seq_k=20 window_left=0", "window of 0"),
        ("mla:sparse", f"{PREFILL} seq_q=20 head_dim=192 mask=topk topk=32", "must not exceed"),
    ],
)
def test_what_the_library_cannot_be_asked_is_declined(place, case, why):
    result = judge(load(place), case)
    assert not result.failed
    assert why in result.message


@pytest.mark.parametrize(
    ("place", "case"),
    [("attention:decode", "seq_q=1 seq_k=9"), ("mla:decode", f"{ABSORBED} seq_k=9")],
)
def test_only_a_refusal_is_declined(place, case):
    def result(message):
        return judge(load(place, mock.Mock(side_effect=OverflowError(message))), case)

    assert not result("stride is too big").failed
    assert result("something else is too big").failed


@pytest.mark.parametrize("function", [*DISPATCHED, *DIRECT])
def test_the_stand_in_has_the_real_signature(function):
    module = "tilegym.ops.cutile.attention" if function in DIRECT else "tilegym.ops.ops"
    require_same(function, module, function.__name__)
