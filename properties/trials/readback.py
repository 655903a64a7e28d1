"""Mask read-back: every key of every query at once, and then exactly where that is off.

Positions take the columns of a code in turn, with signs that cancel in pairs. A column's sum then
stays small, and one key more or less changes it by a whole step. The budget judges the sums, and
a failure counts only when an exact reading names the key.
"""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from attncheck.properties.checked_case import CheckedCase, Trial, without_unused_backward
from attncheck.properties.readback import wording
from attncheck.properties.readback.reader import MaskReader, MaskReading
from attncheck.properties.verdict.result import Result
from attncheck.reference.noise import Noise

# How many positions a column can add up in bf16 while one of them is still over 5 sigma. The
# budget adds the errors of keys as squares, and those of like queries linearly.
_TERMS = {"out": 1024, "dq": 128, "dk": 32, "dv": 32}
_MOST_CALLS = {"out": 16, "dq": 8, "dk": 4, "dv": 4}
_BRIEF_CALLS = 2  # for a gradient, whose reference costs more
_LONG = 2048  # keys. Beyond about this many, the comparison of values misses a single one
_WINDOW = (16, 64)  # queries and keys around a wrong one


def _stretches(reader: MaskReader) -> Iterator[Tensor]:
    """Yield the positions for each call: all, or stretches spread from the first to the last."""
    coarser = max(1, reader.roundings.weight_unit * 2**8)
    size = reader.dim * max(2, int(_TERMS[reader.tensor] / coarser**2))
    calls = min(-(-reader.length // size), _MOST_CALLS[reader.tensor])
    numbers = [*range(calls)]
    if reader.checked.is_brief and reader.tensor != "out":
        numbers = random.Random(str(reader.case)).sample(numbers, min(calls, _BRIEF_CALLS))
    for number in numbers:
        start = max(0, reader.length - size) * number // max(1, calls - 1)
        yield torch.arange(start, min(start + size, reader.length), device=reader.checked.device)


def _code(reader: MaskReader, positions: Tensor) -> Tensor:
    """Return a code of signs. Odd columns pair theirs a turn later, so no lost tile cancels."""
    columns = positions % reader.dim
    turns = positions // reader.dim + columns % 2
    signs = Noise(0, positions.device).signs("pairs", (reader.length // reader.dim + 2, reader.dim))
    code = torch.zeros(reader.length, reader.dim, device=positions.device)
    code[positions, columns] = (signs[turns // 2, columns] * (1 - 2 * (turns % 2))).float()
    return code


def suspicions(reader: MaskReader) -> Iterator[tuple[Result, MaskReading]]:
    """Yield each sum that is off, with the exact reading of its terms and their surroundings."""
    for positions in _stretches(reader):
        yield from _readings(reader, positions, _summing(reader, positions)())


def _summing(reader: MaskReader, positions: Tensor) -> Callable[[], Result]:
    """Run the probe for those positions, and return what gives the verdict on its sums."""
    judge, probe = reader.checked.judge, reader.probe(_code(reader, positions), dither=True)
    got = reader.checked.kept({reader.tensor: reader.run(probe)})
    return judge.judging(probe, got, judge.expect(without_unused_backward(probe, got)))


def _readings(
    reader: MaskReader, positions: Tensor, result: Result
) -> Iterator[tuple[Result, MaskReading]]:
    if not result.failed:
        return
    case = reader.case
    batch, head, place, column = result.measurements[reader.tensor].index
    terms, one = positions[positions % reader.dim == column], positions.new_tensor([place])
    reads = [(head, one, some) for some in terms.split(max(reader.dim, _WINDOW[1]))]
    if not reader.codes_keys:
        members, rows, first = terms // case.max_q, terms % case.max_q, head * case.group
        reads = [(first + x, rows[members == x], one) for x in members.unique().tolist()]
    for head, queries, keys in (each for each in reads if len(terms)):
        if reading := reader.read(batch, head, queries, keys):
            yield result, _widened(reader, reading)


def _widened(reader: MaskReader, reading: MaskReading) -> MaskReading:
    if not reading.wrong.any():
        return reading
    (row, column), ranges = reading.wrong.nonzero()[0], []
    lengths = reader.case.lengths_q[reading.batch], reader.case.max_k
    middles = int(reading.queries[row]), int(reading.keys[column])
    for middle, length, size in zip(middles, lengths, _WINDOW, strict=True):
        start = max(0, min(middle - size // 2, length - size))
        ranges.append(torch.arange(start, min(start + size, length), device=reading.keys.device))
    wider = reader.read(reading.batch, reading.head, *ranges)
    if wider and wider.wrong.any():
        return wider
    cell = slice(row, row + 1), slice(column, column + 1)
    queries, keys = reading.queries[cell[0]], reading.keys[cell[1]]
    return dataclasses.replace(reading, queries=queries, keys=keys, marks=reading.marks[cell])


def _read_back(tensor: str, checked: CheckedCase) -> Result | None:
    reader = MaskReader(checked, tensor)
    for positions in _stretches(reader):
        if failure := checked.later(
            partial(_named, reader, positions, _summing(reader, positions))
        ):
            return failure
    return None


def _named(reader: MaskReader, positions: Tensor, verdict: Callable[[], Result]) -> Result | None:
    """Return a failure if a sum is off and an exact reading names the key."""
    checked = reader.checked
    deadline, checked.deadline = checked.deadline, math.inf  # a sum that is off is followed up
    for result, reading in _readings(reader, positions, verdict()):
        if reading.wrong.any():
            message, picture = wording.sentence(reader, reading), wording.picture(reader, reading)
            return dataclasses.replace(result, kind="wrong", message=message, key_map=picture)
    checked.deadline = deadline
    return None


def _weight(tensor: str, checked: CheckedCase) -> float:
    is_long = (checked.case.max_q if tensor in ("dk", "dv") else checked.case.max_k) >= _LONG
    if tensor == "out":
        return math.inf if is_long else 0.6
    return 4 if is_long else 0.2


TRIALS = {
    f"mask:{name}": Trial(partial(_read_back, name), partial(_weight, name)) for name in _TERMS
}
