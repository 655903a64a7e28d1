"""Reading a program's calls to FlashAttention, and to the libraries that copy its arguments."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.adapters import served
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
    *("config", "rotary_interleaved", "seqlen_k_per_split", "disable_scheduler_metadata"),
)


def flash_attention(name: str, arithmetic: Arithmetic = ARITHMETIC) -> EntryPoint:
    """Return an entry point for any dense, varlen or KV-cache function with such arguments."""
    return EntryPoint(name, partial(read, name, arithmetic))


def read(name: str, arithmetic: Arithmetic, call: Call) -> Reading:
    given = call.given
    given.ignore(*_HARMLESS)
    operands = _operands(given) | {"out": Operand(call.out)}
    q = operands["q"].view(operands["q"].source)
    if arithmetic != HOPPER_ARITHMETIC and any(served.is_8_bit(operands[x].source) for x in "qk"):
        raise Unsupported("its arithmetic in FP8 is not known")
    if q.dtype == torch.float32 and _has_tf32(q):  # only the builds in Triton take fp32
        arithmetic = dataclasses.replace(arithmetic, matmul="tf32")
    left, right, *sink_tokens = given.get("window_size") or (None, None)  # AITER has a third
    settings = {
        "scale": given.get("softmax_scale", "scale"),
        "softcap": given.get("softcap", "logits_soft_cap"),
        "causal": bool(given.get("causal", "is_causal")),
        "window": (served.bound(left), served.bound(right)),
        "sink_tokens": sum(sink_tokens),
        "layout": "bshd",
    }
    tensors = _storage(given, q)
    tensors["sink_logits"] = given.get("learnable_sink", "s_aux", "sink", "sink_ptr")
    for operand, (source, _) in ((x, operands[x]) for x in "qkv"):
        descale = given.get(f"{operand}_descale")  # servers pass ones beside 16-bit operands
        tensors[f"{operand}_descale"] = descale if served.is_8_bit(source) else None
    if tensors["cu_seqlens_k"] is not None and tensors["seqlens_k"] is not None:
        _page_by_token(operands, tensors)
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


def _has_tf32(tensor: Tensor) -> bool:
    """Return whether Triton multiplies float32 matrices in TF32 on that tensor's device."""
    if not (tensor.is_cuda and torch.version.hip):
        return tensor.is_cuda
    return str(torch.cuda.get_device_properties(tensor.device).gcnArchName).startswith("gfx942")


def _operands(given: Arguments) -> dict[str, Operand]:
    def part(place: int) -> Callable[[Tensor], Tensor]:
        return lambda packed: packed.select(-3, place)

    if given.get("num_heads_q") is not None:
        raise Unsupported("its q, k and v are packed along the heads")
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
    if (used_q := given.get("seqused_q")) is not None and starts_q is not None:
        if not bool((used_q == starts_q.diff()).all()):
            raise Unsupported("its packed queries have gaps between their sequences")
        used_q = None
    return {
        "cu_seqlens_q": starts_q,
        "cu_seqlens_k": starts_k,
        "seqlens_q": used_q,
        "seqlens_k": lengths,
        "block_table": table,
    }


def _page_by_token(operands: dict[str, Operand], tensors: dict[str, Any]) -> None:
    """Turn packed keys with gaps between their sequences into pages of one token."""
    for name in "kv":
        source, view = operands[name]
        operands[name] = Operand(source, partial(_as_pages, view))
    starts, slots = tensors.pop("cu_seqlens_k")[:-1], torch.arange(len(source))
    tensors["block_table"] = served.table_of(starts, tensors["seqlens_k"], slots)


def _as_pages(view: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    return view(tensor)[:, None]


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
ENTRY_POINTS["torch.nn.attention.varlen:varlen_attn_out"] = flash_attention("torch-varlen")
