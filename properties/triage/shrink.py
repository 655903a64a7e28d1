"""Shrinking a failing case, within a time limit.

Hypothesis shrinks the choices behind a case that it drew, and cannot be given a deadline. This
works on the case itself, so it also serves a suite's fixed cases, and can stop at any point.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from attncheck.kernels.contract import Kernel
from attncheck.properties.verdict.result import Result
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError
from attncheck.reference.features import FEATURES, features_of, without

Changes = dict[str, Any]

# Fields whose default is the easiest to think about, though it is no feature to be without.
_PLAINER = (
    *("values", "mask_dims", "bias_dims", "bias_dtype", "page_layout", "page_size"),
    *("fp8_scale", "fp8_operands", "dtype", "seed"),
)


def changed(kernel: Kernel, case: Case, changes: Changes) -> Case | None:
    """The changed case, if it is possible, new, and claimed by the kernel."""
    try:
        candidate = case.replace(**changes)
        if not candidate.alignment_matters:
            candidate = candidate.replace(align=None)
        candidate = kernel.adopt(candidate)
    except InputError:
        return None
    return None if candidate == case or kernel.choices.refusal(candidate) else candidate


def shrink(
    kernel: Kernel, failure: Result, reproduce: Callable[[Case], Result | None], deadline: float
) -> tuple[Result, bool]:
    """The simplest failure found, and whether nothing simpler was left to try.

    `reproduce` gives a case's result if it fails in the same way. The deadline is a time on
    `time.monotonic`.
    """
    tried = {failure.case}
    # What needs no other compilation comes first, since one can take all the time.
    for within in (kernel.configuration(failure.case), Choices()):
        progressed = True
        while progressed:
            progressed = False
            for step in _STEPS:
                proposals = step(kernel, failure.case)
                while (changes := next(proposals, None)) is not None:
                    candidate = changed(kernel, failure.case, changes)
                    if candidate is None or candidate in tried or within.refusal(candidate):
                        continue
                    if time.monotonic() >= deadline:
                        return failure, False
                    tried.add(candidate)
                    if simpler := reproduce(candidate):
                        failure, progressed = simpler, True
                        proposals = step(kernel, failure.case)
    return failure, True


def _below(size: int, least: int = 1) -> list[int]:
    """Smaller sizes, the smallest first: powers of 2, their neighbours, and steps down."""
    powers = [1 << bit for bit in range(size.bit_length())]
    sizes = {0, *(power + nudge for power in powers for nudge in (0, 1))}
    sizes |= {size - power for power in powers} | {size % power for power in powers}
    return sorted(each for each in sizes if least <= each < size)


def _fewer_sequences(kernel: Kernel, case: Case) -> Iterator[Changes]:
    queries, keys = case.lengths_q, case.lengths_k
    kept = [range(count) for count in _below(case.batch)]
    if isinstance(case.seq_q, tuple) or isinstance(case.seq_k, tuple):
        kept += [range(n, n + 1) for n in range(1, case.batch)] + [range(1, case.batch)]
    for part in (slice(each.start, each.stop) for each in kept):
        yield {"batch": len(queries[part]), "seq_q": queries[part], "seq_k": keys[part]}


def _fewer_heads(kernel: Kernel, case: Case) -> Iterator[Changes]:
    for heads_kv in _below(case.heads_kv):
        yield {"heads_kv": heads_kv, "heads_q": heads_kv * case.group}
    for group in _below(case.group):
        yield {"heads_q": case.heads_kv * group}


def _fewer_features(kernel: Kernel, case: Case) -> Iterator[Changes]:
    if case.grad:
        yield {"grad": False, "layout_do": "contiguous"}
    present = features_of(case)
    yield from (without(case, name) for name in FEATURES if name in present)


def _shorter(kernel: Kernel, case: Case) -> Iterator[Changes]:
    def capped(lengths: tuple[int, ...], cap: int) -> tuple[int, ...]:
        return tuple(min(length, cap) for length in lengths)

    queries, keys = case.lengths_q, case.lengths_k
    for cap in _below(max(case.max_q, case.max_k)):
        shorter = {"seq_q": capped(queries, cap), "seq_k": capped(keys, cap)}
        yield shorter
        if case.window_left or case.window_right:  # a window matters only while it is the shorter
            windows = ("window_left", "window_right")
            yield shorter | {name: 0 for name in windows if getattr(case, name)}
    for cut in reversed(_below(min(case.max_q, case.max_k))):  # this keeps the diagonal in place
        yield {"seq_q": capped(queries, case.max_q - cut), "seq_k": capped(keys, case.max_k - cut)}
    for name, lengths in (("seq_q", queries), ("seq_k", keys)):
        yield from ({name: capped(lengths, cap)} for cap in _below(max(lengths)))


def _narrower(kernel: Kernel, case: Case) -> Iterator[Changes]:
    def smaller(field: str) -> list[int]:
        allowed = kernel.choices.allowed.get(field, kernel.choices.allowed["head_dim"])
        usual = (8, 16, 24, 32, 64, 128, 256) if isinstance(allowed, range) else sorted(allowed)
        return [dim for dim in usual if dim < getattr(case, field)]

    yield from ({"head_dim": dim} for dim in smaller("head_dim"))
    if case.unequal_dims:
        yield from ({"value_dim": dim} for dim in smaller("value_dim"))


def _smaller_numbers(kernel: Kernel, case: Case) -> Iterator[Changes]:
    least = {"window_left": 0, "window_right": 0, "sink_tokens": 1, "num_splits": 2, "topk": 1}
    for name, bound in least.items():
        if case.uses(name):
            yield from ({name: value} for value in _below(getattr(case, name) or 0, bound))


def _plainer(kernel: Kernel, case: Case) -> Iterator[Changes]:
    yield from ({name: DEFAULTS[name]} for name in _PLAINER if case.uses(name))
    if not case.is_sampled:
        yield {"sample_rows": None}
    if case.window_right is not None:
        yield {"window_right": None, "causal": True}
    for name, plain in (("mask", "random"), ("bias", "normal"), ("varlen", "packed")):
        if getattr(case, name) != "none":
            yield {name: plain}


_STEPS = (
    _fewer_sequences,
    _fewer_heads,
    _fewer_features,
    _shorter,
    _smaller_numbers,
    _narrower,
    _plainer,
)
