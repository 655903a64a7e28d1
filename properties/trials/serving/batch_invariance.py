"""Batch invariance: a sequence's bits do not depend on its company, or on how it is cut up."""

import dataclasses
from functools import partial
from typing import Any

import torch

from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.trials import lengths
from attncheck.properties.trials.parts import ALL, part
from attncheck.properties.verdict.result import Result
from attncheck.reference.features import can_be_cut
from attncheck.reference.noise import Noise
from attncheck.reference.problem import INPUTS, Problem
from attncheck.reference.wording import count

# Kernels choose their splits and tiles by how many programs they have, of which a GPU runs ~132.
_COPIES = (150, 70, 33, 17, 8, 4, 2)


def _pick(checked: CheckedCase, label: str, options: list[int]) -> int:
    require(options)
    return options[Noise(checked.case.seed, checked.device).pick(label, len(options))]


def _sequence(checked: CheckedCase, least_queries: int = 1) -> int:
    case = checked.case
    require(checked.kernel.batch_invariant != "none" and not checked.is_random)
    pairs = enumerate(zip(case.lengths_q, case.lengths_k, strict=True))
    fit = [
        n for n, (q, k) in pairs if q >= least_queries and k and (n == 0 or can_be_cut(case, "b"))
    ]
    return _pick(checked, "invariant", fit)


def _alone(checked: CheckedCase) -> Result | None:
    require(checked.case.batch > 1)
    chosen = _sequence(checked)
    alone = part(checked, slice(chosen, chosen + 1), ALL, ALL, {}, keeps_diagonals=True)
    return _compared(checked, alone, (chosen, 0), 0, "in a call of its own")


def _crowded(checked: CheckedCase) -> Result | None:
    """Repeat the batch, so that the sequence stands late in a far larger one."""
    problem, case, chosen = checked.problem, checked.case, _sequence(checked)
    require(can_be_cut(case, "b"))
    options = (
        {"batch": n * case.batch, "seq_q": n * case.lengths_q, "seq_k": n * case.lengths_k}
        for n in _COPIES
    )
    larger = lengths.affordable(checked, *options)
    times = larger.batch // case.batch
    tensors: dict[str, Any] = {
        name: torch.cat([each] * times)
        for name, spec in INPUTS.items()
        if spec.axes[0] == "batch" and (each := getattr(problem, name)) is not None
        if "b" in getattr(case, f"{name}_dims", "b")
    }
    tensors["descales"] = {
        name: each.repeat(times, 1, 1) for name, each in problem.descales.items()
    }
    crowd = dataclasses.replace(problem, case=larger, **tensors)
    when = f"in a batch of {larger.batch} in place of {case.batch}"
    return _compared(checked, crowd, (chosen, 0), larger.batch - case.batch + chosen, when)


def _beside_a_longer_one(checked: CheckedCase) -> Result | None:
    """Add a sequence with far more keys, by which a kernel may choose its splits."""
    problem, case, chosen = checked.problem, checked.case, _sequence(checked)
    require(can_be_cut(case, "b") and can_be_cut(case, "k") and case.fp8_scale != "page")
    require(case.mask == case.bias == "none")
    queries = (*case.lengths_q, case.max_q)
    options = (
        {"batch": case.batch + 1, "seq_q": queries, "seq_k": (*case.lengths_k, n * case.max_k + 1)}
        for n in _COPIES
    )
    larger = lengths.affordable(checked, *options)
    sequences = torch.arange(larger.batch, device=checked.device) % case.batch
    keys = torch.arange(larger.max_k, device=checked.device) % case.max_k
    tensors: dict[str, Any] = {"descales": {x: y[sequences] for x, y in problem.descales.items()}}
    for name, spec in INPUTS.items():
        if spec.side and (tensor := getattr(problem, name)) is not None:
            tensor = tensor.float()[sequences]
            tensors[name] = (tensor[:, :, keys] if spec.side == "k" else tensor).to(
                problem[name].dtype
            )
    other = dataclasses.replace(problem, case=larger, **tensors)
    when = f"beside a sequence of {larger.max_k:,} keys"
    return _compared(checked, other, (chosen, 0), chosen, when)


def _last_queries(is_decode: bool, checked: CheckedCase) -> Result | None:
    """Make the last step of a decode, or the last chunk of a chunked prefill."""
    case, chosen = checked.case, _sequence(checked, least_queries=2)
    require(checked.kernel.batch_invariant == "tokens" and case.align != "top_left")
    require(checked.kernel.choices.allows("align", "bottom_right"))
    queries = case.lengths_q[chosen]
    first = queries - 1 if is_decode else _pick(checked, "chunk", [*range(1, queries)])
    sequences = slice(chosen, chosen + 1) if case.batch > 1 else ALL
    step = part(checked, sequences, slice(first, None), ALL, {"align": "bottom_right"})
    when = f"with only its last {count(queries - first, 'query', 'queries')} in the call"
    return _compared(checked, step, (chosen, first), 0, when)


def _first_queries(checked: CheckedCase) -> Result | None:
    """Make the first chunk of a causal prefill, whose later keys do not exist yet."""
    case, chosen = checked.case, _sequence(checked, least_queries=2)
    require(checked.kernel.batch_invariant == "tokens" and case.causal)
    require(case.bidirectional_ranges == "none" and checked.kernel.arithmetic.smoothed == "none")
    queries, keys = case.lengths_q[chosen], case.lengths_k[chosen]
    kept = _pick(checked, "chunk", [*range(1, queries)])
    reach = kept if case.align == "top_left" else keys - queries + kept
    require(0 < reach <= keys)
    sequences = slice(chosen, chosen + 1) if case.batch > 1 else ALL
    step = part(checked, sequences, slice(kept), slice(reach), {}, keeps_diagonals=True)
    when = f"with only its first {count(kept, 'query', 'queries')}, and their keys, in the call"
    return _compared(checked, step, (chosen, 0), 0, when)


def _compared(
    checked: CheckedCase, other: Problem, start: tuple[int, int], place: int, when: str
) -> Result | None:
    """Compare sequence `place` of the other problem with ours from a sequence and query on."""
    (sequence, first), rows = start, other.case.lengths_q[place]
    call = checked.call(other)
    call.counterpart = sequence, first, place
    got = call.run(backward=False)
    checked.expectation.confirm()
    for name in (x for x in ("out", "lse") if x in got and x in checked.got):
        own = (sequence, ALL, slice(first, first + rows))
        ours, theirs = checked.got[name][own], got[name][place, :, :rows]
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())  # a zero's sign is free
        differs &= checked.expectation.tensors[name].sigma[own].isfinite()
        if differs.any():
            largest = float((ours.double() - theirs.double())[differs].abs().max())
            extent = f"{count(int(differs.sum()), 'element')} differed, by up to {largest:.2g}"
            message = f"Sequence {sequence} gave other bits in {name} {when}.\n{extent}."
            return checked.failure("nondeterministic", message)
    return None


TRIALS = {
    "batch-invariance:alone": Trial(_alone, 4),
    "batch-invariance:crowded": Trial(_crowded, 4),
    "batch-invariance:longer": Trial(_beside_a_longer_one, 4),
    "batch-invariance:decode": Trial(partial(_last_queries, True), 3),
    "batch-invariance:last-chunk": Trial(partial(_last_queries, False), 2),
    "batch-invariance:first-chunk": Trial(_first_queries, 2),
}
