"""A kernel that quantises its operands by blocks must keep each block's scale to that block."""

import dataclasses
from typing import Any

import torch

from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.verdict.judge import copied
from attncheck.properties.verdict.result import Result
from attncheck.reference.quantisation.record import records

_LOUD, _LARGEST = 32.0, 2.0**13


def _loud_blocks(checked: CheckedCase) -> Result | None:
    """A shared scale shows only if one block is far larger than the rest, as in no recipe."""
    problem, case = checked.problem, checked.case
    require(not case.shared_kv and case.fp8 == case.quantised == "none")
    loud: dict[str, Any] = {}
    for name, record in records(str(checked.kernel.arithmetic.quantises)).items():
        values = problem[name].float()
        if record.tokens and (first := (values.shape[2] - 1) // record.tokens * record.tokens):
            # Rows come in pairs that cancel, so that the mean stays small.
            rows = torch.arange(values.shape[2], device=values.device)
            pairs = values[:, :, rows // 2 * 2] * (1 - 2 * (rows % 2))[:, None]
            values = torch.where(rows[:, None] < first, values, pairs * _LOUD)
            loud[name] = values.clamp(-_LARGEST, _LARGEST).to(problem[name].dtype)
    require(loud)
    other = dataclasses.replace(problem, dout=None, **loud)
    when = f"with the last block of {' and '.join(loud)} made {_LOUD:g} times as large"
    return checked.right_for(other, copied(checked.call(other).run()), when)


TRIALS = {"other-sequences:blocks": Trial(_loud_blocks, 8)}
