"""The keywords of the kernel contract, and the cases that a set of them lays claim to."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from attncheck.reference.case import DEFAULTS
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, unknown
from attncheck.reference.fields import MASKS

# The case fields that stay at their defaults unless a kernel names the keyword.
_FEATURES = {
    "scale": ("scale",),
    "causal": ("causal",),
    "window": ("window_left", "window_right"),
    "sink_tokens": ("sink_tokens",),
    "sink_logits": ("sink_logits",),
    "softcap": ("softcap",),
    "bias": ("bias",),
    "alibi_slopes": ("alibi",),
    "dropout_p": ("dropout_p",),
    "num_splits": ("num_splits",),
}
KEYWORDS = (
    *_FEATURES,
    *("align", "mask", "topk_indices", "seed"),
    *("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
    *("seqlens_q", "seqlens_k", "seq_starts_q", "seq_starts_k"),
    *("block_table", "kv_indptr", "kv_indices", "kv_last_page_len", "page_layout"),
    *("q_descale", "k_descale", "v_descale", "k_page_descale", "v_page_descale"),
)
_PAGED = ("block_table", "kv_indptr")
# A keyword is of no use without one of each group that follows it.
_COMPANIONS: dict[str, list[tuple[str, ...]]] = {
    "dropout_p": [("seed",)],
    "sink_tokens": [("window",)],
    "cu_seqlens_q": [("cu_seqlens_k", *_PAGED)],
    "cu_seqlens_k": [("cu_seqlens_q",)],
    "seqlens_q": [("seqlens_k", "kv_indptr")],
    "seq_starts_q": [("seqlens_q",), ("seq_starts_k", *_PAGED)],
    "seq_starts_k": [("seq_starts_q",)],
    "block_table": [("seqlens_k", "cu_seqlens_k")],
    "kv_indptr": [("kv_indices",), ("kv_last_page_len", "seqlens_k")],
    "kv_indices": [("kv_indptr",)],
    "kv_last_page_len": [("kv_indptr",)],
    "k_page_descale": [_PAGED],
    "v_page_descale": [_PAGED],
}


def read_signature(function: Callable[..., Any]) -> tuple[frozenset[str], tuple[str, ...]]:
    """The contract's keywords that `function` names, and its other optional parameters."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise InputError("its signature cannot be read; wrap it in a Python function") from None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    operands = positional[:3]
    if len(operands) < 3 or operands[0].name == "self":
        # Behind a bare *args there may be features, which would then never be drawn.
        raise InputError(
            "its signature must start with q, k and v, and name its features; wrap it in a "
            "function such as `def attention(q, k, v, *, scale, causal)`"
        )
    named, unused = set(), []
    for parameter in parameters[len(operands) :]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name in KEYWORDS:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(f"{parameter.name} is passed by name, but is positional-only")
            named.add(parameter.name)
        elif parameter.default is parameter.empty:
            raise unknown("keyword", parameter.name, KEYWORDS)
        else:
            unused.append(parameter.name)
    for keyword in sorted(named & _COMPANIONS.keys()):
        for group in _COMPANIONS[keyword]:
            if not named.intersection(group):
                raise InputError(f"it names {keyword}, so it also needs {' or '.join(group)}")
    return frozenset(named), tuple(unused)


def expressible(named: frozenset[str]) -> Choices:
    """Every case that can be told to a kernel with these keywords."""
    limits: dict[str, Any] = {
        field: [DEFAULTS[field]]
        for keyword, fields in _FEATURES.items()
        for field in fields
        if keyword not in named
    }
    by_indices = ["topk"] if "topk_indices" in named else []
    limits["mask"] = MASKS if "mask" in named else ["none", *by_indices]
    padded = ["padded"] if "seqlens_k" in named else []
    limits["varlen"] = ["none", *_varlens(named), *padded]
    limits["paging"] = ["none", *_pagings(named)]
    if not named & {"seqlens_q", "cu_seqlens_q"}:
        limits["ragged_q"] = False
    if letters := _fp8_letters(named):
        subsets = ("q", "k", "v", "qk", "qv", "kv", "qkv")
        limits["fp8_operands"] = [each for each in subsets if set(each) <= set(letters)]
        by_head = ["tensor", "head"] if all(f"{x}_descale" in named for x in letters) else []
        by_page = all(f"{x}_page_descale" in named for x in letters if x != "q")
        limits["fp8_scale"] = by_head + ["page"] * (by_page and letters != "q")
    else:
        limits["fp8"] = "none"
    return Choices(limits)


def claimed(named: frozenset[str]) -> Choices:
    """What those keywords claim unless the kernel says otherwise. Storage is never off."""
    limits: dict[str, Any] = {"shared_kv": False, "bias_dtype": "input"}
    limits["paging"] = _pagings(named) or "none"
    padded = "seqlens_q" in named or ("seqlens_k" in named and not _pagings(named))
    limits["varlen"] = _varlens(named) or ("padded" if padded else "none")
    if "page_layout" not in named:
        limits["page_layout"] = "nhd"
    if letters := _fp8_letters(named):
        limits |= {"fp8": "e4m3fn", "fp8_operands": letters}
    return expressible(named) | Choices(limits)


def _varlens(named: frozenset[str]) -> list[str]:
    forms = {"cu_seqlens_q": "packed", "seq_starts_q": "strided"}
    return [form for keyword, form in forms.items() if keyword in named]


def _pagings(named: frozenset[str]) -> list[str]:
    forms = {"block_table": "block_table", "kv_indptr": "csr"}
    return [form for keyword, form in forms.items() if keyword in named]


def _fp8_letters(named: frozenset[str]) -> str:
    return "".join(x for x in "qkv" if named & {f"{x}_descale", f"{x}_page_descale"})
