"""What a kernel's declarations make of the rows that see no key."""

import dataclasses
import math
from collections.abc import Callable

import torch

from attncheck.reference.case import Case
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.tensors import RESULTS

Change = Callable[[Expectation], dict[str, Expected]]


def changed(expectation: Expectation, change: Change) -> Expectation:
    """Return the expectation with those tensors replaced, also when it becomes a surer one."""
    surer, tensors = expectation.recompute, expectation.tensors | change(expectation)
    recompute = (lambda: changed(surer(), change)) if surer else None
    return dataclasses.replace(expectation, tensors=tensors, recompute=recompute)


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
        if name.endswith("_cache"):
            continue
        if RESULTS[name].side == "q":
            spoiled = each.chosen(empty)
        elif RESULTS[name].side == "k":
            spoiled = heads.unflatten(1, (case.heads_kv, -1)).any(2)
        elif name == "dsink":
            spoiled = heads.any(0).flatten()
        else:
            spoiled = empty.sum_to_size(*each.sigma.shape[:3], 1) > 0
        found[name] = dataclasses.replace(each, sigma=each.sigma.masked_fill(spoiled, torch.inf))
    return found
