"""Reading a program's calls to TileGym's attention operators, on its `cutile` backend."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.adapters import served
from attncheck.kernels.adapters.entry_point import (
    Call,
    EntryPoint,
    EntryPoints,
    Operand,
    Reading,
    unread,
)
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported

_WHOLE = Arithmetic(normalised_weights=False)
_SPLIT = Arithmetic(partials="input", normalised_weights=False)
Fields = dict[str, Any]  # of a `Reading`


def _plain(call: Call, **settings: Any) -> Fields:
    operands = {name: Operand(call.given.get(name)) for name in "qkv"} | {"out": Operand(call.out)}
    usual = {
        "scale": call.given.get("scaling", "sm_scale"),
        "causal": bool(call.given.get("is_causal")),
    }
    return {"operands": operands, "settings": usual | settings}


def _fmha(call: Call) -> Fields:
    return _plain(call) | {"defines_empty_rows": False}


def _training(call: Call) -> Fields:
    return _plain(call, align="top_left") | {"defines_empty_rows": False}


def _gemma(call: Call) -> Fields:
    given = call.given
    if given.get("q").shape[2] == 1 < given.get("k").shape[2]:
        raise Unsupported("it takes a lone query for a decode step, whose place it is not told")
    band = served.both_ways(given.get("window_size") or None, causal=bool(given.get("is_causal")))
    fields = _plain(call, softcap=given.get("soft_cap"), align="top_left", **band)
    return fields | {"defines_empty_rows": False}


def _gemma_decode(call: Call) -> Fields:
    window = call.given.get("window_size") or None, None
    return _plain(call, softcap=call.given.get("soft_cap"), window=window)


def _sink(call: Call) -> Fields:
    """Its first query is at `start_q`, and its window counts the query's own key."""
    given = call.given
    q, k, v = given.get("query").flatten(2, 3), given.get("key"), given.get("value")
    start, width, sinks = int(given.get("start_q")), given.get("sliding_window"), given.get("sinks")
    end = start + q.shape[1]
    if start and not 0 < end <= k.shape[1]:
        raise Unsupported("its start_q puts queries beyond its keys")
    return {
        "operands": served.operands(q, k[:, :end], v[:, :end], call.out.reshape(q.shape)),
        "tensors": {"sink_logits": None if sinks is None else sinks.flatten()},
        "settings": {
            "scale": given.get("sm_scale"),
            "causal": True,
            "window": (width - 1 if width else None, None),
            "align": "bottom_right" if start else "top_left",
            "layout": "bshd",
        },
    }


def _mla(call: Call) -> Fields:
    q, qpe, k, kpe, v = map(call.given.get, ("q", "qpe", "k", "kpe", "v"))
    operands = served.operands(_joined(q, qpe), _joined(k, kpe), v, call.out)
    return _plain(call, align="top_left") | {"operands": operands}


def _mla_decode(call: Call) -> Fields:
    q, qpe, kv, kpe = map(call.given.get, ("q", "qpe", "kv", "kpe"))
    q, k = _joined(q, qpe)[:, :, None], _joined(kv, kpe)[:, None]
    return {
        "operands": served.operands(q, k, kv[:, None], call.out[:, :, None]),
        "settings": {"scale": call.given.get("sm_scale")},
    }


def _joined(content: Tensor, positional: Tensor) -> Tensor:
    return torch.cat([content.detach(), positional.detach().expand(*content.shape[:-1], -1)], -1)


def _entry(
    name: str, fields: Callable[[Call], Fields], arithmetic: Arithmetic, *, is_routed: bool = True
) -> EntryPoint:
    def read(call: Call) -> Reading:
        call.given.ignore("kv_len_per_split", "kernel_configs", "use_autotune", "has_backward")
        if is_routed:
            backend = call.given.get("backend") or sys.modules["tilegym"].get_current_backend()
            if backend != "cutile":
                raise Unsupported(f"the arithmetic of its backend, {backend}, is not known")
        found = fields(call)
        served.unknown_in_fp8(q := found["operands"]["q"].source)
        served.unknown_in_fp32(q)
        return Reading(backend=name, arithmetic=arithmetic, **found)

    return EntryPoint(name, read)


_NO_ADAPTER = "its arithmetic is not known"
ENTRY_POINTS: EntryPoints = {
    f"tilegym.ops.ops:{function}": entry
    for function, entry in {
        "fmha": _entry("tilegym-fmha", _fmha, _WHOLE),
        "fmha_decode": _entry("tilegym-decode", _plain, _SPLIT),
        "attention_sink": _entry("tilegym-sink", _sink, _WHOLE),
        "attention_sink_decode": _entry("tilegym-sink-decode", _sink, _SPLIT),
        "gemma_attention": _entry("tilegym-gemma", _gemma, _WHOLE),
        "gemma_attention_decode": _entry("tilegym-gemma-decode", _gemma_decode, _SPLIT),
        "mla": _entry("tilegym-mla", _mla, _WHOLE),
        "mla_decoding": _entry("tilegym-mla-decode", _mla_decode, _WHOLE),
        "mla_decoding_split_kv": _entry("tilegym-mla-decode-split", _mla_decode, _SPLIT),
        "sparse_mla": unread("tilegym-sparse-mla", served.TOP_K),
        "chunk_gated_delta_rule": unread("tilegym-gdn", served.DELTA_RULE),
        "recurrent_gated_delta_rule": unread("tilegym-gdn-recurrent", served.DELTA_RULE),
        "fmha_varlen": unread("tilegym-fmha-varlen", _NO_ADAPTER),
        "fmha_variant": unread("tilegym-fmha-variant", _NO_ADAPTER),
        "swa_attention": unread("tilegym-swa", _NO_ADAPTER),
    }.items()
}
ENTRY_POINTS["tilegym.ops.cutile.attention:tile_fmha_with_backward"] = _entry(
    "tilegym-fmha-backward", _training, _WHOLE, is_routed=False
)
