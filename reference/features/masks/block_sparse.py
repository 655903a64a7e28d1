"""Block-sparse attention: one bool for each block of queries and keys."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Keywords, Script, Slip
from attncheck.reference.features.masks.positions import indices
from attncheck.reference.features.serving import Serving
from attncheck.reference.noise import Noise
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem

_ROWS = (64, 128, 16, 32, 64, 128, 1, 8, 48, 256)
_KEYS = (64, 128, 16, 32, 64, 128, 4, 48, 256)
_DENSITIES = {"random": 0.6, "sparse": 0.15}


class BlockSparse(Serving):
    field = tensor = "block_mask"
    name, percent, crowded_percent, plainest = "block-mask", 8, 15, "random"
    favoured = when_on = ("random", "random", "sparse")
    toggled = ("none", "random")
    reason = "lies in a block that block_mask hides", "lie in blocks that block_mask hides"

    def keywords(self) -> Keywords:
        return {"block_mask": [("block_shape",)], "block_shape": [("block_mask",)]}

    def drawn(self, pick: Picker, case: Case) -> Changes:
        keys = [each for each in _KEYS if each < case.max_k] or (1, 2, 16)
        shape = {"block_rows": pick.field("block_rows", _ROWS)}
        return super().drawn(pick, case) | shape | {"block_keys": pick.field("block_keys", keys)}

    def build(self, case: Case, noise: Noise) -> Tensor:
        return noise.chance("block mask", shape_of(case), _DENSITIES[case.block_mask])

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        case, mask = problem.case, problem.block_mask
        shape = None if mask is None else (case.block_rows, case.block_keys)
        return {"block_mask": mask, "block_shape": shape}

    def score_axes(self, case: Case) -> dict[str, str]:
        return {self.field: "bhqk"}

    def cuts(self, case: Case) -> str:
        return "b"

    def elements(self, case: Case) -> int:
        return 3 * math.prod(shape_of(case))

    def visible(self, problem: Problem, block: Block) -> Tensor:
        case, (rows, keys) = problem.case, indices(problem, block)
        return problem[self.field][:, :, rows // case.block_rows, keys // case.block_keys]

    def slips(self, case: Case) -> Iterator[Slip]:
        yield Slip("an inverted block_mask", "True means visible.", _inverted)
        if case.heads_q > 1:
            yield Slip("the first head's block_mask in every head", "", _of_the_first)

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        yield f"rows = torch.arange(lengths_q[b], device=device)[:, None] // {case.block_rows}"
        yield f'shown = given["block_mask"][b][:, rows, j // {case.block_keys}]'
        yield "scores = scores.masked_fill(~shown, -torch.inf)"


def shape_of(case: Case) -> tuple[int, ...]:
    blocks = -(-case.max_q // case.block_rows), -(-case.max_k // case.block_keys)
    return case.batch, case.heads_q, *blocks


def _inverted(problem: Problem) -> Problem:
    return dataclasses.replace(problem, block_mask=~problem["block_mask"])


def _of_the_first(problem: Problem) -> Problem:
    mask = problem["block_mask"]
    return dataclasses.replace(problem, block_mask=mask[:, :1].expand_as(mask))
