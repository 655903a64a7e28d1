"""The search for new sets of GPU kernels, in a library whose branches cannot be seen.

Such a library has thousands, since each of a few fields picks an argument of a template. Next to a
new set there are therefore more, each one change away. The search learns which changes those are.
"""

import bisect
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from attncheck.properties.signature.path import Signature, launches_of
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.scouting import Scouting, Search
from attncheck.suites.steering.substitutions import Substitutions

_MOST_PARENTS = 200  # that wait for each change
_MOST_MET = 100_000
_RECENT, _OFTEN = 50, 0.85  # drawn cases, and the share of new sets among them
_PATIENCE = 40  # children in a row with nothing new, after which it waits for a new parent
_MEMORY = 0.97  # what a change's record is still worth after another try
_IMPOSSIBLE = 0.3  # what it counts against a change that gives no case, or none that is new
_FORESEEN = 0.05  # likewise, if the set would be an old one. That takes no call to find

_RESIZINGS: dict[str, Callable[[int, random.Random], int]] = {
    "halved": lambda size, _: size // 2,
    "doubled": lambda size, _: 2 * size,
    "quadrupled": lambda size, _: 4 * size,
    "any": lambda size, chance: chance.randint(1, 2 * size + 1),
    "round": lambda size, chance: chance.choice((1, size + -size % 32, size + -size % 128)),
}


class _Parent(NamedTuple):
    case: BaseCase
    launches: frozenset[str]
    price: float


@dataclass
class _Change:
    """One way to change a field or an axis, and how often it has led to a new set."""

    name: str
    way: str  # for an axis, one of _RESIZINGS
    parents: list[_Parent] = field(default_factory=list)  # the latest of the cheapest is last
    new: float = 0
    old: float = 0


class Breeding:
    def __init__(self, scouting: Scouting) -> None:
        self._mutations, self._random = scouting.mutations, scouting.random
        self._targets = scouting.targets
        self._changes: dict[tuple[str, str], _Change] = {}
        self._switched: dict[BaseCase, str] = {}  # for each child that is being scouted, its field
        self._were_new: deque[bool] = deque(maxlen=_RECENT)
        self._met: set[int] = set()  # the outlines of the cases whose set is known
        self._substitutions = Substitutions()
        self._barren = 0

    @property
    def is_fruitful(self) -> bool:
        return self._barren < _PATIENCE and any(x.parents for x in self._changes.values())

    @property
    def pays(self) -> bool:
        """Whether it finds new sets, unless nearly every drawn case has one anyway."""
        return self.is_fruitful and sum(self._were_new) < _OFTEN * len(self._were_new)

    def add_drawn(self, signature: Signature) -> None:
        self._were_new.append(self._targets.launches_anew(signature))

    def add(self, case: BaseCase, signature: Signature) -> None:
        """Keep the case as a parent for each change, if its set is new."""
        if launches_of(signature) and len(self._met) < _MOST_MET:
            self._met.add(self._outline(case))
        if not self._targets.launches_anew(signature):
            return
        # Or a whole family would share one extreme, and with it any known fault that it meets.
        switched, case = self._switched.get(case), self._mutations.ordinary(case)
        self._barren, axes = 0, [axis.name for axis in self._mutations.axes(case)]
        keys = [(name, way) for name in axes for way in _RESIZINGS]
        for name in filter(case.uses, self._mutations.switches(case)):
            if name not in (*axes, switched):  # that would only lead back
                is_default = getattr(case, name) == case.schema.defaults[name]
                keys.append((name, "from its default" if is_default else "from another value"))
        parent = _Parent(case, launches_of(signature), self._mutations.price(case))
        for key in keys:
            parents = self._changes.setdefault(key, _Change(*key)).parents
            bisect.insort(parents, parent, key=lambda each: -each.price)
            del parents[:-_MOST_PARENTS]

    def step(self) -> Search[None]:
        """Make the change that Thompson sampling chooses, in its cheapest parent."""
        changes = (each for each in self._changes.values() if each.parents)
        change = max(changes, key=lambda x: self._random.betavariate(1 + x.new, 1 + x.old))
        change.new, change.old = _MEMORY * change.new, _MEMORY * change.old
        parent = change.parents.pop()
        child = self._child(parent.case, change)
        if not child or self._outline(child) in self._met:
            change.old += _IMPOSSIBLE
            return
        step = change.name, self._value(parent.case, change), self._value(child, change)
        foreseen = self._substitutions.foreseen(step, parent.launches)
        if foreseen and not self._targets.launches_anew(foreseen):
            change.old += _FORESEEN
            return
        self._barren += 1
        self._switched[child] = "" if change.way in _RESIZINGS else change.name
        found = yield child
        self._switched.pop(child, None)
        self._substitutions.learn(step, parent.launches, launches_of(found))
        is_new = self._targets.launches_anew(found)
        change.new += is_new / self._mutations.price(child)
        change.old += not is_new

    def _child(self, parent: BaseCase, change: _Change) -> BaseCase | None:
        if change.way in _RESIZINGS and (axis := self._mutations.axis(parent, change.name)):
            size = _RESIZINGS[change.way](axis.size, self._random)
            return self._mutations.resized(parent, axis, size)
        return next(self._mutations.switched(parent, change.name), None)

    def _value(self, case: BaseCase, change: _Change) -> object:
        if change.way in _RESIZINGS:
            return (axis := self._mutations.axis(case, change.name)) and axis.size
        return _kind(getattr(case, change.name))

    def _outline(self, case: BaseCase) -> int:
        """Return what two cases share if the same changes were made in another order."""
        values = (getattr(case, name) for name in self._mutations.switches(case))
        sizes = (axis.size for axis in self._mutations.axes(case))
        return hash((*sizes, *map(_kind, values)))


def _kind(value: object) -> object:
    return bool(value) if isinstance(value, float) else value
