"""Telling less accurate from wrong: which looser arithmetic would explain a kernel's errors?"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case

# Shortcuts that sound kernels take, roughly from the mildest to the most costly.
_SHORTCUTS: dict[tuple[str, Any], str] = {
    ("weights", "input"): "weights rounded to the input format",
    ("merged_splits", True): "splits that are merged by their LSE",
    ("normalised_weights", True): "weights that are normalised before they are rounded",
    ("drifting_sums", True): "fp32 sums that are truncated, or taken one term at a time",
    ("differentiated_maximum", True): "autograd through a running maximum",
    ("level_weights", True): "nearly equal weights that round by their scores",
    ("late_sink", True): "a sink that joins the denominator at the end",
    ("matmul", "tf32x3"): "split TF32 products",
    ("matmul", "tf32"): "TF32 products",
    ("fast_exp", True): "an approximate exp",
    ("fast_tanh", True): "an approximate tanh",
    ("rounded_sum", True): "a row sum of rounded weights",
    ("partials", "input"): "16-bit partial results",
    ("flush_subnormals", True): "flushed subnormals",
    ("fp8_weight_scale", 1): "unscaled FP8 weights",
    ("rotation", "input"): "a rotation in 16 bits",
    ("dequantised", True): "operands dequantised to 16 bits",
    ("rounded_bias", True): "a bias rounded to the input dtype, as after a factor of log2(e)",
    ("prescaled", True): "a pre-scaled Q or K",
    ("rounding", "truncate"): "truncation",
    ("gradient_accumulator", "input"): "16-bit accumulation of gradients",
    ("scores", "input"): "16-bit scores",
    ("accumulator", "input"): "16-bit accumulation",
}


Step = tuple[str, Any]  # a field of the arithmetic, and a looser value
#: These round a running sum. What they allow grows with its length, until it hides lost keys.
ACCUMULATING = ("accumulator", "gradient_accumulator", "partials")
_AS_TIGHT = 0.9  # times the share of the limit that the tightest arithmetic uses


class Evidence(Protocol):
    """What is known of a kernel beyond the results that failed."""

    is_decisive: bool  # it can tell shortcuts apart, so that only the tightest need be offered

    def shows(self, shortcut: str, *, alone: bool = False) -> bool:
        """Return False if the kernel has been seen not to take the shortcut, or not only it."""

    def holds(self, arithmetic: Arithmetic) -> bool:
        """Return False if some further result lies outside that arithmetic."""


def possible_steps(declared: Arithmetic, case: Case, in_use: Mapping[str, bool]) -> list[Step]:
    """Return the shortcuts that would matter in the case.

    `in_use` says, of each shortcut that belongs to one feature, whether that feature is on.
    """
    steps = [(key, value) for key, value in _SHORTCUTS if getattr(declared, key) != value]
    return [(key, value) for key, value in steps if in_use.get(key, _matters(declared, case, key))]


def fitting(
    declared: Arithmetic,
    steps: Sequence[Step],
    fits: Callable[[Arithmetic], bool],
    load: Callable[[Arithmetic], float],
    evidence: Evidence,
    likely: Sequence[Arithmetic] = (),
) -> tuple[Arithmetic, ...]:
    """Return the tightest arithmetics that the results fit and the evidence bears out.

    `load` is the share of a limit that they use under one. The kernel has already shown the
    shortcuts of those that are `likely`, so any of them that fit and hold are enough.
    """

    def taking(some: Sequence[Step]) -> Arithmetic:
        return dataclasses.replace(declared, **dict(some))

    def is_borne_out(looser: Arithmetic) -> bool:
        taken = _steps(declared, looser)
        is_shown = all(evidence.shows(each, alone=len(taken) == 1) for each in taken)
        return is_shown and evidence.holds(looser)

    if found := tuple(each for each in likely if fits(each) and evidence.holds(each)):
        return found
    if not steps or not fits(taking(steps)):
        return ()
    for each in sorted(filter(fits, (taking([step]) for step in steps)), key=load, reverse=True):
        is_needless = evidence.is_decisive and found and load(each) < _AS_TIGHT * load(found[0])
        if not is_needless and is_borne_out(each):
            found += (each,)
    if found:
        return found
    steps = [step for step in steps if evidence.shows(step[0])]
    if not steps or not (fits(taking(steps)) and evidence.holds(taking(steps))):
        return ()
    for step in steps[::-1]:  # several are needed: leave out each one that is not
        rest = [each for each in steps if each != step]
        if fits(taking(rest)) and evidence.holds(taking(rest)):
            steps = rest
    return (taking(steps),)


def _matters(declared: Arithmetic, case: Case, key: str) -> bool:
    if case.has_fp8_out and key in (*ACCUMULATING, "flush_subnormals", "rounding"):
        return False  # the output's own rounding and underflow would pass for evidence of these
    if key == "matmul":
        return case.dtype == "fp32" and declared.matmul != "tf32"
    if key in ("merged_splits", "differentiated_maximum", "level_weights"):
        return True
    if key == "late_sink":
        return case.sink_logits
    if key == "drifting_sums":
        return case.dtype == "fp32" and declared.matmul == "ieee"
    if key == "dequantised":
        return (case.fp8 != "none" or bool(case.records)) and case.dtype != "fp32"
    if key == "fp8_weight_scale":
        return case.format_of("q") != case.dtype or "q" in case.records
    return case.dtype != "fp32"


def _steps(declared: Arithmetic, looser: Arithmetic) -> dict[str, Any]:
    return {key: value for key, value in vars(looser).items() if value != getattr(declared, key)}


def common(
    declared: Arithmetic, first: Sequence[Arithmetic], second: Sequence[Arithmetic]
) -> tuple[Arithmetic, ...]:
    """Return the arithmetics that fit two sets of cases, given those that fit each."""
    steps = partial(_steps, declared)
    unions = [dataclasses.replace(one, **steps(other)) for one in first for other in second]
    # Narrow scores allow for a pre-scaled operand too.
    narrow = (x for x in unions if x.scores != declared.scores)
    unions += [dataclasses.replace(each, prescaled=declared.prescaled) for each in [*narrow]]
    fewest = min(len(steps(each)) for each in unions)
    return tuple(dict.fromkeys(each for each in unions if len(steps(each)) == fewest))


def described(declared: Arithmetic, looser: Arithmetic) -> str:
    """Name the shortcuts that the looser arithmetic takes."""
    taken = _steps(declared, looser).items()
    return " with ".join(text for step, text in _SHORTCUTS.items() if step in taken)


def advice(declared: Arithmetic, fits: Sequence[Arithmetic]) -> str:
    """Say what the errors match, and how to declare it."""
    lines = [f"The errors match {', or '.join(described(declared, each) for each in fits)}."]
    lines.append("A very small fault can look the same.")
    which = "that is how" if len(fits) == 1 else "one of these is how"
    lines.append(f"If {which} the kernel is meant to compute, declare it:")
    lines += [f"  @attncheck.kernel(arithmetic=attncheck.{each!r})" for each in fits]
    return "\n".join(lines)
