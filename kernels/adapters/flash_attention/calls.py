"""Reading a program's calls to FlashAttention, and to the libraries that copy its arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.adapters.entry_point import (
    Arguments,
    Call,
    EntryPoint,
    EntryPoints,
    Operand,
    Reading,
    without_dropout,
)
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported

ARITHMETIC = Arithmetic(normalised_weights=False)
HOPPER_ARITHMETIC = Arithmetic(fp8_weight_scale=256, normalised_weights=False)
# These choose how the result is computed, or what is returned beside it.
_HARMLESS = (
    *("max_seqlen", "max_seqlen_q", "max_seqlen_k", "max_q", "max_k", "min_seqlen_k"),
    *("return_attn_probs", "return_softmax_lse", "return_lse", "return_aux", "out"),
    *("deterministic", "num_splits", "pack_gqa", "enable_gqa", "sm_margin", "scheduler_metadata"),
    *("fa_version", "config", "rotary_interleaved"),
)


def flash_attention(name: str, arithmetic: Arithmetic = ARITHMETIC) -> EntryPoint:
    """Return an entry point for any dense, varlen or KV-cache function with such arguments."""
    return EntryPoint(name, partial(read, name, arithmetic))


def read(name: str, arithmetic: Arithmetic, call: Call) -> Reading:
    given = call.given
    given.ignore(*_HARMLESS)
    operands = _operands(given) | {"out": Operand(call.out)}
    q = operands["q"].view(operands["q"].source)
    left, right = given.get("window_size") or (None, None)
    settings = {"scale": given.get("softmax_scale", "scale"), "softcap": given.get("softcap")}
    settings |= {"causal": bool(given.get("causal")), "window": (left, right), "layout": "bshd"}
    tensors = _storage(given, q) | {"sink_logits": given.get("learnable_sink", "s_aux", "sink")}
    for operand, (source, _) in ((x, operands[x]) for x in "qkv"):
        descale = given.get(f"{operand}_descale")  # servers pass ones beside 16-bit operands
        tensors[f"{operand}_descale"] = descale if source.element_size() == 1 else None
    if (slopes := given.get("alibi_slopes")) is not None and slopes.ndim > 1:
        if slopes.stride(0) and not bool((slopes == slopes[0]).all()):
            raise Unsupported("its ALiBi slopes differ from sequence to sequence")
        slopes = slopes[0]
    return Reading(
        backend=name,
        arithmetic=arithmetic,
        operands=operands,
        tensors=tensors | {"alibi_slopes": slopes},
        settings=settings,
        obstacle=without_dropout(given.get("dropout_p")),
    )


def _operands(given: Arguments) -> dict[str, Operand]:
    def part(place: int) -> Callable[[Tensor], Tensor]:
        return lambda packed: packed.select(-3, place)

    if (qkv := given.get("qkv")) is not None:
        return {name: Operand(qkv, part(place)) for place, name in enumerate("qkv")}
    found = {"q": Operand(given.get("q", "query"))}
    if (kv := given.get("kv")) is not None:
        return found | {name: Operand(kv, part(place)) for place, name in enumerate("kv")}
    k, v = given.get("k_cache", "k", "key"), given.get("v_cache", "v", "value")
    return found | {"k": Operand(k), "v": Operand(v)}


def _storage(given: Arguments, q: Tensor) -> dict[str, Tensor | None]:
    """Return where the tokens lie. New keys are in the cache once the call has returned."""
    starts_q = given.get("cu_seqlens_q", "cu_seq_q", "cu_seqlens")
    starts_k = given.get("cu_seqlens_k", "cu_seq_k", "cu_seqlens")
    table, lengths = given.get("block_table", "page_table"), given.get("cache_seqlens", "seqused_k")
    if isinstance(lengths, int):
        lengths = torch.full((len(q),), lengths)
    if "k_cache" in given.parameters and (new := given.get("k")) is not None:
        given.ignore("v")
        added: Any = given.get("cu_seqlens_k_new")
        lengths = lengths + (new.shape[1] if added is None else added.diff())
    if table is not None and starts_k is not None:
        lengths, starts_k = starts_k.diff() if lengths is None else lengths, None
    return {
        "cu_seqlens_q": starts_q,
        "cu_seqlens_k": starts_k,
        "seqlens_q": given.get("seqused_q"),
        "seqlens_k": lengths,
        "block_table": table,
    }


_FUNCTIONS = ("func", "varlen_func", "with_kvcache", "qkvpacked_func")
_PACKED = ("kvpacked_func", "varlen_qkvpacked_func", "varlen_kvpacked_func")
ENTRY_POINTS: EntryPoints = {
    f"{module}:flash_attn_{function}": flash_attention(name, arithmetic)
    for module, name, arithmetic, functions in (
        ("flash_attn.flash_attn_interface", "flash-attn-2", ARITHMETIC, (*_FUNCTIONS, *_PACKED)),
        ("flash_attn_interface", "flash-attn-3", HOPPER_ARITHMETIC, _FUNCTIONS),
        ("flash_attn_3.flash_attn_interface", "flash-attn-3", HOPPER_ARITHMETIC, _FUNCTIONS),
        ("flash_attn.cute.interface", "flash-attn-4", ARITHMETIC, _FUNCTIONS[:2]),
    )
    for function in functions
}
