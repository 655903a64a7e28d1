"""Which features a failure needs, and which it does not."""

import time
from collections.abc import Callable

from attncheck.kernels.contract import Kernel
from attncheck.properties.result import Result
from attncheck.properties.shrink import changed
from attncheck.reference.case import Case
from attncheck.reference.features import FEATURES, features_of, without


def sentences(
    kernel: Kernel,
    example: Result,
    check: Callable[[Case], Result],
    deadline: float,
    found_as: Case | None = None,
) -> list[str]:
    """Each feature of the example is switched off alone. `found_as` is what it was shrunk from."""
    case, needed = example.case, []
    present = features_of(case)
    spare = [x for x in FEATURES if found_as and x in features_of(found_as) - present]
    options = {name: without(case, name) for name in FEATURES if name in present}
    if case.values != "normal":
        options[f"values={case.values}"] = {"values": "normal"}
    if case.unequal_lengths and not case.ragged_q and isinstance(case.seq_k, int):
        options["unequal_lengths"] = dict.fromkeys(("seq_q", "seq_k"), max(case.max_q, case.max_k))
    for name, changes in options.items():
        plainer = changed(kernel, case, changes)
        if (
            plainer
            and plainer.scores <= max(4 * case.scores, 2**16)
            and time.monotonic() < deadline
        ):
            result = check(plainer)
            # Without a feature, the trial that found the failure may not be made at all.
            if result.status == "pass" and (not example.trial or example.trial in result.trials):
                needed.append(name)
            elif result.kind == example.kind:
                spare.append(name)
    lines = []
    if needed:
        lines.append(f"It needs {_joined(needed, 'and')}: it passes without {_any(needed)}.")
    if spare:
        lines.append(f"It does not need {_joined(spare, 'or')}.")
    return [" ".join(lines)] if lines else []


def _joined(names: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _any(names: list[str]) -> str:
    return "that" if len(names) == 1 else "either" if len(names) == 2 else "any one of them"
