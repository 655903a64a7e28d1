"""Mask read-back: every key of every query at once, and then exactly where that is off.

Positions take the columns of a code in turn, with signs that cancel in pairs. A column's sum then
stays small, and one key more or less changes it by a whole step. The budget judges the sums, and
a failure counts only when an exact reading names the key.
"""

import dataclasses
import math
import random
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from attncheck.properties import sight_words as described
from attncheck.properties.noise import Noise
from attncheck.properties.result import Result
from attncheck.properties.sight import Block, Sight
from attncheck.properties.subject import Subject, Trial, as_far_as

# How many positions a column can add up in bf16 while one of them is still over 5 sigma. The
# budget adds the errors of keys as squares, and those of like queries linearly.
_TERMS = {"out": 1024, "dq": 128, "dk": 32, "dv": 32}
_MOST_CALLS = {"out": 16, "dq": 8, "dk": 4, "dv": 4}
_BRIEF_CALLS = 2  # for a gradient, whose reference costs more
_LONG = 2048  # keys. Beyond about this many, the comparison of values misses a single one
_WINDOW = (16, 64)  # queries and keys around a wrong one


def _stretches(sight: Sight) -> Iterator[Tensor]:
    """The positions for each call: all, or else stretches spread from the first to the last."""
    coarser = max(1, sight.roundings.weight_unit * 2**8)
    size = sight.dim * max(2, int(_TERMS[sight.tensor] / coarser**2))
    calls = min(-(-sight.length // size), _MOST_CALLS[sight.tensor])
    numbers = [*range(calls)]
    if sight.subject.is_brief and sight.tensor != "out":
        numbers = random.Random(str(sight.case)).sample(numbers, min(calls, _BRIEF_CALLS))
    for number in numbers:
        start = max(0, sight.length - size) * number // max(1, calls - 1)
        yield torch.arange(start, min(start + size, sight.length), device=sight.subject.device)


def _code(sight: Sight, positions: Tensor) -> Tensor:
    """Odd columns pair their signs a turn later, so that no lost tile can cancel in them all."""
    columns = positions % sight.dim
    turns = positions // sight.dim + columns % 2
    signs = Noise(0, positions.device).signs("pairs", (sight.length // sight.dim + 2, sight.dim))
    code = torch.zeros(sight.length, sight.dim, device=positions.device)
    code[positions, columns] = (signs[turns // 2, columns] * (1 - 2 * (turns % 2))).float()
    return code


def suspicions(sight: Sight) -> Iterator[tuple[Result, Block]]:
    """Each sum that is off, with the exact reading of its terms and of their surroundings."""
    judge, case, name = sight.subject.judge, sight.case, sight.tensor
    for positions in _stretches(sight):
        probe = sight.probe(_code(sight, positions), dither=True)
        got = {name: sight.run(probe)}
        result = judge.verdict(probe, got, judge.expect(as_far_as(probe, got)))
        if not result.failed:
            continue
        batch, head, place, column = result.measurements[name].index
        terms, one = positions[positions % sight.dim == column], positions.new_tensor([place])
        reads = [(head, one, some) for some in terms.split(max(sight.dim, _WINDOW[1]))]
        if not sight.codes_keys:
            members = terms // case.max_q
            reads = [
                (head * case.group + x, terms[members == x] % case.max_q, one)
                for x in members.unique().tolist()
            ]
        for head, queries, keys in (each for each in reads if len(terms)):
            if block := sight.read(batch, head, queries, keys):
                yield result, _widened(sight, block)


def _widened(sight: Sight, block: Block) -> Block:
    if not block.wrong.any():
        return block
    (row, column), ranges = block.wrong.nonzero()[0], []
    lengths = sight.case.lengths_q[block.batch], sight.case.max_k
    middles = int(block.queries[row]), int(block.keys[column])
    for middle, length, size in zip(middles, lengths, _WINDOW, strict=True):
        start = max(0, min(middle - size // 2, length - size))
        ranges.append(torch.arange(start, min(start + size, length), device=block.keys.device))
    wider = sight.read(block.batch, block.head, *ranges)
    if wider and wider.wrong.any():
        return wider
    cell = slice(row, row + 1), slice(column, column + 1)
    return dataclasses.replace(
        block, queries=block.queries[cell[0]], keys=block.keys[cell[1]], marks=block.marks[cell]
    )


def _read_back(tensor: str, subject: Subject) -> Result | None:
    sight = Sight(subject, tensor)
    for result, block in suspicions(sight):
        if block.wrong.any():
            return dataclasses.replace(
                result,
                kind="wrong",
                message=described.sentence(sight, block),
                key_map=described.picture(sight, block),
            )
    return None


def _weight(tensor: str, subject: Subject) -> float:
    is_long = (subject.case.max_q if tensor in ("dk", "dv") else subject.case.max_k) >= _LONG
    if tensor == "out":
        return math.inf if is_long else 0.6
    return 4 if is_long else 0.2


TRIALS = {
    f"mask:{name}": Trial(partial(_read_back, name), partial(_weight, name)) for name in _TERMS
}
