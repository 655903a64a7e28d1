"""A few cases for a special path, which between them have its bounds and every feature."""

import itertools
from collections.abc import Sequence

from attncheck.reference.base_case import BaseCase, features_of
from attncheck.suites.steering.offers import Why
from attncheck.suites.steering.scouting import Scouted, Scouting, Search, takes

_GROWTH = 4  # times the cost of the first case, or of a usual one
_MOST_NUMBERS = 2  # of the kernel's conditions, past which each size is tried


class Survey:
    """Every case that it offers takes all of the named paths."""

    def __init__(self, scouting: Scouting, names: Sequence[str]) -> None:
        self._scouting, self._mutations, self._names = scouting, scouting.mutations, names
        self._bounded: set[str] = set()  # the axes with an upper bound
        self._most = 0.0

    def run(self, start: Scouted) -> Search[None]:
        """Offer the path's corners and a case inside it, with each feature both on and off."""
        base = yield from self._scouting.handy(start, self._names)
        self._most = _GROWTH * self._mutations.price(base[0])
        fields, used = self._mutations.switches(base[0]), features_of(base[0])
        fields = [x for x in fields if next(self._mutations.switched(base[0], x), None)]
        self._scouting.random.shuffle(fields)
        off = [x for x in fields if x in base[0].schema.off and x not in used]
        upper = yield from self._corner(base, is_upper=True)
        self._offer((yield from self._switched(upper, off)))
        lower = yield from self._corner(base, is_upper=False)
        self._offer((yield from self._switched(lower, fields[::2])))
        self._offer((yield from self._switched((yield from self._uneven(lower)), fields[1::2])))
        self._offer((yield from self._switched(upper, [x for x in fields if x not in off])))
        self._offer_unscouted(base[0])

    def _offer(self, now: Scouted) -> None:
        self._scouting.offers.add(Why.CORNER, self._mutations.telling(now[0], always=True), now[1])

    def _resized(self, case: BaseCase, name: str, size: int) -> BaseCase | None:
        axis = self._mutations.axis(case, name)
        child = self._mutations.resized(case, axis, size, is_hinted=True) if axis else None
        return child if child and self._mutations.price(child) <= self._most else None

    def _switched(self, now: Scouted, fields: Sequence[str]) -> Search[Scouted]:
        for field in fields:
            child = next(self._mutations.switched(now[0], field), None)
            now = yield from self._scouting.staying(now, child, self._names)
        return now

    def _corner(self, now: Scouted, *, is_upper: bool) -> Search[Scouted]:
        """Move each size in turn to the path's bound, if it has one on that side."""
        names = [axis.name for axis in self._mutations.axes(now[0])]
        for name in self._scouting.random.sample(names, len(names)):
            now = yield from self._at_bound(now, name, is_upper=is_upper)
        return now

    def _at_bound(self, now: Scouted, name: str, *, is_upper: bool) -> Search[Scouted]:
        if not (axis := self._mutations.axis(now[0], name)):
            return now
        inside, size = now, axis.size
        past = sorted({n + 1 for path in now[1].values() for n in path.numbers if n > size})
        larger = sorted([size + 1, 2 * size, 8 * size, 64 * size, *past[:_MOST_NUMBERS]])
        steps = larger if is_upper else [size - 1, size // 2, 1]
        for child in [self._resized(now[0], name, each) for each in dict.fromkeys(steps) if each]:
            if not child or not (found := (yield child)):
                continue
            if takes(found, self._names):
                inside = child, found
                continue
            axis = self._mutations.axis(inside[0], name) or axis
            ends = yield from self._scouting.bisected(axis, inside, (child, found), self._names)
            lost = next(x for x in self._names if x not in ends[1][1])
            for each in ends:
                self._scouting.offer_boundary(axis, each, lost)
            self._bounded |= {name} if is_upper else set()
            return ends[0]
        return now

    def _uneven(self, now: Scouted) -> Search[Scouted]:
        """Make each size odd, and lengths long enough for several tiles, the last a partial one."""
        for axis in sorted(self._mutations.axes(now[0]), key=lambda each: each.several):
            size, before = self._scouting.size(now[0], axis), now
            longer = self._scouting.random.randint(2 * size, 5 * max(size, axis.several))
            is_length = axis.several > 2 and axis.name not in self._bounded
            for each in [longer] * is_length + [size, size - 2]:
                if now is before and each > 1:
                    child = self._resized(now[0], axis.name, each | 1)
                    now = yield from self._scouting.staying(now, child, self._names)
        return now

    def _offer_unscouted(self, case: BaseCase) -> None:
        """Offer shapes that the kernel has not met, since some faults strike only a first call."""
        axes = [x for x in self._mutations.axes(case) if x.name not in self._bounded]
        children = (self._resized(case, x.name, x.size + 2 + (x.size == 2)) for x in axes)
        for child in itertools.islice(filter(None, children), 2):
            self._scouting.offers.add(Why.UNSCOUTED, self._mutations.telling(child), {})
