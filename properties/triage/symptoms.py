"""How a failure shows. Reports ask too, so this needs no torch."""

import math

from attncheck.properties.autotuning import pins
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import DEFAULT_OP

# What went wrong, where, and under which property or in which autotuned kernel.
Symptom = tuple[str | None, str | None, str | None]


def symptom(failure: Result) -> Symptom:
    broken = failure.broken
    if broken and pins.is_pin(failure.trial):  # one fault is often in many configurations
        broken = f"{broken}:{pins.kernel_of(str(failure.trial))}"
    if failure.kind in ("error", "crash", "overwrite"):
        return (failure.kind, failure.gist, broken)
    if failure.kind in ("imprecise", "hang", "leak", "nondeterministic"):
        return (failure.kind, None, broken)
    if failure.misaligned:
        return ("misaligned", None, broken)
    place = "gradients" if failure.tensor in ("dq", "dk", "dv") else failure.tensor
    if failure.case.schema.op != DEFAULT_OP:  # there, one fault shows first in any of the results
        place = None
    first = failure.measurements.get(str(failure.tensor))
    # What a trial finds in memory is NaN in one case, and merely wrong in the next.
    is_wrong = failure.trial or (first and math.isfinite(first.got))
    kind = "wrong" if is_wrong and failure.kind == "nan" else failure.kind
    is_empty = failure.in_empty_row and not failure.trial
    return ("empty row" if is_empty else kind, place, broken)
