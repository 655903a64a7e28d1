"""Which features a failure needs, and which it does not."""

import time
from collections.abc import Callable

from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.triage.causes import symptom
from attncheck.properties.verdict.result import FATAL, Result
from attncheck.reference.base_case import BaseCase, features_of


def sentences(
    kernel: Kernel,
    example: Result,
    check: Callable[[BaseCase], Result],
    deadline: float,
    found_as: BaseCase | None = None,
) -> list[str]:
    """Say what it needs, by taking each thing away. `found_as` is what it was shrunk from."""
    case, needed, spare = example.case, [], []
    removals, barest = CHECKS[kernel.op].removals, case

    def is_a_pass(result: Result) -> bool:
        # Without a feature, the trial that found the failure may not be made at all.
        return result.status == "pass" and (not example.trial or example.trial in result.trials)

    for name, changes in removals(case).items():
        plainer = kernel.changed(case, changes)
        if plainer and name in features_of(plainer):
            continue  # the kernel always has it, and has only been given its first form
        if not plainer or plainer.size > max(4 * case.size, 2**16):
            continue
        if time.monotonic() >= deadline:
            break
        if is_a_pass(result := check(plainer)):
            if example.kind not in FATAL and not check(case).failed:
                return []  # it comes and goes, so that pass shows nothing
            needed.append(name)
        elif symptom(result) == symptom(example):
            spare.append(name)
            barest = kernel.changed(barest, removals(barest).get(name, {})) or barest
    lines = []
    if needed:
        which = {1: "that", 2: "either"}.get(len(needed), "any one of them")
        lines.append(f"It needs {_joined(needed, 'and')}: it passes without {which}.")
    if len(spare) > 1 and is_a_pass(check(barest)):
        lines.append(f"It fails without any one of {_joined(spare, 'and')}, but not without all.")
        spare = []
    if found_as:
        shrunk_away = features_of(found_as) - features_of(case)
        spare = [x for x in removals(found_as) if x in shrunk_away] + spare
    if spare:
        lines.append(f"It does not need {_joined(spare, 'or')}.")
    return [" ".join(lines)] if lines else []


def _joined(names: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
