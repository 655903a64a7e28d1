"""Reading a program's calls to AITER: to Composable Kernel, and to its Triton kernels."""

import dataclasses
import os

import torch

from attncheck.kernels.adapters import served
from attncheck.kernels.adapters.entry_point import Call, EntryPoint, EntryPoints, Reading, unread
from attncheck.kernels.adapters.flash_attention import calls as flash
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported

_COMPOSABLE = Arithmetic(rounding="truncate")
_UNIFIED = Arithmetic(normalised_weights=False, fp8_weight_scale=1)
_DECODE = Arithmetic(
    prescaled=True, dequantised=True, rounded_sum=True, partials="input", normalised_weights=False
)
_TRITON_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def _read_composable(call: Call) -> Reading:
    given = call.given
    given.ignore("how_v3_bf16_cvt")  # no choice rounds worse than truncation
    if (
        given.get("logits_soft_cap")
        and os.getenv("CK_TILE_ATTENTION_LOGITS_SOFT_CAP_DEFAULT") == "1"
    ):
        raise Unsupported("its soft cap is a softsign")
    ends, least = given.get("cu_seqlens_q"), given.get("min_seqlen_q")
    if least and bool((ends.diff() <= least).any()):
        raise Unsupported("min_seqlen_q lets it skip some of its sequences")
    if ends is not None:
        is_paged = given.get("block_table") is not None
        return flash.read("aiter-paged" if is_paged else "aiter-varlen", _COMPOSABLE, call)
    reading = flash.read("aiter-dense", _COMPOSABLE, call)
    return dataclasses.replace(reading, tensors={**reading.tensors, "bias": given.get("bias")})


def _read_unified(call: Call) -> Reading:
    operands, tensors, settings = served.unified(call.given)
    scales = {name: call.given.get(f"{name}_descale") for name in "qkv"}
    served.unknown_in_fp32(operands["q"].source)
    return Reading(
        backend="aiter-triton-unified",
        arithmetic=_UNIFIED,
        operands=operands,
        tensors=tensors | served.descales(operands, are_always_applied=True, **scales),
        settings=settings,
        defines_empty_rows=False,
    )


def _read_decode(call: Call) -> Reading:
    given = call.given
    given.ignore("max_seq_len", "num_seq_partitions")
    q, out = (given.get(name)[:, None] for name in ("query", "output"))
    k, v = (given.get(name).transpose(1, 2) for name in ("key_cache", "value_cache"))
    scales = {name: given.get(f"{name}_scale") for name in "kv"}
    if scales["k"].numel() > 1:
        raise Unsupported(served.TOKEN_SCALES)
    if str(given.get("compute_type")) != _TRITON_NAMES.get(q.dtype):
        raise Unsupported("its compute_type is not the 16-bit dtype of its queries")
    operands = served.operands(q, k, v, out)
    tensors = {
        x: given.get(y) for x, y in {"block_table": "block_tables", "seqlens_k": "seq_lens"}.items()
    }
    tensors["alibi_slopes"] = given.get("alibi_slopes")
    return Reading(
        backend="aiter-triton-decode",
        arithmetic=_DECODE,
        operands=operands,
        tensors=tensors | served.descales(operands, are_always_applied=False, **scales),
        settings={"scale": given.get("attn_scale"), "layout": "bshd"},
        defines_empty_rows=False,
    )


_MHA, _TRITON = "aiter.ops.mha", "aiter.ops.triton.attention"
_NO_READER = "this function's arguments are not read"
# With ENABLE_CK=0, these hand their calls to the Triton ones.
_COMPOSABLE_MHA = EntryPoint("aiter", _read_composable, defers=True)
_TRITON_MHA = flash.flash_attention("aiter-triton-mha")
ENTRY_POINTS: EntryPoints = {
    f"{_MHA}:flash_attn_func": _COMPOSABLE_MHA,
    f"{_MHA}:flash_attn_varlen_func": _COMPOSABLE_MHA,
    f"{_MHA}:mha_batch_prefill_func": unread("aiter-prefill", _NO_READER),
    f"{_MHA}:flash_attn_fp8_pertensor_func": unread("aiter-fp8", _NO_READER),
    f"{_TRITON}.mha:flash_attn_func": _TRITON_MHA,
    f"{_TRITON}.mha:flash_attn_varlen_func": _TRITON_MHA,
    f"{_TRITON}.unified_attention:unified_attention": EntryPoint(
        "aiter-triton-unified", _read_unified
    ),
    f"{_TRITON}.pa_decode:paged_attention_decode": EntryPoint("aiter-triton-decode", _read_decode),
}
