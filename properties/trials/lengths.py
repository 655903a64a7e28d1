"""Longer sequences than a case has, as far as the kernel and the suite allow and it stays cheap."""

from typing import Any

from attncheck.properties.checked_case import CheckedCase
from attncheck.reference.case import Case

_CHEAP = 2**22  # scores and elements


def lengthened(case: Case, queries: int, keys: int) -> dict[str, Any]:
    """Return the changes that add so many queries and keys to the longest sequences."""
    return {
        "seq_q": tuple(n + queries * (n == case.max_q) for n in case.lengths_q),
        "seq_k": tuple(n + keys * (n == case.max_k) for n in case.lengths_k),
    }


def affordable(checked: CheckedCase, *options: dict[str, Any]) -> Case:
    """Return the case with the first of these changes that is allowed and costs little more."""
    most = 2 * _cost(checked.case) + _CHEAP
    cases = ((each, checked.kernel.changed(checked.case, each)) for each in options)
    return checked.varied(*(each for each, case in cases if case and _cost(case) <= most))


def _cost(case: Case) -> int:
    tokens = case.batch * (case.heads_q * case.max_q + case.heads_kv * case.max_k)
    return case.scores + tokens * (case.head_dim + case.value_dim)
