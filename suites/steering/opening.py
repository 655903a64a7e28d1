"""The search for the other side of branches that have only gone one way."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.scouting import Scouted, Scouting, Search, first_difference

_MOST_NUMBERS = 4  # of one condition, that are tried on every axis
_MOST_REPAIRS = 3
_DEAR = 4  # usual cases. A size that costs more is tried last


def opening(scouting: Scouting, start: Scouted, names: Sequence[str]) -> Search[None]:
    """Change one thing at a time in a case that takes these paths, the likeliest things first."""
    targets, mutations = scouting.targets, scouting.mutations
    case, signature = yield from scouting.handy(start, names)
    tried: set[BaseCase] = set()

    def still_open() -> list[str]:
        return [name for name in names if targets.is_open(targets[name])]

    def by_numbers(name: str, numbers: Sequence[int], most: float) -> Search[None]:
        if name not in still_open():
            return
        lost = []
        for axis, child in _hinted(scouting, case, numbers[-_MOST_NUMBERS:]):
            if name in still_open() and child not in tried and mutations.price(child) <= most:
                tried.add(child)
                lost += [(axis, child)] * (name not in (yield child))
        # The size may be right, and have spoiled an earlier condition on a product of sizes.
        for axis, child in lost[:_MOST_REPAIRS]:
            for each in _halved_and_doubled(scouting, child, axis):
                if name in still_open():
                    yield each

    def by_switches(fields: Iterable[str]) -> Search[None]:
        for field in fields:
            for child in mutations.switched(case, field) if still_open() else ():
                if still_open():
                    yield child

    words = {*re.findall("[a-z]+", " ".join(name.partition(": ")[2] for name in names))}
    named = [x for x in mutations.switches(case) if x.partition("_")[0] in words]
    yield from by_switches(named)
    for name in reversed(names):
        yield from by_numbers(name, targets[name].path.numbers, _DEAR)
    yield from by_switches(x for x in mutations.switches(case) if x not in named)
    for name in reversed(names):
        path = targets[name].path
        yield from by_numbers(name, path.numbers or path.near, math.inf if path.numbers else _DEAR)
    for axis in mutations.axes(case):
        if still_open():
            yield from _along(scouting, (case, signature), axis)


def _hinted(
    scouting: Scouting, case: BaseCase, numbers: Sequence[int]
) -> list[tuple[Axis, BaseCase]]:
    """Return the case with a size at each number or just past it, the nearest sizes first."""
    found = []
    for axis in scouting.mutations.axes(case):
        for number in numbers:
            distance = abs(math.log((axis.size + 1) / (number + 1)))
            past = [x for x in (number - 1, number + 1) if (x - number) * (number - axis.size) >= 0]
            for size in (number, *past, *((2 * number, number // 2) if not distance else ())):
                if child := scouting.mutations.resized(case, axis, size, is_hinted=True):
                    found.append((distance + scouting.mutations.price(child), axis, child))
    return [each[1:] for each in sorted(found, key=lambda each: each[0])]


def _halved_and_doubled(scouting: Scouting, case: BaseCase, but: Axis) -> Iterator[BaseCase]:
    for axis in scouting.mutations.axes(case):
        for size in (axis.size // 2, 2 * axis.size) if axis.name != but.name else ():
            if child := scouting.mutations.resized(case, axis, size):
                yield child


def _along(scouting: Scouting, start: Scouted, axis: Axis) -> Search[None]:
    """Grow one size until the signature turns, and bisect, since a narrow path may lie between."""
    last = start
    for factor in (2, 4, 16, 64):
        child = scouting.mutations.resized(start[0], axis, factor * axis.size, is_hinted=True)
        if not child or scouting.mutations.price(child) > 2 * _DEAR:
            return
        if not (found := (yield child)):
            return
        if name := first_difference(last[1], found):
            ends = ((child, found), last) if name in found else (last, (child, found))
            if now := scouting.mutations.axis(last[0], axis.name):
                yield from scouting.bisected(now, *ends, [name])
        last = child, found
