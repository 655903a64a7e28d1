"""The error budget: the sigma that a kernel's declared roundings give each element."""

import dataclasses
from typing import Any

from attncheck.reference.arithmetic import Arithmetic

#: It rises whenever the sigmas of a case change under the same declaration, ours included.
BUDGET_VERSION = 2
# The declarations under which today's terms give an earlier version's sigmas.
_EARLIER: dict[int, dict[str, Any]] = {
    1: {
        "merged_splits": False,
        "normalised_weights": True,
        "rounded_bias": False,
        "drifting_sums": True,
        "differentiated_maximum": False,
        "level_weights": False,
        "late_sink": False,
    },
}


def earlier_budgets(arithmetic: Arithmetic) -> dict[int, Arithmetic]:
    """Return, for each earlier version, the arithmetic that gives that version's sigmas."""
    return {n: dataclasses.replace(arithmetic, **changes) for n, changes in _EARLIER.items()}
