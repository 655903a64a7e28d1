"""Append: the kernel first writes each sequence's last Sq keys and values into the cache."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.base_case import Changes
from attncheck.reference.budget.quantising import rounding_sigma
from attncheck.reference.budget.roundings import FP32, Roundings
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError
from attncheck.reference.features.feature import Keywords, Limits, Tensors, aligned
from attncheck.reference.features.masks.ranks import is_own
from attncheck.reference.features.serving import Serving, with_keys_enough
from attncheck.reference.features.storage.rotary import turning_variance
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem, diagonals, in_use


class Append(Serving):
    field, percent, never_off, toggled, screened = "append", 12, (True,), (True, False), False

    def keywords(self) -> Keywords:
        return {"k_new": [("v_new",)], "v_new": [("k_new",)]}

    def claimed(self, named: frozenset[str]) -> Limits:
        return super().claimed(named) | ({"padded_slots": False} if "k_new" in named else {})

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return dict.fromkeys(self.keywords())  # `Translation` stores them as it does the queries

    def draw(self, pick: Picker, case: Case) -> Case:
        if pick.wants("padded_slots", 30) and pick.choices.allows("seq_k", 0):
            idle = pick.below(case.batch)  # as a sequence that pads a CUDA graph's batch
            keys = [n * (b != idle) for b, n in enumerate(case.lengths_k)]
            for lengths in (keys, case.seq_k):
                with suppress(InputError):
                    found = case.replace(append=True, seq_k=lengths)
                    if not pick.choices.refusal(found, "unequal_lengths"):
                        return aligned(pick, found)
        return super().draw(pick, case)

    def rooms(self, case: Case) -> Iterator[Changes]:
        return with_keys_enough(case)

    def cuts(self, case: Case) -> str:
        """A token may be attended to as given, and a cache of codes later holds it rounded."""
        return "bqK" if case.fp8 == case.quantised == "none" else "b"

    def operand_errors(self, problem: Problem, roundings: Roundings) -> Tensors:
        return {name: _in_the_cache(problem, roundings, name) for name in "kv"}

    def finish(
        self, problem: Problem, roundings: Roundings, values: Tensors, variances: Tensors
    ) -> None:
        case, is_new = problem.case, new_slots(problem)
        for name in "kv"[: 2 - case.shared_kv]:
            values[f"{name}_cache"] = problem.real(name)
            variance = _in_the_cache(problem, roundings, name)
            variances[f"{name}_cache"] = variance.masked_fill(~is_new, torch.inf)


def new_slots(problem: Problem) -> Tensor:
    """Mark the keys that the call writes, as bools (batch, 1, longest length, 1)."""
    case, device = problem.case, problem.q.device
    keys = torch.arange(case.max_k, device=device)[:, None]
    first = diagonals(case.replace(align=None), device)[:, None, :1, None]
    return (keys >= first) & in_use(case.lengths_k, device) & is_own(case, keys)


def _in_the_cache(problem: Problem, roundings: Roundings, name: str) -> Tensor:
    """Return the variance of each element of K or V as it is stored. It is 0 for old keys."""
    case, real = problem.case, problem.real(name)
    if name == "v" and case.shared_kv:
        return _in_the_cache(problem, roundings, "k")[..., : case.value_dim]
    variance = torch.zeros_like(real)
    if name == "k" and case.rotary != "none":
        keys, is_written = problem.new_keys()
        sequence, token = is_written.nonzero().unbind(1)
        turning = turning_variance(problem, roundings, "k")
        variance[sequence, :, keys[sequence, token]] = turning[sequence, :, token]
    if name in problem.descales or name in case.records:
        # A new token lies near a code, and rounding moves it no further than that.
        near = 2 * ((real - problem.stored(name)).abs() + variance.sqrt() + FP32 * real.abs())
        variance = near.square()
    if (record := case.records.get(name)) and record.tokens == 1:  # it may choose other scales
        fixed = problem.descaled(name, torch.ones_like(real)) if record.descale else None
        variance += rounding_sigma(record, real, fixed).square()
    return variance * new_slots(problem)
