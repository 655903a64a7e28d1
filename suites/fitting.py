"""Fitting a fixed case to what a kernel claims, so that one list of cases serves every kernel.

Baselines rest on this giving the same case in every release. A test holds digests of its results.
"""

import bisect
from collections.abc import Iterator
from typing import Any

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.reference.case import OFF, TRAITS, Case
from attncheck.reference.choices import Allowed
from attncheck.reference.errors import InputError
from attncheck.reference.features import BY_FIELD
from attncheck.reference.features.serving import Serving, with_keys_enough
from attncheck.reference.fields import LAYOUT_FIELDS


def fitted(kernel: Kernel, case: Case) -> Case:
    """Return the case without the features that the kernel lacks, and with values that it takes.

    If that is not enough, the kernel will decline the case.
    """
    for _ in range(3):  # a change can undo an earlier one
        for field in kernel.choices.allowed:
            if kernel.choices.refusal(case, field):
                for changes in _remedies(kernel, case, field):
                    try:
                        case = case.replace(**changes)
                    except InputError:
                        continue
                    break
        if not kernel.choices.without().refusal(case):
            break
    case = kernel.adopt(case if case.alignment_matters else case.replace(align=None))
    if kernel.choices.predicates and kernel.choices.refusal(case):
        plainer = (kernel.changed(case, x) for x in CHECKS[kernel.op].removals(case).values())
        return next(filter(None, plainer), case)
    return case


def _remedies(kernel: Kernel, case: Case, field: str) -> Iterator[dict[str, Any]]:
    allowed = kernel.choices.allowed[field]
    if field in OFF and kernel.choices.allows(field, OFF[field]):
        yield BY_FIELD[field].without(case)
    elif field == "unequal_lengths" and case.unequal_lengths:
        yield {"seq_k": case.seq_q}
    elif field == "padded_slots":
        yield from with_keys_enough(case)
    elif field == "ragged_q" and case.ragged_q:
        yield {"seq_q": case.max_q}
    elif field not in TRAITS and allowed:
        value = getattr(case, field)
        if isinstance(value, tuple):
            yield {field: tuple(_nearest(allowed, each, case.seed) for each in value)}
        else:
            changes = {field: _nearest(allowed, value, case.seed)}
            yield changes
            if field == "value_dim" and case.shared_kv:  # the next larger one may not fit within K
                yield from ({field: x} for x in sorted(allowed, reverse=True) if x <= case.head_dim)
            # Packed, paged and shared operands have no such layouts, and an FP8 q needs bf16.
            yield changes | dict.fromkeys(LAYOUT_FIELDS, "contiguous")
            yield changes | {"dtype": "bf16", "value_dim": case.head_dim}
            yield changes | BY_FIELD["fp8"].without(case)
            if isinstance(feature := BY_FIELD.get(field), Serving):
                plain = dict.fromkeys(LAYOUT_FIELDS, "contiguous") | {"dropout_p": 0}
                yield from (changes | plain | room for room in feature.rooms(case))


def _nearest(allowed: Allowed, value: Any, seed: int) -> Any:
    if type(value) is not int or not (isinstance(allowed, range) or None not in allowed):
        return allowed[seed % len(allowed)]
    ordered = allowed if isinstance(allowed, range) else sorted(allowed)
    return ordered[min(bisect.bisect_left(ordered, value), len(ordered) - 1)]
