"""Masks that are given as a tensor: a bool for each score, or the indices of each query's keys."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Feature, Limits, Script
from attncheck.reference.fields import MASKS
from attncheck.reference.noise import Noise
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem

BROADCASTS = ("bhqk", "bhqk", "qk", "bqk", "hqk", "bk", "k", "hk", "bhk", "bhq")


class Mask(Feature):
    field = tensor = "mask"
    percent, when_on, toggled, plainest = 22, MASKS[1:], ("none", "random"), "random"
    fused, miniature = True, "block"

    def is_on(self, case: Case) -> bool:
        return case.uses("mask_dims")

    def expressible(self, named: frozenset[str]) -> Limits:
        by_indices = ["topk"] if "topk_indices" in named else []
        return {"mask": MASKS if "mask" in named else ["none", *by_indices]}

    def draw(self, pick: Picker, case: Case) -> Case:
        kind = pick.on("mask", MASKS)
        if kind == "topk":
            return case.replace(mask=kind, topk=pick.field("topk", (1, 2, 16, 17, 32, 64, 100)))
        return case.replace(mask=kind, mask_dims=pick.field("mask_dims", BROADCASTS))

    def build(self, case: Case, noise: Noise) -> Tensor:
        batch, heads, rows, keys = shape = case.shape_of(case.mask_dims)
        i, j = noise.positions(rows), noise.positions(keys)
        if case.mask == "random":
            return noise.chance("mask", shape, (0.5, 0.9, 0.1)[noise.pick("density", 3)])
        if case.mask == "block":
            size = (16, 32, 64, 128)[noise.pick("block", 4)]
            while size > 1 and 2 * size > max(rows, keys):
                size //= 2
            blocks = noise.chance("mask", (batch, heads, -(-rows // size), -(-keys // size)), 0.6)
            return blocks[:, :, i // size][:, :, :, j // size]
        length = max(rows, keys)
        documents = noise.chance("mask", (batch, heads, length), min(0.5, 3 / length)).cumsum(2)
        return (
            documents[:, :, i * length // rows, None] == documents[:, :, None, j * length // keys]
        )

    def score_axes(self, case: Case) -> dict[str, str]:
        return {"mask": case.mask_dims}

    def elements(self, case: Case) -> int:
        return math.prod(case.shape_of(case.mask_dims)) * 3

    def visible(self, problem: Problem, block: Block) -> Tensor:
        return block.of(problem["mask"])

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        yield f'scores = scores.masked_fill(~given["mask"]{pieces.part}, -torch.inf)'


class TopK(Feature):
    """It is the recipe `mask=topk`. A kernel that does not name the indices gets them as a mask."""

    field, tensor, least, fused = "topk", "topk_indices", 1, True

    def is_on(self, case: Case) -> bool:
        return case.uses("topk")

    def expressible(self, named: frozenset[str]) -> Limits:
        return {}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        if problem.topk_indices is None or "topk_indices" in named:
            return super().arguments(problem, named)
        return {"mask": self.visible(problem, Block(slice(None)))}

    def build(self, case: Case, noise: Noise) -> Tensor:
        """Take a key from each of `topk` stretches, so that none repeats, starting from any."""
        shape = (case.batch, case.heads_kv, case.max_q, case.topk)
        lengths = torch.tensor(case.lengths_k, device=noise.device).view(-1, 1, 1, 1)
        turn = noise.integers("topk order", (*shape[:3], 1))
        stretch = (noise.positions(case.topk) + turn) % case.topk
        start = stretch * lengths // case.topk
        width = (stretch + 1) * lengths // case.topk - start
        chosen = start + noise.integers("topk", shape) % width.clamp_min(1)
        return torch.where(width > 0, chosen, -1).int()

    def score_axes(self, case: Case) -> dict[str, str]:
        return {"topk_indices": "bhqk", "mask": "bhqk"}

    def elements(self, case: Case) -> int:
        return case.batch * case.heads_kv * case.max_q * case.topk * 6 + case.scores // 4

    def visible(self, problem: Problem, block: Block) -> Tensor:
        chosen = indices_to_mask(problem["topk_indices"][:, :, block.rows], problem.case.max_k)
        return chosen[..., block.keys].repeat_interleave(problem.case.group, 1)

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        if "topk_indices" not in pieces.tensors:
            yield from Mask().script(case, pieces)
            return
        unchosen = '(given["topk_indices"][b, :, : lengths_q[b], :, None] != j).all(2)'
        yield f"scores = scores.masked_fill({unchosen}{pieces.each_head}, -torch.inf)"


def indices_to_mask(indices: Tensor, keys: int) -> Tensor:
    """Return bools (..., keys) that are True at `indices`. An index of -1 chooses nothing."""
    mask = torch.zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool, device=indices.device)
    return mask.scatter_(-1, indices.long() + 1, True)[..., 1:]
