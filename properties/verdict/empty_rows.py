"""What a kernel's declarations make of the rows that see no key."""

import math
from collections.abc import Callable

import torch

from attncheck.reference.case import Case
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.tensors import RESULTS

Change = Callable[[Expectation], dict[str, Expected]]


def changed(expectation: Expectation, change: Change) -> Expectation:
    """Return the expectation with those tensors replaced, also when it becomes the plain one."""
    plain = expectation.recompute_plain
    recompute = (lambda: changed(plain(), change)) if plain else None
    return Expectation(expectation.tensors | change(expectation), expectation.empty_rows, recompute)


def with_lse(declared: float, expectation: Expectation) -> dict[str, Expected]:
    lse, empty = expectation.tensors["lse"], expectation.empty_rows
    sigma = 2.0**-23 * abs(declared) if math.isfinite(declared) else 0
    return {
        "lse": Expected(lse.value.masked_fill(empty, declared), lse.sigma.masked_fill(empty, sigma))
    }


def undefined(case: Case, expectation: Expectation) -> dict[str, Expected]:
    """Leave the empty rows unchecked, and every gradient that is a sum over one of them."""
    empty, found = expectation.empty_rows, {}
    heads = empty.any(2, keepdim=True)
    if case.varlen != "none" or case.paging != "none":  # sequences may share one matrix of scores
        heads = heads.any(0, keepdim=True)
    for name, each in expectation.tensors.items():
        if RESULTS[name].side == "q":
            spoiled = empty
        elif RESULTS[name].side == "k":
            spoiled = heads.unflatten(1, (case.heads_kv, -1)).any(2)
        elif name == "dsink":
            spoiled = heads.any(0).flatten()
        else:
            spoiled = empty.sum_to_size(*each.sigma.shape[:3], 1) > 0
        found[name] = Expected(each.value, each.sigma.masked_fill(spoiled, torch.inf))
    return found
