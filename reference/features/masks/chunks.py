"""Chunked attention: a query sees only the keys of its diagonal's chunk."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Script, Slip
from attncheck.reference.features.masks.positions import positions
from attncheck.reference.features.serving import Serving
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem

_SIZES = (1, 2, 3, 16, 17, 32, 48, 64, 64, 100, 128, 256, 1024, 8192)


class Chunks(Serving):
    field, name, percent, crowded_percent = "attention_chunk", "chunk", 8, 20
    when_on, toggled, least, roomy = range(1, 2**24 + 1), (16, 5, None), 1, 11
    reason = "lies in another chunk", "lie in other chunks"

    def drawn(self, pick: Picker, case: Case) -> Changes:
        """Favour sizes that put a chunk's edge among the queries, or at the first or last one."""
        keys, first = case.max_k, max(case.max_k - case.max_q, 1)
        among = first + pick.below(case.max_q)
        edges = (first, among, among, max(among // 2, 1), max(keys - 1, 1), keys, keys + 7)
        return {self.field: pick.on(self.field, (*(x for x in _SIZES if x < keys), *edges))}

    def cuts(self, case: Case) -> str:
        return "bqK"

    def visible(self, problem: Problem, block: Block) -> Tensor:
        (diagonal, keys), size = positions(problem, block), int(self.value(problem.case))
        return keys // size == diagonal // size

    def slips(self, case: Case) -> Iterator[Slip]:
        yield Slip("a sliding window as wide as a chunk", "Chunks do not slide.", _as_a_window)

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        size = case.attention_chunk
        yield f"scores = scores.masked_fill(j // {size} != i // {size}, -torch.inf)"


def _as_a_window(problem: Problem) -> Problem:
    left = int(problem.case.attention_chunk or 1) - 1
    case = problem.case.replace(attention_chunk=None, window_left=left)
    return dataclasses.replace(problem, case=case)
