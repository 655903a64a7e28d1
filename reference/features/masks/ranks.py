"""Context parallelism: the call has one rank's keys, which keep their places in the whole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Keywords, Limits, Script
from attncheck.reference.features.masks.positions import indices
from attncheck.reference.features.serving import Serving
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem

_RUNS = (1, 1, 1, 2, 16, 64)


class Ranks(Serving):
    field, name, percent, favoured = "cp_world_size", "ranks", 8, (2, 2, 3, 4, 8)
    when_on, toggled, least = range(2, 1025), (2, 1), 2
    reason = "belongs to another rank", "belong to other ranks"

    def keywords(self) -> Keywords:
        return {
            "cp_world_size": [("cp_rank",), ("cp_seqlens_k",)],
            **{x: [("cp_world_size",)] for x in ("cp_rank", "cp_seqlens_k", "cp_interleave")},
        }

    def expressible(self, named: frozenset[str]) -> Limits:
        return super().expressible(named) | (
            {} if "cp_interleave" in named else {"cp_interleave": 1}
        )

    def drawn(self, pick: Picker, case: Case) -> Changes:
        """A run as long as a rank's share gives it one slice."""
        ranks = pick.on(self.field, self.favoured)
        runs = [each for each in _RUNS if each < case.max_k] + [-(-case.max_k // ranks)] * 3
        run = pick.field("cp_interleave", runs)
        holders = range(min(ranks, -(-case.max_k // run)))
        rank = pick.field("cp_rank", holders, holders.__contains__)
        return {self.field: ranks, "cp_interleave": run, "cp_rank": rank}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        case, lengths = problem.case, None
        if "cp_seqlens_k" in named:  # one rank has all the keys
            lengths = torch.tensor(case.lengths_k, dtype=torch.int32).to(problem.q.device)
        numbers = {x: getattr(case, x) for x in (self.field, "cp_rank", "cp_interleave")}
        return numbers | {"cp_seqlens_k": lengths}

    def score_axes(self, case: Case) -> dict[str, str]:
        return {"cp_seqlens_k": "b"}

    def cuts(self, case: Case) -> str:
        return "bqK"

    def visible(self, problem: Problem, block: Block) -> Tensor:
        return is_own(problem.case, indices(problem, block)[1]).view(1, 1, 1, -1)

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        rank = f"j // {case.cp_interleave} % {case.cp_world_size}"
        yield f"scores = scores.masked_fill({rank} != {case.cp_rank}, -torch.inf)"


def is_own(case: Case, keys: Tensor) -> Tensor:
    return keys // case.cp_interleave % case.cp_world_size == case.cp_rank
