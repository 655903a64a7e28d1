"""Which features a failure needs, and which it does not."""

import time
from collections.abc import Callable
from typing import Any

from attncheck.kernels.contract import Kernel
from attncheck.properties.triage.causes import symptom
from attncheck.properties.triage.shrink import changed
from attncheck.properties.verdict.result import FATAL, Result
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
    case, needed, spare = example.case, [], []
    present, barest = features_of(case), case
    options = [name for name in FEATURES if name in present]
    options += [f"values={case.values}"] * (case.values != "normal")
    if case.unequal_lengths and not case.ragged_q and isinstance(case.seq_k, int):
        options.append("unequal_lengths")

    def is_a_pass(result: Result) -> bool:
        # Without a feature, the trial that found the failure may not be made at all.
        return result.status == "pass" and (not example.trial or example.trial in result.trials)

    for name in options:
        plainer = changed(kernel, case, _without(case, name))
        if not plainer or plainer.scores > max(4 * case.scores, 2**16):
            continue
        if time.monotonic() >= deadline:
            break
        if is_a_pass(result := check(plainer)):
            if example.kind not in FATAL and not check(case).failed:
                return []  # it comes and goes, so that pass shows nothing
            needed.append(name)
        elif symptom(result) == symptom(example):
            spare.append(name)
            barest = changed(kernel, barest, _without(barest, name)) or barest
    lines = []
    if needed:
        lines.append(f"It needs {_joined(needed, 'and')}: it passes without {_any(needed)}.")
    if len(spare) > 1 and is_a_pass(check(barest)):
        lines.append(f"It fails without any one of {_joined(spare, 'and')}, but not without all.")
        spare = []
    spare = [x for x in FEATURES if found_as and x in features_of(found_as) - present] + spare
    if spare:
        lines.append(f"It does not need {_joined(spare, 'or')}.")
    return [" ".join(lines)] if lines else []


def _without(case: Case, name: str) -> dict[str, Any]:
    if name == "unequal_lengths":
        return dict.fromkeys(("seq_q", "seq_k"), max(case.max_q, case.max_k))
    return {"values": "normal"} if name.startswith("values=") else without(case, name)


def _joined(names: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _any(names: list[str]) -> str:
    return "that" if len(names) == 1 else "either" if len(names) == 2 else "any one of them"
