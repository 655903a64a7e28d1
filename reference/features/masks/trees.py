"""Draft trees: of the last Sq keys, a query sees only itself and its ancestors."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from attncheck.reference import fields
from attncheck.reference.attention.blocks import Block
from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Script, Slip
from attncheck.reference.features.masks.positions import indices
from attncheck.reference.features.serving import Serving, with_keys_enough
from attncheck.reference.noise import Noise
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem, diagonals

_MOST_DRAFTS = 1100  # in a case that is drawn by chance


class Tree(Serving):
    field = tensor = "tree_mask"
    name, percent, crowded_percent, plainest = "tree", 8, 15, "random"
    favoured = when_on = fields.TREES[1:]
    toggled = ("none", "random")
    reason = "is a draft that is not its ancestor", "are drafts that are not its ancestors"

    def suits(self, pick: Picker, case: Case) -> bool:
        return min(case.max_q, case.max_k) <= _MOST_DRAFTS

    def rooms(self, case: Case) -> Iterator[Changes]:
        return with_keys_enough(case)

    def build(self, case: Case, noise: Noise) -> Tensor:
        """Return a forest in which parents come first. A root counts as its own parent."""
        drafts = noise.positions(case.max_q)
        draws = noise.integers("tree", (case.batch, case.max_q))
        parents = {
            "random": draws % (drafts + 1),
            "binary": ((drafts - 1) // 2).expand_as(draws),
            "deep": drafts - 1 - draws % 3,
        }[case.tree_mask].clamp_min(0)
        seen = (drafts[:, None] == drafts).expand(case.batch, -1, -1)
        for _ in range(case.max_q.bit_length()):  # each step reaches twice as far up
            seen = seen | seen.take_along_dim(parents[..., None], 1)
            parents = parents.gather(1, parents)
        return seen[:, None]

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {self.field: None if problem.tree_mask is None else problem.tree_mask[:, 0]}

    def score_axes(self, case: Case) -> dict[str, str]:
        return {self.field: "bq"}

    def cuts(self, case: Case) -> str:
        return "b"

    def elements(self, case: Case) -> int:
        return case.batch * case.max_q**2

    def visible(self, problem: Problem, block: Block) -> Tensor:
        case, (_, keys) = problem.case, indices(problem, block)
        prefixes = diagonals(case.replace(align=None), keys.device)[:, None, :1, None]
        drafts, rows = keys - prefixes, problem[self.field][:, :, block.rows]
        return (drafts < 0) | rows.take_along_dim(drafts.clamp(0, case.max_q - 1), 3)

    def slips(self, case: Case) -> Iterator[Slip]:
        yield Slip("a transposed tree_mask", "Its rows are the queries.", _transposed)
        if case.batch > 1:
            yield Slip("the first sequence's tree in every sequence", "", _of_the_first)

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        yield 'tree = given["tree_mask"][b, : lengths_q[b], : lengths_q[b]]'
        yield "tree = torch.nn.functional.pad(tree, (lengths_k[b] - lengths_q[b], 0), value=True)"
        yield "scores = scores.masked_fill(~tree, -torch.inf)"


def _transposed(problem: Problem) -> Problem:
    return dataclasses.replace(problem, tree_mask=problem["tree_mask"].mT)


def _of_the_first(problem: Problem) -> Problem:
    trees = problem["tree_mask"]
    return dataclasses.replace(problem, tree_mask=trees[:1].expand_as(trees))
