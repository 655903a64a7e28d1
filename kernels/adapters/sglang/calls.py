"""Reading a program's calls to SGLang's Triton kernels. Each slot of its cache becomes a page."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.adapters import served
from attncheck.kernels.adapters.entry_point import Arguments, Call, EntryPoint, EntryPoints, Reading
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported

_GROUPED = Arithmetic(normalised_weights=False, fp8_weight_scale=1, fast_tanh=False)
_UNGROUPED = Arithmetic(weights="fp32", prescaled=True, fast_tanh=False)
_UNIFIED = dataclasses.replace(_GROUPED, merged_splits=False)
_TWO_STAGES = dataclasses.replace(_UNIFIED, dequantised=True)
_CASTS_Q = "it rounds Q to the FP8 of its cache without a scale, which no arithmetic describes"


def _read_decode(call: Call) -> Reading:
    given = call.given
    given.ignore("attn_logits", "attn_lse", "num_kv_splits", "max_kv_splits", "lse_out", "use_pdl")
    given.ignore("uneven_batch", "stop_at_request_splits", "lean_Mp", "lean_Lp", "lean_Op")
    may_be_lean = [given.get("enable_lean") is not False, given.get("lean_locks") is not None]
    if torch.version.hip and all(may_be_lean):
        raise Unsupported("it may have run the lean kernel, whose arithmetic is not known")
    q, k, v, out, is_latent = map(given.get, ("q", "k_buffer", "v_buffer", "o", "has_mla"))
    backend, arithmetic = "sglang-decode-mha", _UNGROUPED
    if q.shape[1] != v.shape[-2]:
        backend, arithmetic = "sglang-decode-mla" if is_latent else "sglang-decode", _GROUPED
        v = k[..., : v.shape[-1]] if is_latent else v
        if served.is_8_bit(k):
            raise Unsupported(_CASTS_Q)
    operands = served.operands(q[:, None], k[:, None], v[:, None], out[:, None])
    tensors = _slots(given.get("kv_indptr")[: len(q) + 1], given.get("kv_indices"))
    reading = Reading(
        backend=backend,
        arithmetic=arithmetic,
        operands=operands,
        tensors=tensors,
        settings={"layout": "bshd"},
        defines_empty_rows=False,
    )
    return _with_scores(given, reading)


def _read_unified(call: Call) -> Reading:
    given = call.given
    given.ignore("max_len_extend", "lse")
    q, k, v, out, ends_q = map(given.get, ("q", "k_buffer", "v_buffer", "o", "qo_indptr"))
    if served.is_8_bit(k):
        raise Unsupported(_CASTS_Q)
    tensors = _slots(given.get("kv_indptr")[: len(ends_q)], given.get("kv_indices"))
    lengths_q = ends_q.diff()
    last = given.get("prefix_lens")[: len(lengths_q)] + lengths_q
    if bool(((last != tensors["seqlens_k"]) & (lengths_q > 0)).any()):
        raise Unsupported("its queries are not the last of its keys")
    reading = Reading(
        backend="sglang-extend-unified",
        arithmetic=_UNIFIED,
        operands=served.operands(q, k[:, None], v[:, None], out),
        tensors=tensors | {"cu_seqlens_q": ends_q},
        defines_empty_rows=False,
    )
    return _with_masks(given, _with_scores(given, reading), given.get("window_start_pos"))


def _read_two_stages(call: Call) -> Reading:
    """Its new keys come apart from the cached ones, so both are copied into one pool."""
    given = call.given
    given.ignore("max_len_extend", "lse_extend", "extend_seq_lens_cpu")
    q, out, ends_q = map(given.get, ("q_extend", "o_extend", "qo_indptr"))
    ends_old, cache = given.get("kv_indptr")[: len(ends_q)], given.get("k_buffer")
    first, last = ends_old[[0, -1]].tolist()
    is_widened = given.get("bf16_dot")
    served.unknown_in_fp8(q)
    if served.is_8_bit(cache) and not is_widened and (last > first or torch.version.hip):
        raise Unsupported(_CASTS_Q)
    is_dense, indices = given.get("identity_kv_indices"), given.get("kv_indices")
    old = slice(first, last) if is_dense else indices[first:last].long()

    def pool(name: str) -> Tensor:
        new, cached = given.get(f"{name}_extend"), given.get(f"{name}_buffer")
        is_alike = served.is_8_bit(cached) or cached.dtype == new.dtype
        if (given.get(f"{name}_scale") != 1 or not is_alike) and last > first:
            raise Unsupported("its cached keys have a scale or a dtype that its new ones lack")
        return (torch.cat([_rows(cached, old).to(new.dtype), new]) if last > first else new)[
            :, None
        ]

    counts = torch.cat([ends_old.diff(), ends_q.diff()]).cpu()
    owners = torch.arange(len(ends_q) - 1).repeat(2).repeat_interleave(counts)
    tensors = _slots((ends_old - first + ends_q).cpu(), owners.argsort(stable=True))
    reading = Reading(
        backend="sglang-extend",
        arithmetic=_TWO_STAGES,
        operands=served.operands(q, pool("k"), pool("v"), out),
        tensors=tensors | {"cu_seqlens_q": ends_q},
    )
    reading = _with_scores(given, reading, has_descales=False)
    shows_prefix = bool(given.get("skip_prefix_custom_mask"))
    return _with_masks(given, reading, given.get("window_kv_offsets"), shows_prefix=shows_prefix)


def _rows(cache: Tensor, rows: Tensor | slice) -> Tensor:
    return (
        cache.view(torch.uint8)[rows].view(cache.dtype) if served.is_8_bit(cache) else cache[rows]
    )


def _slots(ends: Tensor, slots: Tensor) -> dict[str, Tensor]:
    lengths = ends.diff()
    return {"block_table": served.table_of(ends[:-1], lengths, slots), "seqlens_k": lengths}


def _with_scores(given: Arguments, reading: Reading, *, has_descales: bool = True) -> Reading:
    given.ignore("page_size")  # a slot's address is the same with any
    served.unknown_in_fp32(reading.operands["q"].source)
    scales = {name: given.get(f"{name}_scale") for name in "kv" if has_descales}
    descales = served.descales(reading.operands, are_always_applied=True, **scales)
    scores = {"scale": given.get("sm_scale"), "softcap": given.get("logit_cap")}
    return dataclasses.replace(
        reading,
        tensors={**reading.tensors, **descales, "sink_logits": given.get("sinks")},
        settings={**reading.settings, **scores},
    )


def _with_masks(
    given: Arguments, reading: Reading, dropped: Tensor | None, *, shows_prefix: bool = False
) -> Reading:
    """A custom mask replaces the causal one. Its rows keep the keys that a window has dropped."""
    width, flat, starts = map(given.get, ("sliding_window_size", "custom_mask", "mask_indptr"))
    settings = {**reading.settings, **served.both_ways(width, causal=bool(given.get("is_causal")))}
    if flat is None:
        return dataclasses.replace(reading, settings=settings)

    def details() -> dict[str, Any]:
        tensors: Any = reading.tensors
        lengths = tensors["cu_seqlens_q"].diff().cpu(), tensors["seqlens_k"].cpu()
        mask = served.unflattened(flat, *lengths, starts, dropped if width > 0 else None)
        for n, prefix in enumerate((lengths[1] - lengths[0]).tolist() if shows_prefix else ()):
            mask[n, ..., :prefix] = True
        return {"mask": mask}

    return dataclasses.replace(reading, settings=settings | {"causal": False}, details=details)


_EXTEND, _DECODE = (f"sglang.kernels.ops.attention.{x}_attention" for x in ("extend", "decode"))
ENTRY_POINTS: EntryPoints = {
    f"{_EXTEND}:extend_attention_fwd": EntryPoint("sglang-extend", _read_two_stages),
    f"{_EXTEND}:extend_attention_fwd_unified": EntryPoint("sglang-extend-unified", _read_unified),
    f"{_DECODE}:decode_attention_fwd": EntryPoint("sglang-decode", _read_decode),
}
