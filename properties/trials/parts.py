"""Some sequences, queries and keys of a problem, as a problem of their own."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from attncheck.properties.checked_case import CheckedCase, require
from attncheck.properties.verdict.judge import Got
from attncheck.reference.problem import Problem

ALL = slice(None)


def part(
    checked: CheckedCase, sequences: slice, queries: slice, keys: slice, *options: dict[str, Any]
) -> Problem:
    """The first of the `options` that is allowed changes the case further."""
    problem, case = checked.problem, checked.case
    lengths_q, lengths_k = (
        tuple(len(range(length)[some]) for length in lengths[sequences])
        for lengths, some in ((case.lengths_q, queries), (case.lengths_k, keys))
    )
    first_query, first_key = queries.start or 0, keys.start or 0
    queries = slice(first_query, first_query + max(lengths_q))
    keys = slice(first_key, first_key + max(lengths_k))
    sizes = {"batch": len(lengths_q), "seq_q": lengths_q, "seq_k": lengths_k}
    smaller = checked.varied(*(sizes | each for each in options))
    require(case.mask != "topk" or lengths_k == case.lengths_k[sequences])

    def cut(tensor: Tensor | None, *slices: slice) -> Any:
        if tensor is None:
            return None
        return tensor[
            tuple(x if n > 1 else ALL for x, n in zip(slices, tensor.shape, strict=False))
        ]

    pages = ALL
    if case.fp8_scale == "page":
        require(first_key % case.page_size == 0 and smaller.fp8_scale == "page")
        pages = slice(first_key // case.page_size, -(-keys.stop // case.page_size))
    rowed, keyed = (sequences, ALL, queries), (sequences, ALL, keys)
    return dataclasses.replace(
        problem,
        case=smaller,
        q=cut(problem.q, *rowed),
        k=cut(problem.k, *keyed),
        v=cut(problem.v, *keyed),
        dout=cut(problem.dout, *rowed) if smaller.grad else None,
        descales={x: cut(each, sequences, ALL, pages) for x, each in problem.descales.items()},
        mask=cut(problem.mask, *rowed, keys),
        bias=cut(problem.bias, *rowed, keys),
        topk_indices=cut(problem.topk_indices, *rowed),
        sink_logits=problem.sink_logits if smaller.sink_logits else None,
    )


def put_back(whole: Got, got: Got, sequence: int, query: int) -> Got:
    """The whole problem's results, with a part's where it began at that sequence and query."""
    merged = {}
    for name in got.keys() & whole.keys() - {"dbias", "dsink"}:
        first, (batch, _, length, _) = 0 if name in ("dk", "dv") else query, got[name].shape
        merged[name] = whole[name].clone(memory_format=torch.contiguous_format)
        merged[name][sequence : sequence + batch, :, first : first + length] = got[name]
    return merged
