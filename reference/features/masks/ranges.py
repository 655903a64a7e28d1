"""Bidirectional ranges, as for a prefix-LM or an image: within one, every key is visible."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Script, Slip
from attncheck.reference.features.masks.positions import positions
from attncheck.reference.features.serving import Serving
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem

_SPANS = 3
_LEAD = 40  # keys before the first query's diagonal, among which a range may begin


class Ranges(Serving):
    field = tensor = "bidirectional_ranges"
    name, percent, crowded_percent, plainest = "ranges", 8, 25, "prefix"
    favoured = when_on = ("spans", "spans", "prefix")
    toggled = ("none", "spans")
    reason = "lies in its bidirectional range", "lie in its bidirectional range"

    def rooms(self, case: Case) -> Iterator[Changes]:
        """Without causality or a window they would reveal nothing."""
        if not case.causal and case.window_left is None and case.window_right is None:
            yield {"causal": True}
        yield {}

    def build(self, case: Case, noise: Noise) -> Tensor:
        """Return disjoint ranges. Their ends lie mostly among the queries, often on a tile's."""
        count = _SPANS if case.bidirectional_ranges == "spans" else 1
        shape = (case.batch, 2 * count)
        queries, keys = (
            torch.tensor(each, device=noise.device)[:, None]
            for each in (case.lengths_q, case.lengths_k)
        )
        span = torch.where(noise.chance("near", shape, 0.75), keys.minimum(queries + _LEAD), keys)
        ends = keys - 1 - noise.integers("ranges", shape) % span.clamp_min(1)
        tile = 16 << noise.integers("range tile", shape) % 4
        on_edge = ends // tile * tile - noise.integers("range edge", shape) % 2
        ends = torch.where(noise.chance("on edge", shape, 0.3) & (on_edge > 0), on_edge, ends)
        first, last = ends.sort().values.view(-1, count, 2).unbind(2)
        if count == 1:
            return torch.stack([torch.zeros_like(last), last], 2)[:, None].int()
        first = first.clamp_min(0).maximum(torch.nn.functional.pad(last[:, :-1] + 1, (1, 0)))
        is_unused = noise.chance("unused", first.shape, 0.2)[..., None]
        unused = torch.stack([last.maximum(first) + 1, first], 2)
        return torch.where(is_unused, unused, torch.stack([first, last], 2))[:, None].int()

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        ranges = problem.bidirectional_ranges
        return {self.field: None if ranges is None else ranges[:, 0]}

    def score_axes(self, case: Case) -> dict[str, str]:
        return {self.field: "b"}

    def cuts(self, case: Case) -> str:
        return "bq"

    def revealed(self, problem: Problem, block: Block) -> Tensor:
        diagonal, keys = positions(problem, block)
        first, last = problem[self.field][..., None, None].unbind(3)
        holds_row, holds_key = ((first <= x) & (x <= last) for x in (diagonal[:, None], keys))
        return (holds_row & holds_key).any(2)

    def slips(self, case: Case) -> Iterator[Slip]:
        fit = "bidirectional ranges that leave out their last token"
        yield Slip(fit, "Both ends are inclusive.", _exclusive)

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        yield 'for first, last in given["bidirectional_ranges"][b].tolist():'
        yield "    outside = outside & ~((first <= i) & (i <= last) & (first <= j) & (j <= last))"


def _exclusive(problem: Problem) -> Problem:
    ranges = problem["bidirectional_ranges"]
    return dataclasses.replace(problem, bidirectional_ranges=ranges - ranges.new_tensor([0, 1]))
