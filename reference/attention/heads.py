"""A large problem, a few KV heads at a time. Their temporaries would outweigh the results."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from attncheck.reference.case import Case
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.problem import Problem

# In one operand of a part. That is enough rows to keep a GPU's multiprocessors busy.
PART_ELEMENTS = 2**22


def heads_at_once(case: Case, elements: int | None = None) -> int:
    """Return how many KV heads to compute at a time."""
    if case.bias != "none" and case.has_gradients and "h" not in case.bias_dims:
        return case.heads_kv  # they all add to one gradient
    if case.has_functions:  # they take the head's own number
        return case.heads_kv
    rows = case.batch * case.group * max(case.max_q, case.max_k)
    fitting = max(1, (elements or PART_ELEMENTS) // (rows * max(case.head_dim, case.value_dim)))
    parts = -(-case.heads_kv // fitting)
    return -(-case.heads_kv // parts)


def share(tensor: Tensor, first: int, stop: int, heads_kv: int) -> Tensor:
    """Return what belongs to those KV heads. The tensor has query heads, KV heads or neither."""
    axis = min(1, tensor.dim() - 1)
    each = tensor.shape[axis] // heads_kv
    return tensor.narrow(axis, first * each, (stop - first) * each) if each else tensor


def part(problem: Problem, first: int, stop: int) -> Problem:
    case = problem.case
    smaller = case.replace(heads_kv=stop - first, heads_q=(stop - first) * case.group)
    cut = problem.mapped(lambda tensor: share(tensor, first, stop, case.heads_kv))
    return dataclasses.replace(cut, case=smaller)


def by_heads(
    compute: Callable[[Problem], Expectation], problem: Problem, elements: int | None = None
) -> Expectation:
    heads = problem.case.heads_kv
    if (step := heads_at_once(problem.case, elements)) == heads:
        return compute(problem)
    wholes: list[Tensor] = []
    for first in range(0, heads, step):
        stop = min(first + step, heads)
        found = compute(part(problem, first, stop))
        rows = {name: each.rows for name, each in found.tensors.items()}
        parts = [x for each in found.tensors.values() for x in (each.value, each.sigma)]
        parts.append(found.empty_rows)
        wholes = wholes or [_like(x, stop, heads) for x in parts]
        for whole in wholes:
            share(whole, first, stop, heads).copy_(parts.pop(0))
        del found
    pairs = map(Expected, wholes[0::2], wholes[1::2], rows.values())
    return Expectation(dict(zip(rows, pairs, strict=True)), wholes[-1])


def _like(tensor: Tensor, has: int, heads: int) -> Tensor:
    shape, axis = list(tensor.shape), min(1, tensor.dim() - 1)
    shape[axis] = shape[axis] // has * heads
    return tensor.new_empty(shape)
