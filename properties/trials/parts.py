"""Some sequences, queries and keys of a problem, as a problem of their own."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attncheck.properties.checked_case import CheckedCase, require
from attncheck.properties.verdict.judge import Got
from attncheck.reference.features import FEATURES, can_be_cut
from attncheck.reference.features.masks.block_sparse import shape_of
from attncheck.reference.features.storage.append import new_slots
from attncheck.reference.problem import INPUTS, Problem
from attncheck.reference.tensors import RESULTS

ALL = slice(None)


def part(
    checked: CheckedCase,
    sequences: slice,
    queries: slice,
    keys: slice,
    *options: dict[str, Any],
    keeps_diagonals: bool = False,
) -> Problem:
    """Return that part. The first of the `options` that is allowed changes its case further."""
    problem, case = checked.problem, checked.case
    lengths_q, lengths_k = (
        tuple(len(range(length)[some]) for length in lengths[sequences])
        for lengths, some in ((case.lengths_q, queries), (case.lengths_k, keys))
    )
    for axis, some in zip("bqk", (sequences, queries, keys), strict=True):
        require(some == ALL or can_be_cut(case, axis, in_place=keeps_diagonals and not some.start))
    first_query, first_key = queries.start or 0, keys.start or 0
    queries = slice(first_query, first_query + max(lengths_q))
    keys = slice(first_key, first_key + max(lengths_k))
    sizes = {"batch": len(lengths_q), "seq_q": lengths_q, "seq_k": lengths_k}
    smaller = checked.varied(*(sizes | each for each in options))
    along = {"batch": sequences, "row": queries, "key": keys, "draft": slice(smaller.max_q)}
    along |= zip(("row block", "key block"), map(slice, shape_of(smaller)[2:]), strict=True)

    def cut(tensor: Tensor, slices: Iterable[slice]) -> Tensor:
        return tensor[tuple(x if n > 1 else ALL for x, n in zip(slices, tensor.shape, strict=True))]

    pages = ALL
    if case.fp8_scale == "page":
        require(first_key % case.page_size == 0 and smaller.fp8_scale == "page")
        pages = slice(first_key // case.page_size, -(-keys.stop // case.page_size))
    parts: dict[str, Any] = {}
    for name, spec in INPUTS.items():
        if (tensor := getattr(problem, name)) is not None:
            require("index" not in spec.axes or lengths_k == case.lengths_k[sequences])
            parts[name] = cut(tensor, (along.get(axis, ALL) for axis in spec.axes))
    parts |= {x.tensor: None for x in FEATURES if x.tensor and not x.is_on(smaller)}
    parts["descales"] = {x: cut(y, (sequences, ALL, pages)) for x, y in problem.descales.items()}
    parts["dout"] = parts.get("dout") if smaller.grad else None
    found = dataclasses.replace(problem, case=smaller, **parts)
    if case.append and case.rotary != "none" and first_query:
        require("k_cache" in checked.got)
        written = checked.got["k_cache"][sequences, :, keys].to(found.k.dtype)
        # The keys that are no longer new are as the kernel turned them.
        found = dataclasses.replace(found, k=torch.where(new_slots(found), found.k, written))
    return found


def put_back(whole: Got, got: Got, sequence: int, query: int) -> Got:
    """Return the whole results, with a part's put in from that sequence and query on."""
    merged = {}
    for name in (x for x in got if x in whole and RESULTS[x].side):
        first, (batch, _, length, _) = query * (RESULTS[name].side == "q"), got[name].shape
        merged[name] = whole[name].clone(memory_format=torch.contiguous_format)
        merged[name][sequence : sequence + batch, :, first : first + length] = got[name]
    return merged
